# The jobs for the pods of infra/kubernetes. Add them to your Prometheus, which must be allowed to list and watch pods.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: runfold-worker
    kubernetes_sd_configs: [{role: pod}]
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_label_metrics, __meta_kubernetes_pod_container_port_name]
        regex: runfold-worker;metrics
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
  - job_name: runfold-relay
    kubernetes_sd_configs: [{role: pod}]
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_label_metrics, __meta_kubernetes_pod_container_name]
        regex: runfold-relay;relay
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
