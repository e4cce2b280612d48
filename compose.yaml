# docker compose up                        Kafka, a gateway and a CPU engine
# docker compose --profile gpu up --scale engine=0
# OTLP=http://jaeger:4317 docker compose --profile monitoring up
# Ports are published on loopback only, so no API key is set.
name: tailrace

x-environment: &environment
  TAILRACE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  TAILRACE_KAFKA: kafka:9092
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTLP:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-service: &service
  environment: *environment
  volumes: [models:/models]
  depends_on: [kafka]
  restart: unless-stopped
  stop_grace_period: 40s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    interval: 10s
    start_period: 10m

services:
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    ports: [127.0.0.1:9092:19092]
    volumes: [kafka:/var/lib/kafka/data]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:9092,CONTROLLER://:9093,HOST://:19092
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:9092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1

  gateway:
    <<: *service
    build: {context: ., dockerfile: services/gateway/Dockerfile}
    command: [gateway, --grpc-port=8001, --gateway-id=gateway]
    ports: [127.0.0.1:8000:8000, 127.0.0.1:8001:8001]

  engine: &engine
    <<: *service
    build: {context: ., dockerfile: services/engine/Dockerfile}

  engine-gpu:
    <<: *engine
    profiles: [gpu]
    shm_size: 2gb  # for NCCL
    networks: {default: {aliases: [engine]}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  jaeger:
    image: jaegertracing/all-in-one:1.72.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: [127.0.0.1:16686:16686]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ./ops/monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./ops/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: [127.0.0.1:3000:3000]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./ops/monitoring/grafana-sources.yaml:/etc/grafana/provisioning/datasources/tailrace.yaml:ro
      - ./ops/monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tailrace.yaml:ro
      - ./ops/monitoring/dashboard.json:/dashboards/tailrace.json:ro

volumes:
  kafka:
  models:
