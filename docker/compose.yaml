# The shared services on one host, reachable on loopback only. docs/deployment.md has the steps.
name: oddmill

x-addresses: &addresses
  ODDMILL_LEDGER: postgresql://oddmill@postgres:5432/oddmill
  ODDMILL_MLFLOW: http://mlflow:5000
  ODDMILL_PREFECT: http://prefect:4200/api
  ODDMILL_STORAGE: s3://oddmill
  ODDMILL_DASK: tcp://dask:8786

x-database: &database
  PGPASSWORD: ${ODDMILL_SECRET_DATABASE:?run docker/make-env.sh}

x-bucket: &bucket
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: ${ODDMILL_SECRET_S3_USER:?run docker/make-env.sh}
  AWS_SECRET_ACCESS_KEY: ${ODDMILL_SECRET_S3:?run docker/make-env.sh}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-credentials: &credentials
  MLFLOW_TRACKING_USERNAME: oddmill
  MLFLOW_TRACKING_PASSWORD: ${ODDMILL_SECRET_MLFLOW:?run docker/make-env.sh}
  PREFECT_API_AUTH_STRING: oddmill:${ODDMILL_SECRET_PREFECT:?run docker/make-env.sh}

x-hardened: &hardened
  restart: unless-stopped
  init: true
  security_opt: [no-new-privileges:true]

x-python: &python
  <<: *hardened
  image: oddmill-worker:local
  pull_policy: never
  cap_drop: [ALL]

x-project-file: &settings
  type: bind
  source: ${ODDMILL_PROJECT:?set it to the project directory}/oddmill.yaml
  target: /project/oddmill.yaml
  read_only: true
  bind: {create_host_path: false}

services:
  postgres:
    <<: *hardened
    image: postgres:15.14-bookworm
    user: postgres
    cap_drop: [ALL]
    environment:
      POSTGRES_USER: oddmill
      POSTGRES_PASSWORD: ${ODDMILL_SECRET_DATABASE:?run docker/make-env.sh}
      READER_PASSWORD: ${ODDMILL_SECRET_READER:?run docker/make-env.sh}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432"]
      interval: 5s
      start_period: 60s

  s3:
    <<: *hardened
    # Its entry point changes the owner of /data and then switches to the user seaweed.
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -ip=127.0.0.1
      # Only the S3 gateway authenticates, so the other components bind to loopback.
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -s3.iam=false
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
    environment: *bucket
    volumes: [s3:/data]
    ports: ["127.0.0.1:8333:8333"]
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s

  bucket:
    <<: *python
    build: {context: .., dockerfile: docker/worker.Dockerfile}
    restart: on-failure
    command: [python, -c, "import s3fs; s = s3fs.S3FileSystem(); s.exists('oddmill') or s.mkdir('oddmill')"]
    environment: *bucket
    healthcheck: {disable: true}
    depends_on:
      s3: {condition: service_healthy}

  mlflow:
    <<: *python
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --backend-store-uri=postgresql+psycopg://oddmill@postgres:5432/mlflow
      - --no-serve-artifacts
      - --default-artifact-root=s3://oddmill/mlflow
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --allowed-hosts=mlflow:5000,127.0.0.1:5000,localhost:5000
    environment:
      <<: [*database, *bucket]
      MLFLOW_AUTH_ADMIN_USERNAME: oddmill
      MLFLOW_AUTH_ADMIN_PASSWORD: ${ODDMILL_SECRET_MLFLOW:?run docker/make-env.sh}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${ODDMILL_SECRET_MLFLOW_FORMS:?run docker/make-env.sh}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes: [mlflow:/home/oddmill]
    ports: ["127.0.0.1:5000:5000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5000/health', timeout=5)"]
      interval: 10s
      start_period: 120s
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  prefect:
    <<: *python
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      <<: *database
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://oddmill@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: oddmill:${ODDMILL_SECRET_PREFECT:?run docker/make-env.sh}
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: ""
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/oddmill/ui
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    networks: [default, compute]
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health', timeout=5)"]
      interval: 10s
      start_period: 120s
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  # Dask executes arbitrary code from clients, so it has an internal network and publishes no port.
  dask:
    <<: *python
    command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:8787"]
    networks: [compute]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8787/health', timeout=5)"]
      interval: 10s
      start_period: 60s
    depends_on:
      bucket: {condition: service_completed_successfully}

  dask-worker:
    <<: *python
    command: [dask, worker, "tcp://dask:8786", --nthreads, "1", --memory-limit, "0", --no-dashboard, --dashboard-address, "127.0.0.1:8788"]
    networks: [compute]
    scale: 2
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8788/health', timeout=5)"]
      interval: 10s
      start_period: 60s
    depends_on:
      dask: {condition: service_healthy}

  worker:
    <<: *python
    environment:
      <<: [*addresses, *database, *bucket, *credentials]
      PREFECT_API_URL: http://prefect:4200/api
      ODDMILL_ACTOR: pool-worker
    # For ODDMILL_WEBHOOK_URL, and the password of a SQL source.
    env_file: [{path: worker.env, required: false}]
    networks: [default, compute]
    volumes:
      - worker:/home/oddmill
      # Mounted at the host path, since flow runs receive that path.
      - ${ODDMILL_DATA:?set it to the data directory}:${ODDMILL_DATA}:ro
    depends_on:
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}
      dask-worker: {condition: service_healthy}

  serve:
    <<: *hardened
    image: oddmill-serving:local
    build: {context: .., dockerfile: docker/serving.Dockerfile}
    pull_policy: never
    cap_drop: [ALL]
    environment:
      <<: [*addresses, *bucket]
      # It accepts external requests, so its ledger access is read-only.
      ODDMILL_LEDGER: postgresql://reader@postgres:5432/oddmill
      PGPASSWORD: ${ODDMILL_SECRET_READER:?run docker/make-env.sh}
      ODDMILL_TOKEN: ${ODDMILL_TOKEN:?run docker/make-env.sh}
    volumes: [serve:/project, *settings]
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

volumes: {postgres: {}, s3: {}, mlflow: {}, worker: {}, serve: {}}

networks: {default: {}, compute: {internal: true}}
