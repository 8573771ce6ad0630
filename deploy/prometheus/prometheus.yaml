# The part of a Prometheus configuration that the alerts rely on: a job named trainshape.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: trainshape
    # Pods, not the Service's DNS name: that drops unready pods, just when their metrics matter.
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_container_port_name
          - __meta_kubernetes_pod_phase
        regex: trainshape;metrics;Running
        action: keep
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
