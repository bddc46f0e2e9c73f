# The whole service on one machine. Fill in infra/.env from .env.example, then:
#   docker compose -f infra/compose.yaml up --build --detach
name: stainops

x-service: &service
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-stainops: &stainops
  <<: *service
  build: ..
  shm_size: 1gb # for Ray's object store

x-ray-token: &ray-token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/.env}

x-health: &health
  interval: 5s
  start_period: 2m

services:
  s3:
    <<: *service
    build: { context: .., dockerfile: infra/s3.Dockerfile }
    # A folder under /data is a bucket.
    command: [sh, -c, "mkdir -p /data/slides /data/datasets && exec minio server /data --address 0.0.0.0:9000"]
    environment:
      MINIO_ROOT_USER: ${S3_ACCESS_KEY:?set it in infra/.env}
      MINIO_ROOT_PASSWORD: ${S3_SECRET_KEY:?set it in infra/.env}
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9000"]

  prefect-server:
    <<: *stainops
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_UI_API_URL: /api
      # Kept in memory, a lease is lost in a restart, and the slot that it held is never given back.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/home/stainops/.prefect"]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/4200"]

  # Drives each run, and alone holds the storage keys: the Ray workers get them with their tasks.
  prefect-worker:
    <<: *stainops
    command:
      - stainops
      - serve
      - ${STAINOPS_SOURCE:-s3://slides}
      - ${STAINOPS_DEST:-s3://datasets/main}
      - --cron=${STAINOPS_CRON:-0 2 * * *}
      - --timezone=${STAINOPS_TIMEZONE:-UTC}
      - --address=ray-head:6379
    environment:
      <<: *ray-token
      PREFECT_API_URL: http://prefect-server:4200/api
      PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set it in infra/.env}
      AWS_ENDPOINT_URL: http://s3:9000
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in infra/.env}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in infra/.env}
    stop_grace_period: 1m
    depends_on:
      s3: { condition: service_healthy }
      prefect-server: { condition: service_healthy }
      ray-head: { condition: service_healthy }

  ray-head:
    <<: *stainops
    command: >-
      ray start --head --block --port=6379 --num-cpus=0 --object-store-memory=536870912
      --include-dashboard=false --disable-usage-stats
    environment: *ray-token
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/6379"]

  ray-worker:
    <<: *stainops
    command: >-
      ray start --block --address=ray-head:6379 --num-cpus=${RAY_WORKER_CPUS:-2}
      --object-store-memory=536870912 --disable-usage-stats
    environment: *ray-token
    deploy:
      replicas: ${RAY_WORKERS:-2}
    depends_on:
      ray-head: { condition: service_healthy }

volumes:
  s3:
  prefect:
