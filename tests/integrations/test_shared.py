"""One project on real PostgreSQL and S3 servers, used from several project directories."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from oddmill.audit.prediction import get_prediction_lineage
from oddmill.audit.reproduce import reproduce_version
from oddmill.audit.verify import verify_project
from oddmill.errors import IntegrityError, SettingsError, StateError
from oddmill.monitoring.check import check_production
from oddmill.monitoring.log_sync import download_recent_log
from oddmill.registry.batches import read_batch_checks, resolve_batch
from oddmill.registry.ledger.details import ContractDetails
from oddmill.registry.ledger.entries import Change
from oddmill.registry.ledger.store import Ledger
from support import (
    ProjectFixture,
    make_clip_table,
    raises_code,
    run_command,
    run_scoring_server,
    wait_until,
)

long = pytest.mark.long
INTRUDER = {"motion": 70, "blobs": 1, "active_sec": 23, "brightness": 54}


def create_trained_project(team, batch_count=1):
    fixture = team.configure_services(
        ProjectFixture.from_frame(team.directory / "first", make_clip_table(1_500), id="clip")
    )
    fixture.run_pipeline()
    for night in range(2, batch_count + 1):
        fixture.add_source_file(make_clip_table(1_500, night, 10_000 * night))
        fixture.run_pipeline()
    return fixture


def test_a_version_is_served_verified_and_reproduced_from_a_replica(team):
    fixture = team.enable_prefect().configure_services(
        ProjectFixture.from_frame(team.directory / "first", make_clip_table(1_500), id="clip")
    )
    assert fixture.run_cli_json("run")["champion"]["version"] == 1
    assert list(fixture.root.rglob("*.db")) == list((fixture.root / ".dvc").rglob("*.db"))
    assert ("promote",) in team.execute_sql("SELECT name FROM task_run", "_prefect")
    assert team.execute_sql("SELECT alias, version FROM registered_model_aliases") == [
        ("champion", 1)
    ]
    secrets = [team.env[name].encode() for name in ("DB_PASSWORD", "AWS_SECRET_ACCESS_KEY")]
    for file in (path for path in fixture.root.rglob("*") if path.is_file()):
        assert not any(secret in file.read_bytes() for secret in secrets), file

    replica = team.create_replica(fixture, "second")
    fixture.root.rename(team.directory / "gone")
    with run_scoring_server(replica) as client:
        response = client.post("/score", json=[INTRUDER]).json()
    assert (response["model_version"], response["predictions"][0]["is_anomaly"]) == (1, True)
    prediction = response["predictions"][0]["prediction_id"]
    auditor = team.create_replica(replica, "auditor")
    assert get_prediction_lineage(auditor.versions, prediction)["prediction"]["input"] == INTRUDER
    report = verify_project(replica.project)
    assert (report.problems, report.entries) == ([], 4)
    assert reproduce_version(replica.versions, 1)["identical"]

    [graph_key] = [key for key in team.s3.list_keys(team.name) if key.endswith("score.onnx")]
    team.s3.client.put_object(Bucket="team", Key=graph_key, Body=b"another")
    report = verify_project(replica.project)
    assert report.problem_codes == ["altered_file"]
    assert graph_key in report.problems[0]
    with raises_code("altered_file", graph_key, error_class=IntegrityError):
        team.create_replica(replica, "third").versions.load_scorer()


def test_a_lock_spans_replicas_and_losing_it_prevents_writes(team):
    fixture = team.configure_services(
        ProjectFixture.from_frame(team.directory / "first", make_clip_table(), id="clip")
    )
    replica = team.create_replica(fixture, "second")
    messages = []
    entered = threading.Event()

    def acquire_lock():
        with replica.project.acquire_lock("run", messages.append):
            entered.set()

    with ThreadPoolExecutor(1) as pool, fixture.project.acquire_lock("run"):
        pool.submit(acquire_lock)
        assert f"process {os.getpid()}" in wait_until(lambda: messages)[0]
        assert replica.project.locks.is_held("run") and not entered.is_set()
        team.execute_sql(
            "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND granted"
        )
        assert entered.wait(60)
        with raises_code("lock_lost", "services.ledger", error_class=StateError):
            Ledger(fixture.project).append_change(Change("contract", "late", ContractDetails()))
    assert Ledger(fixture.project).get_last_entry() is None


def test_concurrent_replicas_append_to_one_chain(team):
    fixture = team.configure_services(
        ProjectFixture.from_frame(team.directory / "first", make_clip_table(), id="clip")
    )
    ledgers = [Ledger(team.create_replica(fixture, f"other-{n}").project) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(
                lambda n: ledgers[n % 6].append_change(Change("contract", n, ContractDetails())),
                range(24),
            )
        )
    entries = [entry for entry, _ in Ledger(fixture.project).read_unverified_rows()]
    assert [entry.body.previous for entry in entries[1:]] == [e.digest for e in entries[:-1]]
    assert len(entries) == 25


@pytest.mark.parametrize(
    ("services", "code", "value"),
    [
        ({"ledger": "postgresql://me:secret@db/x"}, "invalid_setting", "services.ledger"),
        ({"ledger": "postgresql://db/x"}, "invalid_setting", "mlflow and storage"),
        (
            {"ledger": "mysql://db/x", "mlflow": "x", "storage": "/x"},
            "invalid_setting",
            "postgresql://",
        ),
        (
            {"ledger": "${UNSET_HERE}", "mlflow": "x", "storage": "/x"},
            "missing_environment_variable",
            "UNSET_HERE",
        ),
        ({"ledgr": "postgresql://db/x"}, "invalid_setting", "services.ledger"),
    ],
)
def test_an_invalid_service_setting_is_reported(tmp_path, services, code, value):
    fixture = ProjectFixture.from_frame(tmp_path, make_clip_table(), id="clip")
    fixture.update_settings(services=services)
    with raises_code(code, value, error_class=SettingsError):
        Ledger(fixture.project)


@long
def test_a_replica_resumes_from_the_shared_state(team):
    fixture = create_trained_project(team)
    replica = team.create_replica(fixture, "second", trains=True)
    assert replica.run_pipeline() == []
    fixture.add_source_file(make_clip_table(1_500, 2, 20_000))
    assert "evaluate" in replica.run_pipeline()
    assert (fixture.run_pipeline(), fixture.ledger_state.champion) == ([], 2)

    fixture.add_source_file(make_clip_table(300, 3, 30_000, intruders=150))
    replica.run_pipeline()
    [held] = [check for check in read_batch_checks(fixture.project) if check.status == "held"]
    resolve_batch(team.create_replica(fixture, "third").project, held.id, "excluded", "an incident")
    assert read_batch_checks(replica.project)[-1].status == "excluded"

    engineer = team.create_replica(fixture, "fourth")
    with run_scoring_server(team.create_replica(fixture, "server")) as client:
        engineer.run_cli("rollback", "--reason", "a test")
        wait_until(lambda: client.get("/health").json()["model_version"] == 1)
    assert team.execute_sql("SELECT alias, version FROM registered_model_aliases") == [
        ("champion", 1)
    ]
    engineer.run_cli("promote", 2, "--reason", "again")
    engineer.run_cli("export", 2, "--with-rows", "-o", team.directory / "bundle.zip")
    assert engineer.run_cli_json("verify")["ok"]


@long
def test_the_monitor_counts_the_predictions_of_each_replica_once(team):
    fixture = create_trained_project(team)
    replicas = [team.create_replica(fixture, name) for name in ("second", "third")]
    for seed, replica in enumerate([*replicas, fixture, replicas[0]]):
        make_clip_table(200, seed + 5).to_csv(night := team.directory / "night.csv", index=False)
        replica.run_cli("score", night)
        download_recent_log(replica.project)
    assert len([key for key in team.s3.list_keys(team.name) if "/predictions/" in key]) == 4
    assert (
        fixture.run_cli_json("monitor")["rows"]
        == check_production(replicas[0].versions)["rows"]
        == 800
    )


@long
def test_dvc_and_mlflow_themselves_find_the_data_and_the_champion(team):
    fixture = create_trained_project(team)
    replica = team.create_replica(fixture, "second", trains=True)
    replica.run_pipeline()
    for path in [
        *replica.root.glob("data/batches/*"),
        *replica.root.glob(".dvc/cache/files/*/*/*"),
    ]:
        path.unlink()
    run_command("pull", "dvc.yaml:ingest", "--force", cwd=replica.root, program="dvc")
    assert len(list(replica.root.glob("data/batches/*.parquet"))) == 1

    load = "import mlflow; m = mlflow.pyfunc.load_model('models:/clips@champion')"
    uri = fixture.project.database.url.render_as_string(hide_password=False)
    code = f"{load}; print(m.predict([{INTRUDER}]).is_anomaly[0])"
    assert run_command("-c", code, program="python", MLFLOW_TRACKING_URI=uri).stdout == "True\n"


@long
def test_verify_reports_changes_to_the_services(team):
    fixture = create_trained_project(team, batch_count=2)
    partition = fixture.versions.get_version(1).read_admitted_data().partitions[0]
    key = f"{team.name}/clips/dvc/files/md5/{partition.md5[:2]}/{partition.md5[2:]}"
    team.s3.client.delete_object(Bucket="team", Key=key)
    team.execute_sql("UPDATE registered_model_aliases SET version = 1")
    report = verify_project(team.create_replica(fixture, "second").project)
    assert report.problem_codes == ["missing_file", "alias_mismatch"]
    assert key in report.problems[0] and "version 1, 2" in report.problems[0]
    assert "'champion'" in report.problems[1] and "version 1" in report.problems[1]

    team.execute_sql("DROP SCHEMA oddmill_clips CASCADE")
    new_replica = team.create_replica(fixture, "third", trains=True)
    assert "truncated_ledger" in verify_project(new_replica.project).problem_codes
    assert new_replica.run_cli("run", expect=1).error_code == "truncated_ledger"


@long
def test_gc_deletes_from_shared_storage_and_replicas_do_not_upload_again(team):
    fixture = create_trained_project(team)
    replica = team.create_replica(fixture, "second", trains=True)
    replica.run_pipeline()
    (fixture.source_directory / "night-01.csv").unlink()
    make_clip_table(1_500, 2, 20_000).to_csv(fixture.source_directory / "later.csv", index=False)
    fixture.run_pipeline()
    old_version = fixture.versions.get_version(1)
    partition = fixture.versions.get_version(1).read_admitted_data().partitions[0]
    engineer = team.create_replica(fixture, "third")
    engineer.run_cli("retire", 1)
    engineer.run_cli("gc", "--yes")
    remaining_keys = " ".join(team.s3.list_keys(team.name))
    assert (
        old_version.registration.path not in remaining_keys
        and partition.md5[2:] not in remaining_keys
    )
    replica.run_pipeline()
    assert partition.md5[2:] not in " ".join(team.s3.list_keys(team.name))
    assert verify_project(replica.project).problems == []
    assert engineer.run_cli_json("lineage", 1)["status"] == "retired"


@long
def test_an_embedded_project_migrates_with_its_history(team, project_with_three_versions):
    project_with_three_versions.run_cli("rollback", "--reason", "before the move")
    before = [
        project_with_three_versions.run_cli_json("history", "-n", 0),
        project_with_three_versions.run_cli_json("lineage", 1),
    ]
    # The shared database may have other experiments with the same ids as the embedded ones.
    other_project = team.enable_prefect().configure_services(
        ProjectFixture.from_frame(team.directory / "x", make_clip_table(), id="clip")
    )
    other_project.update_settings(name="another")
    other_project.run_cli("run")

    team.configure_services(project_with_three_versions)
    assert project_with_three_versions.run_cli("run", expect=1).error_code == "migration_required"
    project_with_three_versions.run_cli("migrate")
    assert (
        project_with_three_versions.run_cli("migrate", expect=1).error_code == "nothing_to_migrate"
    )

    replica = team.create_replica(project_with_three_versions, "second", trains=True)
    assert [replica.run_cli_json("history", "-n", 0), replica.run_cli_json("lineage", 1)] == before
    flow_run = before[1]["runs"]["prefect"]
    tasks = team.execute_sql(
        f"SELECT name FROM task_run WHERE flow_run_id = '{flow_run}'", "_prefect"
    )
    assert ("candidate knn",) in tasks
    assert replica.run_cli_json("reproduce", 2)["identical"]
    replica.add_source_file(make_clip_table(1_500, 4, 40_000))
    assert replica.run_cli_json("run")["champion"]["version"] == 4
    assert replica.run_cli_json("verify")["ok"] and other_project.run_cli_json("verify")["ok"]
