"""Training and scoring on real Dask workers, each in its own directory."""

import subprocess
from contextlib import ExitStack

import distributed
import pytest

from support import (
    BIN_DIRECTORY,
    ProjectFixture,
    find_processes_in,
    make_clip_table,
    query_sqlite,
    wait_until,
)
from support.servers import find_free_ports

pytestmark = pytest.mark.long
TRAINING_CONFIG = {"candidates": ["default", "knn", "infonce+gmm", "autoencoder+knn", "icl", "lof"]}


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, a client, and the two workers' processes."""
    address = f"tcp://127.0.0.1:{find_free_ports(1)[0]}"
    workers = []
    loopback_options = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--host"]
    with ExitStack() as stack:
        for name, *arguments in [
            ["scheduler", "scheduler", *loopback_options, address],
            *(
                [n, "worker", address, "--nthreads=1", "--no-nanny", *loopback_options, "127.0.0.1"]
                for n in "ab"
            ),
        ]:
            (tmp_path / name).mkdir()
            with (tmp_path / f"{name}.log").open("w") as log:
                command = [BIN_DIRECTORY / "dask", *arguments]
                workers.append(subprocess.Popen(command, cwd=tmp_path / name, stderr=log))
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].kill)
        client = stack.enter_context(distributed.Client(address, timeout=60, set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        yield address, client, workers[1:]


def create_fixture(root, dask=None):
    fixture = ProjectFixture.from_frame(root, make_clip_table(3_000), id="clip")
    fixture.update_settings(training=TRAINING_CONFIG, services={"dask": dask})
    return fixture


def test_workers_match_one_process_even_if_one_is_killed(cluster, tmp_path):
    address, client, workers = cluster
    local = create_fixture(tmp_path / "alone")
    distributed_fixture = create_fixture(tmp_path / "spread", address)
    local.run_pipeline()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [BIN_DIRECTORY / "oddmill", "-C", distributed_fixture.root, "run"], **pipes
    ) as run:
        assert any(line.startswith("fit:") for line in run.stdout)
        wait_until(lambda: all(client.processing().values()))
        workers[0].kill()
        output = run.stdout.read()
    assert run.returncode == 0, output
    local_version, distributed_version = (
        fixture.versions.get_version(1) for fixture in (local, distributed_fixture)
    )
    assert local_version.registration.scorer == distributed_version.registration.scorer
    assert local_version.read_record("evaluation") == distributed_version.read_record("evaluation")
    query = "SELECT name, state_type FROM task_run WHERE name LIKE 'candidate%'"
    recorded = query_sqlite(distributed_fixture.root / ".oddmill/prefect/prefect.db", query)
    assert sorted(recorded) == sorted(
        (f"candidate {n}", "COMPLETED") for n in TRAINING_CONFIG["candidates"]
    )


def test_workers_report_to_each_new_embedded_server(cluster, tmp_path):
    fixture = ProjectFixture.from_frame(tmp_path / "site", make_clip_table(1_500), id="clip")
    for seed in (0, 1):
        fixture.update_settings(seed=seed, services={"dask": cluster[0]})
        fixture.run_cli("run")
    query = "SELECT state_type FROM task_run WHERE name = 'candidate knn'"
    assert query_sqlite(fixture.root / ".oddmill/prefect/prefect.db", query) == [("COMPLETED",)] * 2


def test_without_workers_the_run_fails_and_promotes_nothing(cluster, tmp_path):
    address, _, workers = cluster
    fixture = create_fixture(tmp_path / "site", address)
    for worker in workers:
        worker.kill()
    result = fixture.run_cli("run", expect=1)
    assert result.error_code == "service_unavailable"
    assert "services.dask" in result.stderr
    assert fixture.ledger_state.latest is None


def test_local_workers_score_like_one_process_and_exit(project_fixture, tmp_path):
    make_clip_table(300_000, 5).to_csv(input_path := tmp_path / "night.csv", index=False)
    local = project_fixture.run_cli("score", input_path, "--explain").stdout
    project_fixture.update_settings(services={"dask": 2})
    assert (
        project_fixture.run_cli("score", input_path, "--explain", cwd=project_fixture.root).stdout
        == local
    )
    wait_until(lambda: find_processes_in(project_fixture.root) == [])
