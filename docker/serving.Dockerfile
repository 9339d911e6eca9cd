# Serves the project in /project. Build from the checkout's root:
#   docker build --file docker/serving.Dockerfile --tag oddmill-serving .
FROM python:3.14-slim-bookworm AS build
WORKDIR /source
COPY requirements.lock pyproject.toml ./
COPY docker/serving docker/serving
COPY flows flows
COPY src src
# A constraint pins a version without installing the package.
RUN python -m venv /opt/oddmill \
    && /opt/oddmill/bin/pip install --no-cache-dir --constraint requirements.lock ./docker/serving

FROM python:3.14-slim-bookworm
COPY --from=build /opt/oddmill /opt/oddmill
RUN useradd --uid 10001 --create-home oddmill && install -d -o oddmill /project
ENV PATH=/opt/oddmill/bin:$PATH
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30s CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/ping', timeout=5)"]
CMD ["oddmill", "-C", "/project", "serve", "--host", "0.0.0.0", "--port", "8000"]
