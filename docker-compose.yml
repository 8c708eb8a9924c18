# Valkey, SeaweedFS, two workers and Flower, on one machine. See docs/guides/deploying.md.
#
#   export FLOWER_PASSWORD=... STORE_SECRET=...
#   docker compose up --build --detach
#   docker compose exec worker lazaretto doctor
name: lazaretto

x-keys: &keys
  AWS_ACCESS_KEY_ID: lazaretto
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:?set STORE_SECRET to a secret key for the bucket}

x-settings: &settings
  <<: *keys
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  CELERY_APP: ${CELERY_APP:-title_search}
  CELERY_BROKER_URL: redis://valkey:6379/0
  CELERY_RESULT_BACKEND: redis://valkey:6379/0
  LAZARETTO_STORE: s3://checkpoints/jobs

x-app: &app
  build:
    context: .
    dockerfile: ops/Dockerfile
  init: true
  environment: *settings
  restart: unless-stopped
  depends_on:
    valkey:
      condition: service_healthy
    bucket:
      condition: service_completed_successfully

services:
  valkey:
    image: valkey/valkey:8.1-alpine
    command: [valkey-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: [valkey:/data]
    restart: unless-stopped
    healthcheck:
      test: [CMD, valkey-cli, ping]
      interval: 5s

  # For trying Lazaretto out. SeaweedFS does not sync its writes to disk, so if this machine loses
  # power, checkpoints that it has acknowledged can be lost. Use S3 or PostgreSQL for real work.
  seaweedfs:
    image: chrislusf/seaweedfs:4.29
    command:
      - server
      - -s3
      - -dir=/data
      - -ip=127.0.0.1 # all but its S3 port stays inside the container
      - -ip.bind=127.0.0.1
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: [seaweedfs:/data]
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s

  bucket:
    <<: *app
    command: [python, /ops/bootstrap.py]
    restart: on-failure
    depends_on:
      seaweedfs:
        condition: service_healthy

  worker:
    <<: *app
    command: [celery, worker, --concurrency=2, --disable-prefetch, --task-events, --loglevel=INFO]
    deploy:
      replicas: 2
    # Time to finish a unit and hand the job over. A longer unit is killed, and uses no attempt.
    stop_grace_period: 2m
    healthcheck:
      test: [CMD-SHELL, 'celery inspect ping --timeout 10 --destination "celery@$$(hostname)"']
      interval: 60s
      timeout: 30s
      start_period: 30s

  flower:
    <<: *app
    command: [lazaretto, flower, --address=0.0.0.0]
    environment:
      <<: *settings
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?set FLOWER_PASSWORD for the user admin}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 30s
      start_period: 30s

volumes:
  valkey:
  seaweedfs:
