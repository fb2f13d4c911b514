# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a stuck rank is named, and a run with nobody to blame stalls
    interval: 1m
    input_series:
      - {series: 'gradkv_job_running{job_name="stuck"}', values: 1+0x30}
      - {series: 'gradkv_job_rounds_total{job_name="stuck"}', values: 7+0x30}
      - {series: 'gradkv_rank_awaited_seconds{job_name="stuck",rank="0"}', values: 0+0x30}
      - {series: 'gradkv_rank_awaited_seconds{job_name="stuck",rank="2"}', values: 0+60x30}
      - {series: 'gradkv_job_running{job_name="silent"}', values: 1+0x30}
      - {series: 'gradkv_job_rounds_total{job_name="silent"}', values: 7+0x30}
      - {series: 'gradkv_job_running{job_name="idle"}', values: 0+0x30}
      - {series: 'gradkv_job_rounds_total{job_name="idle"}', values: 7+0x30}
      - {series: 'gradkv_job_running{job_name="well"}', values: 1+0x30}
      - {series: 'gradkv_job_rounds_total{job_name="well",instance="a"}', values: 0+0x30}
      - {series: 'gradkv_job_rounds_total{job_name="well",instance="b"}', values: 0+9x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: GradkvRankStuck}
      - {eval_time: 9m, alertname: GradkvRunStalled}
      - eval_time: 6m
        alertname: GradkvRankStuck
        exp_alerts:
          - exp_labels: {job_name: stuck, rank: 2, severity: critical}
            exp_annotations:
              summary: Job stuck has waited 6m 0s for rank 2
              description: "`gradkv status` gives its host and pid, and what it has not sent."
      - eval_time: 20m
        alertname: GradkvRunStalled
        exp_alerts:
          - exp_labels: {job_name: silent, severity: warning}
            exp_annotations:
              summary: Job silent has a live run that closes no round
              description: "`gradkv status` tells when each rank last pushed."

  - name: a failed checkpoint names its server until one succeeds
    interval: 1m
    input_series:
      - {series: 'gradkv_job_checkpoint_failing{job_name="j",instance="a"}', values: 0 0 0}
      - {series: 'gradkv_job_checkpoint_failing{job_name="j",instance="b"}', values: 0 1 0}
    alert_rule_test:
      - eval_time: 1m
        alertname: GradkvCheckpointFailed
        exp_alerts:
          - exp_labels: {job_name: j, instance: b, severity: critical}
            exp_annotations:
              summary: b could not write the last checkpoint of job j
              description: Its /healthz and `gradkv status` say why.
      - {eval_time: 2m, alertname: GradkvCheckpointFailed}

  - name: a checkpoint is old only for a job that has been training without one
    interval: 1m
    input_series:
      - {series: 'gradkv_job_running{job_name="old"}', values: 1+0x130}
      - {series: 'gradkv_job_checkpoint_time_seconds{job_name="old"}', values: 0+0x130}
      - {series: 'gradkv_job_running{job_name="resumed"}', values: 0+0x100 1+0x30}
      - {series: 'gradkv_job_checkpoint_time_seconds{job_name="resumed"}', values: 0+0x130}
      - {series: 'gradkv_job_running{job_name="well"}', values: 1+0x130}
      - {series: 'gradkv_job_checkpoint_time_seconds{job_name="well"}', values: 0+60x130}
    alert_rule_test:
      - {eval_time: 119m, alertname: GradkvCheckpointOld}
      - eval_time: 130m
        alertname: GradkvCheckpointOld
        exp_alerts:
          - exp_labels: {job_name: old, severity: warning}
            exp_annotations:
              summary: The newest checkpoint of job old is 2h 10m 0s old
              description: A crash would lose the training since then.

  - name: memory is low for long, on a daemon or within a quota
    interval: 1m
    input_series:
      - {series: 'gradkv_memory_bytes{instance="a"}', values: 95+0x15}
      - {series: 'gradkv_memory_limit_bytes{instance="a"}', values: 100+0x15}
      - {series: 'gradkv_memory_quota_bytes{instance="a"}', values: 0+0x15}
      - {series: 'gradkv_job_memory_bytes{job_name="j",instance="a"}', values: 95+0x15}
      - {series: 'gradkv_memory_bytes{instance="b"}', values: 50+0x10 99+0x5}
      - {series: 'gradkv_memory_limit_bytes{instance="b"}', values: 100+0x15}
      - {series: 'gradkv_memory_quota_bytes{instance="b"}', values: 40+0x15}
      - {series: 'gradkv_job_memory_bytes{job_name="j",instance="b"}', values: 38+0x15}
      - {series: 'gradkv_job_memory_bytes{job_name="small",instance="b"}', values: 12+0x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: GradkvMemoryLow
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a uses 95% of max-memory
              description: At the limit it refuses new keys and rows. `gradkv jobs` tells what holds the memory.
      - eval_time: 15m
        alertname: GradkvJobMemoryLow
        exp_alerts:
          - exp_labels: {job_name: j, instance: b, severity: warning}
            exp_annotations:
              summary: Job j uses 95% of max-job-memory on b
              description: At the limit its new keys and rows are refused.

  - name: a follower falls behind, and one that is fetching does not
    interval: 1m
    input_series:
      - series: gradkv_follower_versions_behind{job_name="j",publication="p",follower="slow",address="x"}
        values: 0+1x15
      - series: gradkv_follower_versions_behind{job_name="j",publication="p",follower="busy",address="y"}
        values: 1+0x15
    alert_rule_test:
      - {eval_time: 11m, alertname: GradkvFollowerBehind}
      - eval_time: 15m
        alertname: GradkvFollowerBehind
        exp_alerts:
          - exp_labels: {job_name: j, publication: p, follower: slow, address: x, severity: warning}
            exp_annotations:
              summary: slow is 15 versions behind on p of job j
              description: It is connected, from x, but does not keep up.

  - name: a job stays without backups, and one that makes them anew does not
    interval: 1m
    input_series:
      - series: gradkv_job_slots_without_backup{job_name="j",instance="a"}
        values: 0 2+0x9
      - series: gradkv_job_slots_without_backup{job_name="j",instance="b"}
        values: 0 1+0x9
      - series: gradkv_job_slots_without_backup{job_name="mended",instance="a"}
        values: 0 4 2 0+0x7
    alert_rule_test:
      - {eval_time: 3m, alertname: GradkvRedundancyLost}
      - eval_time: 7m
        alertname: GradkvRedundancyLost
        exp_alerts:
          - exp_labels: {job_name: j, severity: critical}
            exp_annotations:
              summary: Job j has no backup for 2 of its slots
              description: To lose their server would end the run. `gradkv servers` says why.

  - name: one daemon is cut off from etcd
    interval: 1m
    input_series:
      - series: gradkv_etcd_reached{instance="a"}
        values: 1 0+0x3
      - series: gradkv_etcd_reached{instance="b"}
        values: 1+0x4
    alert_rule_test:
      - {eval_time: 1m, alertname: GradkvEtcdUnreachable}
      - eval_time: 3m
        alertname: GradkvEtcdUnreachable
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: a cannot reach etcd
              description: Training goes on, but no slot can fail over to it, and no job with a map can be made there.
