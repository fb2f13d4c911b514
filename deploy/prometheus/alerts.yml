# Prometheus alerts for gradkvd. List this file under rule_files, or a copy with your own thresholds.
groups:
  - name: gradkv
    rules:
      - alert: GradkvRankStuck
        expr: max by (job_name, rank) (gradkv_rank_awaited_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has waited {{ $value | humanizeDuration }} for rank {{ $labels.rank }}"
          description: "`gradkv status` gives its host and pid, and what it has not sent."

      # With every rank stuck or busy elsewhere, nobody is waited for.
      - alert: GradkvRunStalled
        expr: |
          max by (job_name) (gradkv_job_running) == 1
            and sum by (job_name) (rate(gradkv_job_rounds_total[5m])) == 0
            unless max by (job_name) (gradkv_rank_awaited_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} has a live run that closes no round"
          description: "`gradkv status` tells when each rank last pushed."

      - alert: GradkvCheckpointFailed
        expr: gradkv_job_checkpoint_failing == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not write the last checkpoint of job {{ $labels.job_name }}"
          description: "Its /healthz and `gradkv status` say why."

      # A run that resumes from an old checkpoint has an hour to take its first.
      - alert: GradkvCheckpointOld
        expr: |
          time() - max by (job_name) (gradkv_job_checkpoint_time_seconds) > 3600
            and max by (job_name) (gradkv_job_running) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The newest checkpoint of job {{ $labels.job_name }} is {{ $value | humanizeDuration }} old"
          description: "A crash would lose the training since then."

      - alert: GradkvMemoryLow
        expr: gradkv_memory_bytes / gradkv_memory_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of max-memory"
          description: "At the limit it refuses new keys and rows. `gradkv jobs` tells what holds the memory."

      - alert: GradkvJobMemoryLow
        expr: gradkv_job_memory_bytes / ignoring (job_name) group_left () (gradkv_memory_quota_bytes > 0) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} uses {{ $value | humanizePercentage }} of max-job-memory on {{ $labels.instance }}"
          description: "At the limit its new keys and rows are refused."

      # One version behind may only mean that it is fetching, whenever it is looked at.
      - alert: GradkvFollowerBehind
        expr: gradkv_follower_versions_behind > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.follower }} is {{ $value }} versions behind on {{ $labels.publication }} of job {{ $labels.job_name }}"
          description: "It is connected, from {{ $labels.address }}, but does not keep up."

      # New backups are made at once, and take as long as the network needs for the data.
      - alert: GradkvRedundancyLost
        expr: max by (job_name) (gradkv_job_slots_without_backup) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has no backup for {{ $value }} of its slots"
          description: "To lose their server would end the run. `gradkv servers` says why."

      - alert: GradkvEtcdUnreachable
        expr: gradkv_etcd_reached == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd"
          description: "Training goes on, but no slot can fail over to it, and no job with a map can be made there."
