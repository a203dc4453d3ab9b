# docker compose up               SGLang on a GPU
# ENGINE=cpu docker compose up    the embedded engine in its place
# Settings and keys: docs/deployment.md
name: rollout-gateway

x-service: &service
  restart: unless-stopped
  logging:
    driver: local

x-holds-turns: &holds-turns
  # The gateway's drain, plus ten seconds.
  stop_grace_period: 10s${GATEWAY_DRAIN_SECONDS:-600}s

services:
  balancer:
    <<: [*service, *holds-turns]
    image: haproxy:2.6-alpine
    ports:
      - ${PUBLISH:-8000}:8000
    volumes:
      - ./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    healthcheck:
      test: [CMD, wget, -qO/dev/null, "http://127.0.0.1:8000/healthz"]
      interval: 5s
      start_period: 30s
    depends_on:
      gateway: {condition: service_healthy}

  gateway:
    <<: [*service, *holds-turns]
    build: {context: ., target: gateway}
    entrypoint: [sh, /deploy/start.sh, gateway]
    command: [--host, 0.0.0.0, --port, "8000"]
    env_file:
      - {path: .env, required: false}
    environment:
      GATEWAY_ENGINE: ${GATEWAY_ENGINE:-http://engine:30000}
      GATEWAY_DRAIN_SECONDS: ${GATEWAY_DRAIN_SECONDS:-600}
      GATEWAY_ENGINE_RESTART_SECONDS: ${GATEWAY_ENGINE_RESTART_SECONDS:-540}
      GATEWAY_PUBLIC_URL:
      HF_TOKEN:
      REDIS_ADDRESS: redis:6379
    deploy:
      replicas: 3
    volumes:
      - ./deploy:/deploy:ro
      - keys:/keys:ro
      - cache:/home/gateway/.cache
      - ${CHECKPOINTS:-./checkpoints}:/checkpoints:ro
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 5s
      start_period: 5m
    depends_on:
      redis: {condition: service_healthy}
      engine: {condition: service_healthy}

  engine:
    <<: *service
    extends: {file: deploy/engines.yml, service: "${ENGINE:-sglang}"}
    ports:
      - 127.0.0.1:${ENGINE_PORT:-30000}:30000
    environment:
      HF_TOKEN:
    volumes:
      - ./deploy:/deploy:ro
      - keys:/keys:ro
      - ${CHECKPOINTS:-./checkpoints}:/checkpoints:ro
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:30000/health')"]
      interval: 10s
      # The first start downloads the model.
      start_period: 1h
    depends_on:
      keys: {condition: service_completed_successfully}

  redis:
    <<: *service
    image: redis:7-alpine
    user: redis
    entrypoint: [sh, /deploy/start.sh, redis]
    command: [--maxmemory, "${REDIS_MAXMEMORY:-8gb}"]
    stop_grace_period: 1m
    volumes:
      - ./deploy:/deploy:ro
      - keys:/keys:ro
      - sessions:/data
    healthcheck:
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /keys/REDIS_PASSWORD) redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 10m
    depends_on:
      keys: {condition: service_completed_successfully}

  keys:
    image: redis:7-alpine
    entrypoint: [sh, /deploy/start.sh, keys]
    network_mode: none
    environment:
      GATEWAY_ADMIN_KEY:
      ENGINE_API_KEY:
      ENGINE_ADMIN_API_KEY:
      REDIS_PASSWORD:
    volumes:
      - ./deploy:/deploy:ro
      - keys:/keys

  prometheus:
    <<: *service
    profiles: [metrics]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus

volumes:
  keys:
  sessions:
  cache:
  sglang-cache:
  metrics:
