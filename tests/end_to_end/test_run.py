"""The commands as processes, on the real Prefect, MLflow and DVC."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from oddmill.pipeline.graph import STAGES
from oddmill.project.factories import open_mlflow_store
from support import (
    REPOSITORY_ROOT,
    SITECUSTOMIZE_DIRECTORY,
    ProjectFixture,
    assert_recovers,
    find_processes_in,
    get_real_data_path,
    make_clip_table,
    query_sqlite,
    run_command,
)

SLOW_LIBRARIES = {
    "torch",
    "prefect",
    "mlflow",
    "dvc",
    "great_expectations",
    "sklearn",
    "pandas",
    "numpy",
    "onnxruntime",
}


def get_imported_packages(*arguments):
    lines = run_command(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_help_and_status_import_no_slow_library_and_an_unchanged_run_only_dvc(one_version_template):
    assert "click" in get_imported_packages("--help")
    assert not SLOW_LIBRARIES & get_imported_packages("--help")
    assert not SLOW_LIBRARIES & get_imported_packages("-C", one_version_template.root, "status")
    assert SLOW_LIBRARIES & get_imported_packages("-C", one_version_template.root, "run") == {"dvc"}
    assert one_version_template.run_cli_json("run")["stages"] == []


@pytest.mark.long
def test_demo_in_a_git_checkout(tmp_path):
    """The demo flags the intruder, records every run, uses only loopback and leaks no process."""
    checkout = tmp_path / "checkout"
    network_log = tmp_path / "network.log"
    for name in (
        ".gitignore",
        "oddmill.yaml",
        "contract.json",
        "dvc.yaml",
        "data/.gitignore",
        "mlflow/.gitignore",
    ):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY_ROOT / name, checkout / name)
    for arguments in (["init"], ["add", "."]):
        subprocess.run(["git", *arguments], cwd=checkout, check=True, capture_output=True)

    result = run_command(
        "demo",
        cwd=checkout,
        PYTHONPATH=SITECUSTOMIZE_DIRECTORY,
        WATCH_NETWORK=str(network_log),
        PREFECT_API_URL="http://127.0.0.2:9/api",
    )
    assert result.stderr == ""
    assert "Clip 201" in result.stdout
    assert "is flagged" in result.stdout
    assert "blobs" in result.stdout
    assert set(network_log.read_text().split()) == {"127.0.0.1"}
    assert find_processes_in(checkout) == []

    fixture = ProjectFixture(checkout)
    assert fixture.ledger_state.champion == 2
    client = open_mlflow_store(fixture.project).client
    version = fixture.versions.get_version(2)
    parent = client.get_run(version.registration.mlflow_run)
    children = client.search_runs(
        [parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    )
    child_runs = {run.info.run_name: run for run in children}
    assert len(child_runs) >= 15
    assert {run.info.status for run in [parent, *children]} == {"FINISHED"}
    assert (
        len(client.get_metric_history(child_runs["encoder infonce"].info.run_id, "held_out_loss"))
        > 5
    )
    assert child_runs["candidate infonce+knn"].data.params["knn.k"] == "5"
    assert parent.data.params["seed"] == "0"
    assert len(client.list_artifacts(parent.info.run_id, "plots")) == 3
    tasks = query_sqlite(
        checkout / ".oddmill/prefect/prefect.db",
        "SELECT name, state_type FROM task_run WHERE flow_run_id = ?",
        version.registration.prefect_run,
    )
    assert {name for name, _ in tasks} >= {stage.name for stage in STAGES} | child_runs.keys()
    assert {state for _, state in tasks} == {"COMPLETED"}

    fixture.update_settings(training={"budget": 1})
    assert "night-003.csv" in run_command("demo", cwd=checkout).stdout
    status = subprocess.run(
        ["git", "status", "--porcelain"], cwd=checkout, capture_output=True, text=True, check=True
    )
    assert [line for line in status.stdout.splitlines() if not line.startswith("A ")] == [
        "AM oddmill.yaml"
    ]


@pytest.mark.long
def test_invalid_table_exits_1_is_recorded_and_keeps_the_champion(project_fixture):
    project_fixture.add_source_file(make_clip_table(300, 1, 5_000).assign(brightness=55))
    result = project_fixture.run_cli("run", expect=1)
    assert result.error_code == "contract_violation"
    assert "'brightness'" in result.stderr
    assert "constant" in result.stderr
    assert project_fixture.ledger_state.champion == 1
    assert find_processes_in(project_fixture.root) == []
    assert query_sqlite(
        project_fixture.root / ".oddmill/prefect/prefect.db",
        "SELECT name FROM task_run WHERE state_type = 'FAILED'",
    ) == [("validate",)]
    index_page = (project_fixture.root / "reports/data_docs/index.html").read_text()
    assert "brightness" in index_page
    assert "constant" in index_page


@pytest.mark.long
def test_dvc_repro_and_oddmill_run_share_stage_results(project_fixture):
    assert (
        run_command("repro", program="dvc", cwd=project_fixture.root).stdout.count(
            "didn't change, skipping"
        )
        == 5
    )
    project_fixture.add_source_file(make_clip_table(1_500, 1, 5_000))
    run_command("repro", program="dvc", cwd=project_fixture.root)
    assert project_fixture.ledger_state.champion == 2
    assert project_fixture.run_cli_json("run")["stages"] == []
    assert project_fixture.run_cli_json("reproduce", 2)["identical"]


@pytest.mark.long
def test_concurrent_runs_are_serialized(project_fixture):
    project_fixture.add_source_file(make_clip_table(1_500, 1, 5_000))
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: project_fixture.run_cli("run", "--json"), range(2)))
    second, first = sorted(results, key=lambda result: len(json.loads(result.stdout)["stages"]))
    assert "fit" in json.loads(first.stdout)["stages"]
    assert json.loads(second.stdout)["stages"] == []
    assert second.stderr.startswith("Waiting")
    assert project_fixture.ledger_state.latest == 2
    assert project_fixture.run_cli_json("verify")["ok"]


@pytest.mark.long
def test_moved_project_scores_verifies_and_runs(project_fixture, tmp_path):
    project_fixture.run_pipeline()
    moved = ProjectFixture(project_fixture.root.rename(tmp_path / "moved 100% ü"))
    moved.run_cli("score", moved.source_directory)
    moved.run_cli("verify")
    moved.add_source_file(make_clip_table(1_500, 1, 5_000))
    assert moved.run_cli_json("run")["champion"]["version"] == 2
    moved.run_cli("verify")
    assert not project_fixture.root.exists()
    assert (
        open_mlflow_store(moved.project)
        .client.get_model_version_download_uri("clips", "1")
        .startswith(str(moved.root))
    )


@pytest.mark.long
def test_run_killed_in_training_is_marked_crashed_and_releases_its_lock(project_fixture, tmp_path):
    project_fixture.update_settings(seed=1)
    traced_copy = project_fixture.copy_to(tmp_path / "traced")
    traced_copy.run_cli(
        "run", PYTHONPATH=SITECUSTOMIZE_DIRECTORY, WATCH_STEPS=str(tmp_path / "steps")
    )
    steps = (tmp_path / "steps").read_text().splitlines()
    step = next(number for number, line in enumerate(steps, 1) if "scores.npz" in line)
    project_fixture.run_cli(
        "run", expect=-9, PYTHONPATH=SITECUSTOMIZE_DIRECTORY, KILL_AT_STEP=str(step)
    )
    assert_recovers(project_fixture, {1})
    killed_runs = query_sqlite(
        project_fixture.root / "mlflow/mlflow.db", "SELECT name FROM runs WHERE status = 'KILLED'"
    )
    crashed_flow_runs = query_sqlite(
        project_fixture.root / ".oddmill/prefect/prefect.db",
        "SELECT id FROM flow_run WHERE state_type = 'CRASHED'",
    )
    assert len(killed_runs) == len(crashed_flow_runs) == 1


@pytest.mark.realdata
@pytest.mark.long
def test_nsl_kdd_from_a_file_to_a_deployed_scorer(tmp_path):
    train = get_real_data_path("nsl_kdd/train.csv.gz")
    test = get_real_data_path("nsl_kdd/test.csv.gz")
    run_command("init", tmp_path, "--data", train, "--label", "attack", "--normal", "normal")
    run_command("run", cwd=tmp_path)
    run_command("score", test, "-o", "scores.csv", cwd=tmp_path)
    assert (
        roc_auc_score(
            pd.read_csv(test)["attack"] != "normal", pd.read_csv(tmp_path / "scores.csv")["score"]
        )
        >= 0.94
    )
