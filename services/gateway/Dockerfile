# From the repository's root: docker build -f services/gateway/Dockerfile -t tailrace-gateway .
FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
COPY . /source
# The gateway needs neither torch nor the kernels.
RUN echo torch > /excluded && uv venv /opt/tailrace \
    && uv pip install --python /opt/tailrace --no-cache --compile-bytecode --excludes /excluded \
        --constraints /source/constraints.txt --config-setting wheel.cmake=false \
        '/source[msk,registry]'

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home tailrace && install -d -o tailrace /models
COPY --from=build /opt/tailrace /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH HF_HOME=/models TAILRACE_HOST=0.0.0.0 TAILRACE_PORT=8000
USER 10001
EXPOSE 8000
ENTRYPOINT ["tailrace"]
CMD ["gateway"]
