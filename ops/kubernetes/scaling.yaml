# Needs KEDA, and a Prometheus of the Prometheus operator that selects the PodMonitor below.
# A query cannot ask which namespace it is for, so the ScaledObject names its own: to deploy
# elsewhere, replace each `default`. Replace each `monitoring` by the namespace of Prometheus.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tailrace-engine
  namespace: default
spec:
  scaleTargetRef: {name: tailrace-engine}
  minReplicaCount: 1  # with no engine, gateways refuse requests, so no queue would ever grow
  maxReplicaCount: 16  # each engine needs a partition, and --request-partitions is 16
  triggers:
    - type: prometheus
      metadata:
        # KEDA makes this call, from its own namespace.
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # The job is the PodMonitor's namespace and name. Other servers export these names too.
        query: sum(vllm:num_requests_waiting{job="default/tailrace"})
        threshold: "8"
        ignoreNullValues: "false"  # missing metrics are an error, not a sign of an idle fleet
    - type: prometheus  # without this, engines that are busy but have no queue would be removed
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(vllm:num_requests_running{job="default/tailrace"})
        threshold: "32"
        ignoreNullValues: "false"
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
