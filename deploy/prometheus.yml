# Prometheus for the Compose cluster. The coordinator exports every rank's metrics, so it is the only target.
global:
  scrape_interval: 2s
  evaluation_interval: 2s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ringleader
    static_configs:
      - targets: ["coordinator:29701"]
