apiVersion: v1
kind: ConfigMap
metadata:
  name: tailrace
data:
  TAILRACE_MODEL: HuggingFaceTB/SmolLM2-360M-Instruct
  TAILRACE_KAFKA: kafka:9092
