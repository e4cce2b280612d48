# Needs KEDA, and the Prometheus operator.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tailrace-engine
spec:
  scaleTargetRef: {name: tailrace-engine}
  minReplicaCount: 1  # with none, gateways refuse requests, and nothing would wait
  maxReplicaCount: 16  # --request-partitions
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated:9090
        query: sum(vllm:num_requests_waiting)
        threshold: "8"
    - type: prometheus  # or engines that just keep up would be taken away
      metadata:
        serverAddress: http://prometheus-operated:9090
        query: sum(vllm:num_requests_running)
        threshold: "32"
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tailrace
spec:
  selector:
    matchLabels: {app: tailrace}
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: tailrace, key: METRICS_KEY}
