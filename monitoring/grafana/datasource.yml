# For /etc/grafana/provisioning/datasources/, unless Grafana knows your Prometheus already.
apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      timeInterval: 5s # the scrape interval, from which $__rate_interval follows
