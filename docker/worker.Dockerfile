# All of oddmill: a worker of a Prefect pool by default, and also the Compose file's other
# Python services. Build from the checkout's root:
#   docker build --file docker/worker.Dockerfile --tag oddmill-worker .
FROM python:3.14-slim-bookworm AS build
WORKDIR /source
COPY requirements.lock pyproject.toml README.md ./
COPY flows flows
COPY src src
RUN python -m venv /opt/oddmill \
    && /opt/oddmill/bin/pip install --no-cache-dir --constraint requirements.lock . "mlflow[auth]"

FROM python:3.14-slim-bookworm
COPY --from=build /opt/oddmill /opt/oddmill
RUN useradd --uid 10001 --create-home oddmill && install -d -o oddmill /project
ENV PATH=/opt/oddmill/bin:$PATH
ENV DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
ENV PREFECT_WORKER_WEBSERVER_HOST=127.0.0.1 PREFECT_WORKER_WEBSERVER_PORT=8090
USER 10001
WORKDIR /home/oddmill
HEALTHCHECK --interval=10s --start-period=60s CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8090/health', timeout=5)"]
CMD ["prefect", "worker", "start", "--pool", "oddmill", "--type", "process", "--with-healthcheck"]
