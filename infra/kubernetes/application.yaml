# A StatefulSet, so that each pod has a spool of its own that outlives it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: refunds
spec:
  serviceName: refunds
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: refunds }
  template:
    metadata:
      # infra/monitoring/prometheus-kubernetes.yaml finds pods by their `metrics` label.
      labels: { app: refunds, metrics: runfold-relay }
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      # Both containers must be one user, since the spool's folder is private.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # A sidecar (Kubernetes 1.29 or later) stops after the application, and so sends what that left behind.
        # It has no probes: an outage of Kafka must not take the application out of service.
        - name: relay
          restartPolicy: Always
          image: registry.example.com/runfold:0.1.0
          args: [relay, --follow]
          envFrom:
            - configMapRef: { name: runfold }
          env:
            - { name: RUNFOLD_METRICS_ADDRESS, value: "0.0.0.0:9464" }
            - name: RUNFOLD_KAFKA_USERNAME
              valueFrom: { secretKeyRef: { name: runfold-application, key: username } }
          ports:
            - { name: metrics, containerPort: 9464 }
          resources:
            requests: { cpu: 50m, memory: 128Mi }
            limits: { memory: 512Mi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: credentials, mountPath: /etc/runfold, readOnly: true }
            - { name: spool, mountPath: /var/lib/runfold }
      containers:
        - name: application
          image: registry.example.com/refunds:1.0.0
          envFrom:
            - configMapRef: { name: runfold }
          env:
            - { name: RUNFOLD_SERVICE, value: refunds }
            - name: RUNFOLD_KAFKA_USERNAME
              valueFrom: { secretKeyRef: { name: runfold-application, key: username } }
            - name: RUNFOLD_DATABASE_URL
              valueFrom: { secretKeyRef: { name: runfold-application, key: database-url } }
          volumeMounts:
            - { name: credentials, mountPath: /etc/runfold, readOnly: true }
            - { name: spool, mountPath: /var/lib/runfold }
      volumes:
        - name: credentials
          secret: { secretName: runfold-application, defaultMode: 0440 }
  volumeClaimTemplates:
    # Block storage, not NFS: SQLite needs working locks. Larger than RUNFOLD_SPOOL_MAX_MB.
    - metadata:
        name: spool
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 2Gi }
