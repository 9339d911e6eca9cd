"""Tests the images and the Compose file, as far as possible without a Docker engine.

Each service's command, environment and health check run as processes, with only the addresses and
directories changed. PostgreSQL is the test server, and this environment replaces the worker image.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from support import BIN_DIRECTORY, REPOSITORY_ROOT, ProjectFixture, make_clip_table, wait_until
from support.servers import PostgresServer, find_executable, find_free_ports

DOCKER_DIRECTORY = REPOSITORY_ROOT / "docker"
TOOLS_DIRECTORY = REPOSITORY_ROOT / ".tools/bin"
SERVICES = {
    n: f"${{ODDMILL_{n.upper()}}}" for n in ("ledger", "mlflow", "prefect", "storage", "dask")
}


def read_instructions(image):
    text = (DOCKER_DIRECTORY / f"{image}.Dockerfile").read_text().replace("\\\n", "")
    return [line.split(None, 1) for line in text.splitlines() if line[:1].isalpha()]


def run_compose(directory, *arguments):
    command = [
        find_executable("docker-compose", TOOLS_DIRECTORY),
        "--file",
        directory / "compose.yaml",
        *arguments,
    ]
    return subprocess.run(command, capture_output=True, text=True, env={}, check=False)


class ComposeEmulator:
    def __init__(self, directory, postgres, stack):
        self.directory = directory
        self.stack = stack
        default_ports = ["5000", "4200", "8333", "8786", "8787", "8788", "8090", "8000"]
        self.ports = dict(zip(default_ports, map(str, find_free_ports(8)), strict=True))
        self.ports["5432"] = str(postgres.port)

    def localize(self, text, name=""):
        text = re.sub(r"\b(postgres|mlflow|prefect|s3|dask):(?=\d)", "127.0.0.1:", str(text))
        text = re.sub(r"(?<![\w/-])\d{4}\b", lambda port: self.ports.get(port[0], port[0]), text)
        text = re.sub(r"^/(project|home/oddmill)", str(self.directory / name), text)
        return text.replace("0.0.0.0", "127.0.0.1")

    def start(self, name, service, bin_directory=BIN_DIRECTORY, extra_arguments=()):
        image = service["image"].removeprefix("oddmill-").partition(":")[0]
        image_instructions = read_instructions(image) if image in ("worker", "serving") else []
        last_instructions = dict(image_instructions)
        env = dict(
            p.split("=")
            for k, v in image_instructions
            if k == "ENV"
            for p in v.replace('"', "").split()
        )
        (home := self.directory / name).mkdir(exist_ok=True)
        env = {k: self.localize(v, name) for k, v in (env | service.get("environment", {})).items()}
        env |= {
            "PATH": f"{bin_directory}:{TOOLS_DIRECTORY}:{os.environ['PATH']}",
            "HOME": str(home),
        }
        env |= (
            {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
            if bin_directory == BIN_DIRECTORY
            else {}
        )
        command = service.get("command") or json.loads(last_instructions["CMD"])
        command = [
            self.localize(argument, name)
            for argument in [*([] if image_instructions else ["weed"]), *command, *extra_arguments]
        ]
        with (self.directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=home, env=env, stdout=log, stderr=log, start_new_session=True
            )
        self.stack.callback(self._kill_process, process, name)
        check = service.get("healthcheck", {}).get("test", [])[1:]
        check = check or json.loads(last_instructions["HEALTHCHECK"].partition(" CMD ")[2])

        def is_healthy():
            assert process.poll() is None, name
            arguments = [self.localize(argument) for argument in check]
            return (
                subprocess.run(arguments, env=env, capture_output=True, check=False).returncode == 0
            )

        return process, lambda: wait_until(is_healthy, 300)

    def _kill_process(self, process, name):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"--- {name}\n{(self.directory / f'{name}.log').read_text()[-2_000:]}")


def install_serving_package(directory):
    """Install with the serving image's command, and return the directory of executables."""
    build = next(text for kind, text in read_instructions("serving") if kind == "RUN")
    build = build.replace("/opt/oddmill", str(directory)).replace("python", sys.executable, 1)
    subprocess.run(build, shell=True, cwd=REPOSITORY_ROOT, check=True, capture_output=True)
    installed = {path.name for path in directory.glob("lib/*/site-packages/*")}
    assert not installed & {"torch", "sklearn", "mlflow", "prefect", "dvc", "great_expectations"}
    return directory / "bin"


@pytest.mark.long
def test_the_whole_stack_trains_in_the_pool_on_dask_and_serves(tmp_path):
    shutil.copytree(
        DOCKER_DIRECTORY, docker := tmp_path / "docker", ignore=shutil.ignore_patterns(".env")
    )
    assert "required variable" in run_compose(docker, "config").stderr
    fixture = ProjectFixture.from_frame(tmp_path / "laptop", make_clip_table(1_500), id="clip")
    fixture.run_cli("run")
    fixture.update_settings(services=SERVICES | {"work_pool": "oddmill"})
    subprocess.run([docker / "make-env.sh", fixture.root, fixture.source_directory], check=True)
    services = json.loads(run_compose(docker, "config", "--format", "json").stdout)["services"]
    for name, service in services.items():
        assert re.fullmatch(r"oddmill-\w+:local|.+:\d+\.\d+.*", service["image"]), name
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
    assert all(dict(read_instructions(image))["USER"] == "10001" for image in ("serving", "worker"))

    env_output = subprocess.check_output(
        ["sh", "-ac", ". ./.env; env"], cwd=docker, env={}, text=True
    )
    variables = dict(line.split("=", 1) for line in env_output.splitlines())
    with ExitStack() as exit_stack:
        postgres = exit_stack.enter_context(PostgresServer(variables["PGPASSWORD"]))
        stack = ComposeEmulator(tmp_path, postgres, exit_stack)
        env = {k: stack.localize(v) for k, v in variables.items()} | {
            "AWS_EC2_METADATA_DISABLED": "true"
        }
        postgres.wait_until_ready()
        database_url = postgres.create_database("oddmill").replace(":${DB_PASSWORD}", "")
        psql = [
            postgres.bin_directory / "psql",
            database_url,
            "-v",
            "ON_ERROR_STOP=1",
            "-f",
            docker / "databases.sql",
        ]
        subprocess.run(psql, env=env | services["postgres"]["environment"], check=True)
        port_options = [
            f"-{p}.port{g}" for p in ("master", "volume", "filer") for g in ("", ".grpc")
        ]
        port_options = map(
            "{}={}".format, [*port_options, "-s3.port.grpc"], find_free_ports(7), strict=False
        )
        stack.start("s3", services["s3"], extra_arguments=["-dir=.", *port_options])[1]()
        assert stack.start("bucket", services["bucket"])[0].wait() == 0
        assert httpx.get(f"{env['AWS_ENDPOINT_URL']}/oddmill").status_code == 403
        for names in (["mlflow", "prefect", "dask"], ["dask-worker", "worker"]):
            for _, wait in [stack.start(name, services[name]) for name in names]:
                wait()

        assert "--mlflow-database" in fixture.run_cli("migrate", expect=1, **env).stderr
        server_url = env["ODDMILL_LEDGER"].removesuffix("oddmill")
        databases = [f"--{name}-database={server_url}{name}" for name in ("mlflow", "prefect")]
        fixture.run_cli("migrate", *databases, **env)
        fixture.add_source_file(make_clip_table(1_500, 2, 20_000))
        for variable in (
            "PREFECT_API_AUTH_STRING",
            "MLFLOW_TRACKING_PASSWORD",
            "AWS_ACCESS_KEY_ID",
        ):
            error_output = fixture.run_cli(
                "run", "--here", expect=1, **env | {variable: "not:right"}
            ).stderr
            assert variable in error_output

        (tmp_path / "serve").mkdir()
        shutil.copy(fixture.root / "oddmill.yaml", tmp_path / "serve")
        stack.start("serve", services["serve"], install_serving_package(tmp_path / "venv"))[1]()
        assert "0 3 1 1 *" in fixture.run_cli("schedule", "--cron", "0 3 1 1 *", **env).stdout
        output = fixture.run_cli("run", **env).stdout
        assert "Dask" in output
        assert fixture.run_cli_json("status", **env)["champion"]["version"] == 2
        assert fixture.run_cli_json("history", **env)[-1]["actor"] == "pool-worker"
        assert postgres.execute_sql("SELECT count(*) FROM deployment_schedule", "prefect") == [(2,)]

        def get_served_version():
            headers = {"Authorization": f"Bearer {variables['ODDMILL_TOKEN']}"}
            rows = make_clip_table(1).to_dict("records")
            url = f"http://127.0.0.1:{stack.ports['8000']}/score"
            return httpx.post(url, json=rows, headers=headers).json()["model_version"]

        wait_until(lambda: get_served_version() == 2)
        assert fixture.run_cli_json("verify", **env)["ok"]
        fixture.add_source_file(make_clip_table(300, 3, 30_000).assign(blobs=1))
        assert "'blobs'" in fixture.run_cli("run", expect=1, **env).stderr
