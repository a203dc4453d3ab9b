# docker build .                    the gateway, with no torch
# docker build --target engine .    the embedded engine, on the CPU
FROM python:3.11-slim-bookworm AS base
ENV VIRTUAL_ENV=/opt/venv
ENV PATH="$VIRTUAL_ENV/bin:$PATH"

FROM base AS gateway-packages
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY client_sdk client_sdk
COPY gateway_service gateway_service
RUN python -m venv "$VIRTUAL_ENV" \
    && "$VIRTUAL_ENV/bin/pip" install --no-cache-dir --constraint constraints.txt ".[server]"

FROM gateway-packages AS engine-packages
# PyPI's torch brings gigabytes of CUDA.
ARG TORCH_WHEELS=https://download.pytorch.org/whl/cpu/torch/
RUN "$VIRTUAL_ENV/bin/pip" install --no-cache-dir --constraint constraints.txt --find-links "$TORCH_WHEELS" ".[local]"

FROM base AS runtime
# A volume mounted on the cache takes its owner from the image.
RUN useradd --create-home --uid 10001 gateway && install -d -o gateway /home/gateway/.cache
USER 10001
WORKDIR /home/gateway
ENTRYPOINT ["rollout-gateway"]

FROM runtime AS engine
COPY --from=engine-packages /opt/venv /opt/venv
EXPOSE 30000
CMD ["engine", "--host", "0.0.0.0"]

FROM runtime AS gateway
COPY --from=gateway-packages /opt/venv /opt/venv
EXPOSE 8000
CMD ["serve", "--host", "0.0.0.0"]
