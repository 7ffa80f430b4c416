# Prometheus alert rules. `ringleader status` and the status page give details for each alert.
groups:
  - name: ringleader
    rules:
      - alert: RingleaderRankDead
        expr: ringleader_rank_up == 0
        for: 15s
        labels: { severity: critical }
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.job_name }} on {{ $labels.host }} is dead or silent.

      # An elastic job evicts a dead rank, and a fixed job terminates, before a scrape can observe
      # `ringleader_rank_up == 0`. The next two rules detect such failures from counters instead.
      - alert: RingleaderRankLost
        expr: increase(ringleader_job_epochs_total{cause="death"}[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A rank of {{ $labels.job_name }} died, and the job continued without it.

      - alert: RingleaderJobFailed
        expr: increase(ringleader_jobs_failed_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: A job of the coordinator at {{ $labels.instance }} failed; `ringleader status` shows the cause.

      # Repeated short stalls, as in a job with long steps, can coincide with every scrape.
      # The rule therefore requires a single wait of more than 60 s.
      - alert: RingleaderJobStalled
        expr: |
          ringleader_job_diagnosis{finding=~"stalled|deadlock"}
            and on (instance, job_name) ringleader_current_wait_seconds > 60
        labels: { severity: critical }
        annotations:
          summary: Ranks of {{ $labels.job_name }} have waited for over a minute ({{ $labels.finding }}).

      # A job has one finding at a time, so this series is intermittent. Fire if over 50% of scrapes have it.
      - alert: RingleaderStraggler
        expr: |
          count_over_time(ringleader_rank_culprit{finding="straggler"}[4m])
            / ignoring (finding) count_over_time(ringleader_rank_up[4m]) > 0.5
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.job_name }} on {{ $labels.host }} is a persistent straggler.

      - alert: RingleaderLossyLink
        expr: |
          rate(ringleader_link_lost_packets_total[2m]) / rate(ringleader_link_sent_packets_total[2m]) > 0.03
            and rate(ringleader_link_sent_packets_total[2m]) > 50
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: >-
            The link from rank {{ $labels.rank }} on {{ $labels.host }} to rank {{ $labels.peer }} of
            {{ $labels.job_name }} loses {{ $value | humanizePercentage }} of its packets.
