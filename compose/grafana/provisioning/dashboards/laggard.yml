apiVersion: 1
providers:
  - {name: laggard, type: file, options: {path: /etc/grafana/dashboards}}
