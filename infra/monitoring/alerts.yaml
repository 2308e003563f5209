# Prometheus rules. They expect workers and relays to be scraped by jobs whose names start with "runfold",
# as in the two configurations beside this file.
groups:
  - name: runfold
    rules:
      - alert: RunfoldDown
        expr: up{job=~"runfold.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
      - alert: RunfoldNoWorker
        expr: (sum(runfold_partitions) or vector(0)) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker owns a partition, so views are going stale.
      - alert: RunfoldNoProgress
        expr: runfold_healthy == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} makes no progress. Its /healthz gives the cause."
      - alert: RunfoldLagging
        expr: sum by (job) (runfold_lag_records) > 100000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} records wait to be folded. Add workers, or look at the database."
      - alert: RunfoldArchiveLagging
        expr: max by (job) (runfold_archive_lag_seconds) > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A record from {{ $value | humanizeDuration }} ago is not archived. Retention must not take it first."
      - alert: RunfoldClientsRebuilt
        expr: increase(runfold_client_rebuilds_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps replacing its Kafka clients. Its log gives the cause."
      - alert: RunfoldOutboxGrowing
        expr: max by (job) (runfold_outbox_batches) > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Snapshots are not reaching subscribers. Check the runs and quarantine topics.
      - alert: RunfoldQuarantining
        expr: sum by (job) (increase(runfold_quarantined_records_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Records were quarantined. See `runfold quarantine list`.
      - alert: RunfoldOperationsInDoubt
        expr: max by (job) (runfold_operations_in_doubt) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} writes may or may not have happened. Reconcile or resolve them."
      - alert: RunfoldOperationsDuplicated
        expr: max by (job) (runfold_operations_duplicated) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} writes had more than one effect. See `runfold operations`, undo the extra ones, and settle."
      - alert: RunfoldHandlersGivenUp
        expr: max by (job) (runfold_handlers_given_up) > 0
        labels: {severity: warning}
        annotations:
          summary: "The handlers of {{ $value }} runs have given up. See `runfold handlers`, mend the cause, and retry."
      - alert: RunfoldNotificationsUnsent
        expr: max by (job) (runfold_notifications_oldest_unsent_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A notification from {{ $value | humanizeDuration }} ago is unsent. See `runfold notifications list --unsent`."
      - alert: RunfoldSpoolFilling
        expr: runfold_spool_bytes / runfold_spool_max_bytes > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The spool of {{ $labels.instance }} is over half full. From 90 % events are dropped."
      - alert: RunfoldEventsLost
        expr: increase(runfold_spool_lost_events_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The spool of {{ $labels.instance }} has dropped events. Their runs show a gap."
      - alert: RunfoldEventsRefused
        expr: runfold_spool_refused_events > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The broker refuses events from {{ $labels.instance }}. Check the topic's max.message.bytes."
