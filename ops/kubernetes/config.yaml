apiVersion: v1
kind: ConfigMap
metadata:
  name: tailrace
data:
  TAILRACE_MODEL: HuggingFaceTB/SmolLM2-360M-Instruct
  TAILRACE_KAFKA: kafka:9092  # in another namespace, kafka.NAMESPACE.svc:9092
  # Deployments that share a Kafka each need their own prefix, even in different namespaces.
  TAILRACE_TOPIC_PREFIX: tailrace
