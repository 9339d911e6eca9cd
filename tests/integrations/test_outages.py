"""A service that stops in the middle of a run."""

import os
import signal
import subprocess

import pytest

from oddmill.audit.verify import verify_project
from support import BIN_DIRECTORY, ProjectFixture, make_clip_table, run_scoring_server, wait_until

pytestmark = pytest.mark.long
ROW = {"motion": 50, "blobs": 5, "active_sec": 15, "brightness": 55}


def run_until(fixture, prefix):
    """Start a run, and suspend it once it prints a line that starts with `prefix`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([BIN_DIRECTORY / "oddmill", "-C", fixture.root, "run"], **pipes)
    assert any(line.startswith(prefix) for line in process.stdout)
    os.kill(process.pid, signal.SIGSTOP)
    return process


@pytest.mark.parametrize(
    ("server_name", "stage_prefix"),
    [("postgres", "fit:"), ("postgres", "register:"), ("s3", "evaluate:")],
)
def test_an_outage_fails_the_run_but_not_serving_and_the_next_run_recovers(
    team, server_name, stage_prefix
):
    if stage_prefix == "fit:":
        team.enable_prefect()
    fixture = team.configure_services(
        ProjectFixture.from_frame(team.directory / "first", make_clip_table(1_500), id="clip")
    )
    fixture.run_pipeline()
    fixture.add_source_file(make_clip_table(1_500, 2, 20_000))
    server = getattr(team, server_name)
    with run_scoring_server(team.create_replica(fixture, "server")) as client:
        process = run_until(fixture, stage_prefix)
        server.stop()
        try:
            os.kill(process.pid, signal.SIGCONT)
            output = process.communicate(timeout=300)[0]
            assert process.returncode == 1 and "Traceback" not in output, output
            assert "error: " in output and "services." in output.partition("error: ")[2], output
            assert client.post("/score", json=[ROW]).json()["model_version"] == 1
            assert client.get("/ping").status_code == 200
        finally:
            server.start()
            server.wait_until_ready()

        # The gate may have promoted before the outage was noticed. That version is fully stored.
        replica = team.create_replica(fixture, "second", trains=True)
        assert replica.versions.load_scorer().version == replica.ledger_state.champion
        champion = replica.run_cli_json("run")["champion"]["version"]
        assert champion > 1 and verify_project(replica.project).problems == []
        wait_until(lambda: client.get("/health").json()["model_version"] == champion)
        wait_until(lambda: client.get("/health").json()["status"] == "ok")
    assert team.execute_sql("SELECT name FROM runs WHERE status = 'RUNNING'") == []


def test_a_rollback_to_a_local_version_needs_no_storage(team):
    fixture = team.configure_services(
        ProjectFixture.from_frame(team.directory / "first", make_clip_table(1_500), id="clip")
    )
    fixture.run_pipeline()
    fixture.add_source_file(make_clip_table(1_500, 2, 20_000))
    fixture.run_pipeline()
    team.s3.stop()
    try:
        fixture.run_cli("rollback", "--reason", "in a hurry")
        status = fixture.run_cli_json("status")
    finally:
        team.s3.start()
        team.s3.wait_until_ready()
    assert status["champion"]["version"] == 1 and "services.storage" in status["warnings"][0]
