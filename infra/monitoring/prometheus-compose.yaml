# Prometheus's configuration for infra/compose.yaml.
global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: runfold-worker
    static_configs:
      - targets: ["worker:9464"]
