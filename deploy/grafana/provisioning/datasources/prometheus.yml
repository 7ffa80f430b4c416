# Configures the Compose cluster's Prometheus as Grafana's data source.
apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      # Prometheus's scrape interval, from which Grafana computes `$__rate_interval`.
      timeInterval: 2s
