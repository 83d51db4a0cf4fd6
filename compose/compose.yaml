name: laggard

x-laggard: &laggard
  build:
    context: ..
    dockerfile: compose/Dockerfile
  init: true
  restart: unless-stopped
  depends_on:
    kafka:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:29092,HOST://:9092,CONTROLLER://:29093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:29092,HOST://127.0.0.1:${KAFKA_PORT:-9092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:29093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
    ports:
      - 127.0.0.1:${KAFKA_PORT:-9092}:9092
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:29092"]
      interval: 15s
      timeout: 15s
      start_period: 90s

  server:
    <<: *laggard
    command:
      [serve, --kafka, "kafka:29092", --db, /data/laggard.duckdb, --token-file, /secrets/token, --config, /etc/laggard.toml]
    environment:
      LAGGARD_HOST: 0.0.0.0 # Inside its container. The host publishes it on loopback only.
      LAGGARD_PORT: "8400"
    ports:
      - 127.0.0.1:${LAGGARD_PORT:-8400}:8400
    volumes:
      - ./laggard.toml:/etc/laggard.toml:ro
      - data:/data
      - secrets:/secrets
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8400/healthz', timeout=5)"]
      interval: 10s
      timeout: 10s
      start_period: 60s

  # Add more with `docker compose up --scale worker=N`.
  worker:
    <<: *laggard
    command: [worker, --kafka, "kafka:29092"]

  # Stands in for the cluster: its scheduler, and the agents on its nodes. For those, see examples/laggard-agent.service and .yaml.
  # An agent asks NCCL's RAS during a stall only if it is started with `--ras localhost:28028`.
  emulator:
    <<: *laggard
    command:
      [simulate, "${SCENARIO:-demo}", --managed, --kafka, "kafka:29092", --speed, "${SPEED:-5}", --unique-jobs]
    restart: on-failure:3 # It resumes its run from the orders topic.

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    group_add: ["10001"] # To read the token.
    depends_on:
      server:
        condition: service_healthy
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - secrets:/secrets:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    environment: # Anyone on this machine may look, and there is no account that could change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/laggard.json
    depends_on:
      prometheus:
        condition: service_healthy
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s

volumes:
  kafka:
  data:
  secrets:
  prometheus:
