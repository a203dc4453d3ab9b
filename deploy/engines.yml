# What the `engine` service of docker-compose.yml can be. ENGINE names one.
services:
  sglang:
    image: ${SGLANG_IMAGE:-lmsysorg/sglang:v1.0.1}
    entrypoint: [sh, /deploy/start.sh, sglang]
    command: --host 0.0.0.0 --port 30000 --model-path "${MODEL:-Qwen/Qwen3-0.6B}" ${ENGINE_FLAGS:-}
    shm_size: 32g
    volumes:
      - sglang-cache:/root/.cache
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  cpu:
    build: {context: .., target: engine}
    entrypoint: [sh, /deploy/start.sh, cpu-engine]
    command: --host 0.0.0.0 --port 30000 --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" ${ENGINE_FLAGS:-}
    volumes:
      - cache:/home/gateway/.cache
