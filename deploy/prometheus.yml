# Each replica counts for itself, so each is scraped by its own address. Sum over `instance`.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: rollout-gateway
    dns_sd_configs:
      # On Kubernetes: gateway-replicas.rollout-gateway.svc.cluster.local
      - names: [gateway]
        type: A
        port: 8000
        refresh_interval: 15s
