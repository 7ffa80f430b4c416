# Test cases for `promtool test rules`: each alert has a positive case and a similar negative case.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 5s

tests:
  - name: RankDead fires for a rank that stays down, but not for one missed heartbeat
    interval: 5s
    input_series:
      - { series: 'ringleader_rank_up{job_name="j", rank="0", host="a"}', values: 1 1 1 1 1 1 0 1 }
      - { series: 'ringleader_rank_up{job_name="j", rank="1", host="b"}', values: 1 1 1 0 0 0 0 0 }
    alert_rule_test:
      - { eval_time: 20s, alertname: RingleaderRankDead }
      - eval_time: 30s
        alertname: RingleaderRankDead
        exp_alerts:
          - exp_labels: { severity: critical, job_name: j, rank: "1", host: b }
            exp_annotations: { summary: Rank 1 of j on b is dead or silent. }

  - name: RankLost and JobFailed fire for 5 minutes after a failure, but not after a graceful leave
    interval: 1m
    input_series:
      - { series: 'ringleader_job_epochs_total{job_name="j", cause="death"}', values: 0 0 1x9 }
      - { series: 'ringleader_job_epochs_total{job_name="k", cause="departure"}', values: 0 0 1x9 }
      - { series: 'ringleader_jobs_failed_total{instance="c"}', values: 3 3 4x9 }
    alert_rule_test:
      - { eval_time: 1m, alertname: RingleaderRankLost }
      - { eval_time: 1m, alertname: RingleaderJobFailed }
      - eval_time: 2m
        alertname: RingleaderRankLost
        exp_alerts:
          - exp_labels: { severity: warning, job_name: j, cause: death }
            exp_annotations: { summary: "A rank of j died, and the job continued without it." }
      - eval_time: 2m
        alertname: RingleaderJobFailed
        exp_alerts:
          - exp_labels: { severity: critical, instance: c }
            exp_annotations: { summary: A job of the coordinator at c failed; `ringleader status` shows the cause. }
      - { eval_time: 8m, alertname: RingleaderRankLost }
      - { eval_time: 8m, alertname: RingleaderJobFailed }

  - name: JobStalled fires for one long wait, but not for repeated short waits or a long transfer
    interval: 30s
    input_series:
      - { series: 'ringleader_job_diagnosis{job_name="stuck", finding="stalled"}', values: 1x4 }
      - { series: 'ringleader_current_wait_seconds{job_name="stuck", rank="0"}', values: 2+30x4 }
      - { series: 'ringleader_current_wait_seconds{job_name="stuck", rank="1"}', values: 2+30x4 }
      - { series: 'ringleader_job_diagnosis{job_name="uneven", finding="stalled"}', values: 1x4 }
      - { series: 'ringleader_current_wait_seconds{job_name="uneven", rank="0"}', values: 5x4 }
      - { series: 'ringleader_job_diagnosis{job_name="large", finding="healthy"}', values: 1x4 }
      - { series: 'ringleader_current_wait_seconds{job_name="large", rank="0"}', values: 2+30x4 }
    alert_rule_test:
      - { eval_time: 30s, alertname: RingleaderJobStalled }
      - eval_time: 2m
        alertname: RingleaderJobStalled
        exp_alerts:
          - exp_labels: { severity: critical, job_name: stuck, finding: stalled }
            exp_annotations: { summary: Ranks of stuck have waited for over a minute (stalled). }

  - name: Straggler fires for a rank that is the culprit in most scrapes, but not in a single scrape
    interval: 30s
    input_series:
      - { series: 'ringleader_rank_up{job_name="j", rank="0", host="a"}', values: 1x11 }
      - { series: 'ringleader_rank_up{job_name="j", rank="1", host="b"}', values: 1x11 }
      - series: ringleader_rank_culprit{job_name="j", rank="0", host="a", finding="straggler"}
        values: _ _ _ 1 stale
      - series: ringleader_rank_culprit{job_name="j", rank="1", host="b", finding="straggler"}
        values: 1 1 1 stale 1 1 1 stale 1 1 1 stale
    alert_rule_test:
      - { eval_time: 1m, alertname: RingleaderStraggler }
      - eval_time: 4m
        alertname: RingleaderStraggler
        exp_alerts:
          - exp_labels: { severity: warning, job_name: j, rank: "1", host: b }
            exp_annotations: { summary: Rank 1 of j on b is a persistent straggler. }

  - name: LossyLink fires at 10% packet loss, but not at 1% loss or at a low packet rate
    interval: 30s
    input_series:
      - { series: 'ringleader_link_sent_packets_total{job_name="j", rank="0", host="a", peer="1"}', values: 0+9000x10 }
      - { series: 'ringleader_link_lost_packets_total{job_name="j", rank="0", host="a", peer="1"}', values: 0+900x10 }
      - { series: 'ringleader_link_sent_packets_total{job_name="j", rank="1", host="b", peer="2"}', values: 0+9000x10 }
      - { series: 'ringleader_link_lost_packets_total{job_name="j", rank="1", host="b", peer="2"}', values: 0+90x10 }
      - { series: 'ringleader_link_sent_packets_total{job_name="j", rank="2", host="c", peer="0"}', values: 0+4x10 }
      - { series: 'ringleader_link_lost_packets_total{job_name="j", rank="2", host="c", peer="0"}', values: 0+1x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: RingleaderLossyLink }
      - eval_time: 5m
        alertname: RingleaderLossyLink
        exp_alerts:
          - exp_labels: { severity: warning, job_name: j, rank: "0", host: a, peer: "1" }
            exp_annotations: { summary: The link from rank 0 on a to rank 1 of j loses 10% of its packets. }
