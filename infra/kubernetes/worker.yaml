# Workers keep nothing on disk. At most one for each partition has work.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: runfold-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app: runfold-worker }
  template:
    metadata:
      # infra/monitoring/prometheus-kubernetes.yaml finds pods by their `metrics` label.
      labels: { app: runfold-worker, metrics: runfold-worker }
    spec:
      # A Service named runfold-kafka would otherwise set variables that start with RUNFOLD_.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: registry.example.com/runfold:0.1.0
          args: [worker]
          envFrom:
            - configMapRef: { name: runfold }
          env:
            - { name: RUNFOLD_METRICS_ADDRESS, value: "0.0.0.0:9464" }
            - name: RUNFOLD_KAFKA_USERNAME
              valueFrom: { secretKeyRef: { name: runfold-worker, key: username } }
            - name: RUNFOLD_DATABASE_URL
              valueFrom: { secretKeyRef: { name: runfold-worker, key: database-url } }
          ports:
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 5
            failureThreshold: 36
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          # Not /healthz, which fails during an outage: a worker waits one out by itself, and cannot start during one.
          livenessProbe:
            tcpSocket: { port: metrics }
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 4
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: credentials, mountPath: /etc/runfold, readOnly: true }
            - { name: scratch, mountPath: /var/lib/runfold }
      volumes:
        - name: credentials
          secret: { secretName: runfold-worker, defaultMode: 0440 }
        - name: scratch
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: runfold-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: runfold-worker }
