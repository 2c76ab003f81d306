# For /etc/grafana/provisioning/dashboards/. It loads placerd.json from the folder below.
apiVersion: 1
providers:
  - name: placerd
    type: file
    options:
      path: /etc/grafana/dashboards/placerd
