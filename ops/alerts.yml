# Prometheus rules. Every exporter reports the whole store, hence max() and never sum() over them.
groups:
  - name: lazaretto
    rules:
      - alert: LazarettoJobParked
        expr: max(lazaretto_quarantine_oldest_age_seconds) > 300
        labels: {severity: warning}
        annotations:
          description: A job has been in quarantine for 5 minutes. Run `lazaretto quarantine list --group`.
      - alert: LazarettoQuarantineFilling
        expr: max(delta(lazaretto_quarantine_depth[15m])) > 20
        labels: {severity: critical}
        annotations:
          description: Over 20 entries came to quarantine in 15 minutes. Suspect the last deploy.
      - alert: LazarettoJobOverBudget
        expr: max(lazaretto_jobs_over_budget) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          description: A job is paused because it has spent its budget. Run `lazaretto jobs --state paused`.
      - alert: LazarettoReviewUnanswered
        expr: max(lazaretto_reviews_oldest_age_seconds) > 3600
        labels: {severity: warning}
        annotations:
          description: A review has waited an hour for an answer. Run `lazaretto review list`.
      - alert: LazarettoNoWorker
        expr: max(lazaretto_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          description: No worker is alive, so nothing is run or resumed.
      - alert: LazarettoBlind
        expr: >
          absent(lazaretto_metrics_read_timestamp_seconds)
          or time() - max(lazaretto_metrics_read_timestamp_seconds) > 180
        for: 2m
        labels: {severity: critical}
        annotations:
          description: The exporter is down, or cannot reach Redis or the store. Run `lazaretto doctor`.
      - alert: LazarettoCrashes
        # A counter first appears with its first crashes already in it, and increase() misses those.
        # So one that did not exist 30 minutes ago counts whole.
        expr: >
          max by (task, cause)
          (increase(lazaretto_failures_total{cause=~"signal|exit|out_of_memory|worker_lost"}[30m])) > 5
          or (
          max by (task, cause)
          (lazaretto_failures_total{cause=~"signal|exit|out_of_memory|worker_lost"}) > 5
          unless max by (task, cause) (max_over_time(lazaretto_failures_total[1d] offset 30m))
          )
        labels: {severity: warning}
        annotations:
          description: "Processes keep dying in {{ $labels.task }} ({{ $labels.cause }})."
      - alert: LazarettoJobsNotStarting
        expr: max(lazaretto_queued_oldest_age_seconds) > 3600
        labels: {severity: warning}
        annotations:
          description: A job has waited an hour for a worker. `lazaretto doctor` finds queues that have none.
      - alert: LazarettoSlowCheckpoints
        expr: histogram_quantile(0.95, max by (task, le) (rate(lazaretto_checkpoint_seconds_bucket[10m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          description: "One checkpoint in twenty of {{ $labels.task }} takes over a second. Look at the store."
