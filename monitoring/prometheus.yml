# A whole Prometheus config. To add placerd to one that you have, copy the rule file and the job.
rule_files:
  - placerd-alerts.yml

scrape_configs:
  - job_name: placerd
    scrape_interval: 5s
    static_configs:
      - targets: ["pi1.local:10847", "pi2.local:10847"]
