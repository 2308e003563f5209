# A broker, a schema registry, a database and a worker, for development:
#   docker compose -f infra/compose.yaml up --build
# Applications on the host then use:
#   RUNFOLD_KAFKA=127.0.0.1:9092
#   RUNFOLD_DATABASE_URL=postgresql://runfold:runfold@127.0.0.1:5432/runfold
#   RUNFOLD_REGISTRY_URL=http://127.0.0.1:8081
name: runfold

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # Clients reconnect to the advertised address, so the host and the other containers each need a listener.
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-topics.sh", "--bootstrap-server", "kafka:19092", "--list"]
      interval: 10s
      timeout: 20s
      retries: 12

  registry:
    image: confluentinc/cp-schema-registry:7.9.0
    ports: ["127.0.0.1:8081:8081"]
    environment:
      SCHEMA_REGISTRY_HOST_NAME: registry
      SCHEMA_REGISTRY_LISTENERS: http://0.0.0.0:8081
      SCHEMA_REGISTRY_KAFKASTORE_BOOTSTRAP_SERVERS: PLAINTEXT://kafka:19092
      SCHEMA_REGISTRY_KAFKASTORE_TOPIC_REPLICATION_FACTOR: 1
    depends_on:
      kafka: { condition: service_healthy }
    healthcheck:
      test: ["CMD", "bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/8081"]
      interval: 5s
      timeout: 5s
      retries: 24

  postgres:
    image: postgres:17
    ports: ["127.0.0.1:5432:5432"]
    environment:
      POSTGRES_USER: runfold
      POSTGRES_PASSWORD: runfold
      POSTGRES_DB: runfold
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the image's temporary first-run server answers on the Unix socket.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "runfold"]
      interval: 2s
      timeout: 5s
      retries: 30

  worker:
    build:
      context: ..
      dockerfile: infra/Dockerfile
    command: ["worker"]
    environment:
      RUNFOLD_KAFKA: kafka:19092
      RUNFOLD_DATABASE_URL: postgresql://runfold:runfold@postgres:5432/runfold
      RUNFOLD_REGISTRY_URL: http://registry:8081
      RUNFOLD_METRICS_ADDRESS: 0.0.0.0:9464
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:9464/healthz')"]
      interval: 10s
      timeout: 5s
      start_period: 60s
    depends_on:
      registry: { condition: service_healthy }
      kafka: { condition: service_healthy }
      postgres: { condition: service_healthy }
    restart: unless-stopped

  # Started by --profile monitoring. Its alerts are at http://127.0.0.1:9090/alerts.
  prometheus:
    image: prom/prometheus:v2.53.0
    profiles: [monitoring]
    command: ["--config.file=/etc/runfold/prometheus-compose.yaml"]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./monitoring:/etc/runfold:ro"]

volumes:
  kafka:
  postgres:
