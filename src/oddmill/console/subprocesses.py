"""The console's subprocesses: oddmill commands, and the MLflow and Prefect servers."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, BinaryIO

import httpx

from oddmill.errors import StateError
from oddmill.integrations.postgres import PostgresDatabase
from oddmill.polling import poll_until
from oddmill.project.context import Project
from oddmill.project.factories import open_embedded_mlflow_store, open_mlflow_store

_RUN_MODULE = (sys.executable, "-P", "-m")
_START_TIMEOUT_SECONDS = 180
_INHERITED_MLFLOW_VARIABLES = ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_MODEL_CATALOG_URI")


class SubprocessManager:
    """Starts subprocesses. All but `oddmill run` are terminated when the console exits.

    Attributes:
        server_urls: For each server that was requested, the future of its URL.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self._exit_stack = ExitStack()
        self._oddmill_command = (*_RUN_MODULE, "oddmill", "-C", str(project.root))
        self._run_process: subprocess.Popen | None = None
        self._lock = threading.Lock()
        self._verify_processes: set[subprocess.Popen] = set()
        self._executor = ThreadPoolExecutor(2, "servers")
        self.server_urls: dict[str, Future[str]] = {}

    @property
    def is_running(self) -> bool:
        """Whether the process from `start_run` is alive."""
        return self._run_process is not None and self._run_process.poll() is None

    def start_run(self) -> None:
        """Start `oddmill run` in a new session, so that Ctrl-C on the console does not stop it."""
        with self._lock:
            if not self.is_running:
                with self._open_log_file("run") as log_file:
                    self._run_process = subprocess.Popen(
                        [*self._oddmill_command, "run"],
                        stdin=subprocess.DEVNULL,
                        stdout=log_file,
                        stderr=log_file,
                        start_new_session=True,
                    )

    def verify_project(self) -> dict[str, Any]:
        """Return the report of `oddmill verify`. In this process, it would slow every request."""
        with subprocess.Popen(
            [*self._oddmill_command, "verify", "--json"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            self._verify_processes.add(process)
            stdout, stderr = process.communicate()
            self._verify_processes.discard(process)
        if not stdout:
            last_line = (stderr.strip() or "the process was terminated").splitlines()[-1]
            message = re.sub(r"^error: | \[\w+\]$", "", last_line)
            raise StateError(message, code="verification_aborted")
        return json.loads(stdout)

    def start_server(self, name: str) -> None:
        """Start "mlflow" or "prefect" in the background, unless it is starting or has started."""
        start = {"mlflow": self._start_mlflow, "prefect": self._start_prefect}[name]
        with self._lock:
            future = self.server_urls.get(name)
            if future is None or (future.done() and future.exception()):
                self.server_urls[name] = self._executor.submit(start)

    def close(self) -> None:
        for process in self._verify_processes.copy():
            process.terminate()
        self._exit_stack.close()
        # A server that was still starting may have been added to the stack in the meantime.
        self._executor.shutdown()
        self._exit_stack.close()

    def _start_mlflow(self) -> str:
        # Settings meant for another MLflow server, such as one that exposes it, must not apply.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _INHERITED_MLFLOW_VARIABLES or not name.startswith("MLFLOW_")
        }
        environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        embedded_store = open_embedded_mlflow_store(self._project)
        if address := self._project.services.mlflow:
            # The password is not passed on the command line, which any user can read.
            database_url = PostgresDatabase(address, "services.mlflow").url
            environment["PGPASSWORD"] = database_url.password or environment.get("PGPASSWORD", "")
            store_uri = database_url._replace(password=None).render_as_string()
        elif not embedded_store.file.exists():
            raise StateError(
                "the MLflow database does not exist yet; `oddmill run` creates it",
                code="missing_mlflow_database",
            )
        else:
            embedded_store.relocate()
            store_uri = open_mlflow_store(self._project).address
        port = _find_free_port()
        command = [*_RUN_MODULE, "oddmill.console.parent_watchdog", *_RUN_MODULE, "mlflow"]
        command += ["server", "--backend-store-uri", store_uri, "--no-serve-artifacts"]
        command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
        with self._open_log_file("mlflow") as log_file:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                cwd=self._project.paths.state,
                env=environment,
                start_new_session=True,
            )
        self._exit_stack.enter_context(process)
        url = f"http://127.0.0.1:{port}"
        is_settled = poll_until(
            lambda: process.poll() is not None or _is_healthy(url), 0.25, _START_TIMEOUT_SECONDS
        )
        if not is_settled or process.poll() is not None:
            raise StateError(
                f"the MLflow server did not start; see {log_file.name}", code="server_start_failed"
            )
        return url

    def _start_prefect(self) -> str:
        from oddmill_flows.launch import open_flow_launcher

        launcher = self._exit_stack.enter_context(open_flow_launcher(self._project))
        return launcher.start_server(ui_port=_find_free_port()).url.removesuffix("/api")

    def _open_log_file(self, name: str) -> BinaryIO:
        self._project.paths.state.mkdir(exist_ok=True)
        return (self._project.paths.state / f"console-{name}.log").open("wb")


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    except httpx.HTTPError:
        return False


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return int(server_socket.getsockname()[1])
