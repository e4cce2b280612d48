global:
  scrape_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tailrace
    dns_sd_configs:
      - {names: [gateway, engine], type: A, port: 8000}
