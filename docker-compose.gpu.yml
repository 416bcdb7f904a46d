# Gives worker-1 an NVIDIA card, and leaves worker-2 the layers that it cannot hold. See docs/docker.md.
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --detach --wait

services:
  broker:
    # Without --stages, which would give the processor layers that the card has room for.
    command:
      - broker
      - --host=0.0.0.0
      - --port=7700
      - --export-key=/data/key/cluster
      - --model=${SHARDCTL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --dtype=${SHARDCTL_DTYPE:-auto}
      - --min-workers=2
      - --replicas=1

  worker-1:
    build:
      context: .
      args:
        EXTRAS: cuda
    command: [worker, --name=worker-1, --engine=tinygrad, "--device=CUDA:0"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu, compute, utility] # the driver's CUDA library, and nvidia-smi

  worker-2:
    command: [worker, --name=worker-2, --engine=cpu]
