# One broker and two workers on this machine. See docs/docker.md.
name: shardctl

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  SHARDCTL_BROKER: broker:7700
  SHARDCTL_KEY_FILE: /data/key/cluster
  HF_TOKEN: # the host's, if it has one

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 30s

x-worker: &worker
  <<: *service
  environment: *environment
  volumes:
    - weights:/data/cache
    - key:/data/key:ro
  depends_on:
    broker:
      condition: service_healthy # by then the key is there
  stop_grace_period: 15s # a worker takes up to 8 s to hand its shards over

services:
  broker:
    <<: *service
    hostname: broker
    command:
      - broker
      - --host=0.0.0.0
      - --port=7700
      - --export-key=/data/key/cluster
      - --model=${SHARDCTL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --dtype=${SHARDCTL_DTYPE:-auto}
      - --min-workers=2
      - --stages=2
    environment: *environment
    ports:
      - 127.0.0.1:7700:7700
      - 127.0.0.1:7701:7701
      - 127.0.0.1:7702:7702
    volumes:
      - weights:/data/cache
      - key:/data/key
      - state:/data/state # holds the broker's own secret, so no worker mounts it
    healthcheck:
      <<: *healthcheck
      test: [CMD, shardctl, status]

  worker-1:
    <<: *worker
    command: [worker, --name=worker-1, --shared-by=2]
    healthcheck:
      <<: *healthcheck
      test: [CMD, shardctl, status, --expect-worker=worker-1]

  worker-2:
    <<: *worker
    command: [worker, --name=worker-2, --shared-by=2]
    healthcheck:
      <<: *healthcheck
      test: [CMD, shardctl, status, --expect-worker=worker-2]

volumes:
  weights:
  key:
  state:
