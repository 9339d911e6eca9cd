"""Shared test support: sample tables, project fixtures and subprocesses."""

import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pandas as pd
import psutil
import pytest
from ruamel.yaml import YAML

from oddmill.audit.verify import verify_project
from oddmill.demo.aurora import simulate_clip_features
from oddmill.errors import OddmillError
from oddmill.labeling.label_files import read_labels
from oddmill.labeling.store import record_labels
from oddmill.modalities.batch import ScoringOptions
from oddmill.pipeline.creation import create_project
from oddmill.pipeline.graph import STAGES
from oddmill.pipeline.run import PipelineRun
from oddmill.project.context import Project
from oddmill.project.factories import open_embedded_mlflow_store
from oddmill.registry.promotion import PromotionService
from oddmill.registry.versions import VersionRegistry
from oddmill.scoring.batch import score_source

REPOSITORY_ROOT = Path(__file__).parents[2]
SHARED_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
BIN_DIRECTORY = Path(sys.executable).parent

SITECUSTOMIZE_DIRECTORY = str(REPOSITORY_ROOT / "tests/support/instrumentation")
FAST_TRAINING_CONFIG = {"candidates": ["knn"]}


def get_real_data_path(name):
    if not (SHARED_DATA_DIRECTORY / name).exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return SHARED_DATA_DIRECTORY / name


def skip_or_fail(reason):
    """Skip a test whose prerequisite is missing. CI installs them all, so there it fails."""
    if os.environ.get("ODDMILL_TEST_SERVERS"):
        pytest.fail(reason)
    pytest.skip(reason)


def make_clip_table(count=300, seed=0, first=1, intruders=0):
    return simulate_clip_features(count, seed, first, intruders)


class CommandResult(subprocess.CompletedProcess):
    @property
    def error_code(self):
        """The reason code with which the command ended, or None."""
        match = re.search(r"^error: .* \[(\w+)\]\s*\Z", self.stderr, re.MULTILINE | re.DOTALL)
        return match and match[1]


@contextmanager
def raises_code(code, *values, error_class=OddmillError):
    """Assert that the block raises an error with `code`, whose message names each of `values`."""
    with pytest.raises(error_class) as raised:
        yield raised
    assert raised.value.code == code, raised.value
    for value in values:
        assert str(value) in str(raised.value)


def run_command(*args, cwd=None, expect=0, program="oddmill", **env):
    """Run a program, and assert the exit status `expect` and the absence of a traceback."""
    env = os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"} | env
    result = subprocess.run(
        [BIN_DIRECTORY / program, *map(str, args)],
        cwd=cwd,
        env=env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert expect is None or result.returncode == expect, result.stdout + result.stderr
    return CommandResult(result.args, result.returncode, result.stdout, result.stderr)


def query_sqlite(path, statement, *values):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement, values).fetchall()


def flip_byte(path, position=-20):
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)


class ProjectFixture:
    """A project whose source is its directory `nights`."""

    def __init__(self, root):
        self.root = root
        self.source_directory = root / "nights"

    @classmethod
    def from_frame(cls, root, frame, **data):
        fixture = cls(root)
        fixture.add_source_file(frame)
        create_project(root, {"source": str(fixture.source_directory)} | data, name="clips")
        fixture.update_settings(training=FAST_TRAINING_CONFIG)
        return fixture

    def copy_to(self, root):
        shutil.copytree(self.root, root)
        return ProjectFixture(root)

    @property
    def project(self):
        return Project.open(self.root)

    @property
    def versions(self):
        return VersionRegistry(self.project)

    @property
    def promotions(self):
        return PromotionService(self.project)

    @property
    def ledger_state(self):
        return self.versions.ledger.get_state()

    @property
    def last_verdict(self):
        return self.versions.ledger.find_entries("verdict", limit=1)[0].body.details.to_json()

    def add_source_file(self, frame: pd.DataFrame):
        self.source_directory.mkdir(parents=True, exist_ok=True)
        path = (
            self.source_directory / f"night-{len(list(self.source_directory.iterdir())) + 1:02}.csv"
        )
        frame.to_csv(path, index=False)
        return path

    def update_settings(self, **settings):
        yaml = YAML()
        path = self.root / "oddmill.yaml"
        document = yaml.load(path)
        for key, value in settings.items():
            if isinstance(value, dict):
                document.setdefault(key, {}).update(value)
            else:
                document[key] = value
        yaml.dump(document, path)

    def run_pipeline(self):
        """Run the stages in this process, without Prefect, and return those that were stale."""
        run = PipelineRun(self.project)
        with run.lock_project(), run.tasks.track_run():
            for stage in STAGES:
                run.run_stage_if_stale(stage)
        return [name for name in run.executed_stages if name not in ("ingest", "promote")]

    def run_cli(self, *args, **options):
        return run_command("-C", self.root, *args, **options)

    def run_cli_json(self, *args, **options):
        return json.loads(self.run_cli(*args, "--json", **options).stdout)


def add_labels(fixture, frame, random=False):
    """Record labels as `oddmill label` does, and return the ids that no stored row has."""
    path = fixture.root.parent / "labels.csv"
    frame.to_csv(path, index=False)
    labels, unknown_ids = read_labels(fixture.project, path, random)
    record_labels(fixture.project, labels, "")
    return unknown_ids


def find_processes_in(directory):
    """Return the command lines of the processes whose working directory is in `directory`."""
    processes = psutil.process_iter(["cwd", "cmdline"])
    return [
        p.info["cmdline"]
        for p in processes
        if p.info["cwd"] and Path(p.info["cwd"]).is_relative_to(directory)
    ]


def assert_recovers(fixture, champions):
    """Assert that after a crash a champion loads, the ledger verifies and a run cleans up."""
    assert fixture.versions.load_scorer().version in champions
    assert verify_project(fixture.project).problems == []
    assert "Waiting" not in fixture.run_cli("run").stdout
    assert verify_project(fixture.project).problems == []
    assert (
        open_embedded_mlflow_store(fixture.project).get_aliases("clips")["champion"]
        == fixture.ledger_state.champion
    )
    assert (
        query_sqlite(
            fixture.root / "mlflow/mlflow.db", "SELECT name FROM runs WHERE status = 'RUNNING'"
        )
        == []
    )
    for table in ("flow_run", "task_run"):
        query = f"SELECT name FROM {table} WHERE state_type IN ('RUNNING', 'PENDING')"
        assert query_sqlite(fixture.root / ".oddmill/prefect/prefect.db", query) == []
    assert find_processes_in(fixture.root) == []


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    """Return the first true result of `condition`. The timeout only ends a failing test."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        time.sleep(0.05)
    pytest.fail(f"the condition was not met within {seconds} seconds")


@contextmanager
def run_in_background(fixture, *arguments, **env):
    """Start a long-lived command. On exit, it must end with status 0 after SIGTERM."""
    log = fixture.root.parent / f"{arguments[0]}-{time.monotonic_ns()}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [BIN_DIRECTORY / "oddmill", "-C", fixture.root, *map(str, arguments)],
            env=os.environ | env,
            stdout=output,
            stderr=output,
        )
    process.log = log
    try:
        yield process
    finally:
        killed = process.poll() == -9
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
            print(log.read_text()[-5_000:])
    assert killed or process.returncode == 0


@contextmanager
def run_scoring_server(fixture, *arguments, **env):
    port = find_free_port()
    with (
        run_in_background(fixture, "serve", "--port", port, *arguments, **env) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
    ):
        wait_until(lambda: client.get("/ping"))
        client.process = process
        yield client


@contextmanager
def run_webhook_receiver():
    """Yield the URL of a receiver on loopback, and the list of JSON bodies that it receives."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook-secret", received
        server.shutdown()


def score_dataframe(fixture, frame):
    """Score as `oddmill score` does, and return its output."""
    frame.to_csv(fixture.root.parent / "tonight.csv", index=False)
    return score_source(
        fixture.project, fixture.root.parent / "tonight.csv", None, ScoringOptions()
    ).frame
