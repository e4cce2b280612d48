# From the repository's root: docker build -f services/engine/Dockerfile -t tailrace-engine .
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make \
    && pip install --no-cache-dir uv
COPY . /source
RUN uv venv /opt/tailrace \
    && uv pip install --python /opt/tailrace --no-cache --compile-bytecode \
        --constraints /source/constraints.txt /source \
    && /opt/tailrace/bin/python -c "import _tailrace_cpu"

FROM python:3.12-slim
# Triton compiles its launchers when they are first used.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home tailrace && install -d -o tailrace /models
COPY --from=build /opt/tailrace /opt/tailrace
ENV HF_HOME=/models TAILRACE_CACHE_DIR=/models/tailrace
ENV PATH=/opt/tailrace/bin:$PATH TAILRACE_HOST=0.0.0.0 TAILRACE_PORT=8000
USER 10001
EXPOSE 8000
ENTRYPOINT ["tailrace"]
CMD ["engine"]
