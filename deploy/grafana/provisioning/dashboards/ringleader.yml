# Makes Grafana load the dashboards that Compose mounts.
apiVersion: 1
providers:
  - name: Ringleader
    type: file
    options:
      path: /etc/grafana/dashboards
