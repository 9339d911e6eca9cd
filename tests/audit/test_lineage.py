import hashlib
import subprocess

import pytest

from oddmill.audit.environment import describe_environment
from oddmill.audit.reproduce import reproduce_version
from oddmill.io.files import hash_file
from support import make_clip_table, query_sqlite


def hash_project_files(fixture):
    files = (path for path in fixture.root.rglob("*") if path.is_file())
    return {
        path: hash_file(path) for path in files if fixture.project.paths.cache not in path.parents
    }


def test_lineage_refers_to_existing_runs_and_data(one_version_template):
    lineage = one_version_template.run_cli_json("lineage")
    root = one_version_template.root
    assert (lineage["version"], lineage["status"], lineage["seed"]) == (1, "champion", 0)
    assert lineage["decision"]["actor"] == "first-engineer" and "torch" in lineage["packages"]
    assert lineage["validation"][0]["status"] == "admitted"
    assert query_sqlite(
        root / "mlflow/mlflow.db",
        "SELECT status FROM runs WHERE run_uuid = ?",
        lineage["runs"]["mlflow"],
    ) == [("FINISHED",)]
    assert query_sqlite(
        root / ".oddmill/prefect/prefect.db",
        "SELECT state_type FROM flow_run WHERE id = ?",
        lineage["runs"]["prefect"],
    ) == [("COMPLETED",)]
    [partition] = lineage["data"]["partitions"]
    cache_path = root / ".dvc/cache/files/md5" / partition["dvc_md5"][:2] / partition["dvc_md5"][2:]
    assert hashlib.sha256(cache_path.read_bytes()).hexdigest() == partition["sha256"]
    assert partition["sha256"] in one_version_template.run_cli("lineage", 1).stdout


def test_lineage_at_a_time_names_the_champion_and_its_decision(project_with_three_versions):
    fixture = project_with_three_versions
    promotion_time = fixture.versions.ledger.find_entries("verdict", subject=3)[0].body.at
    rollback_time = fixture.promotions.roll_back_champion("too many alarms").body.at
    fixture.promotions.promote_version(3, "false alarm", force=True)
    assert fixture.run_cli_json("lineage", "--at", promotion_time)["version"] == 3
    lineage = fixture.run_cli_json("lineage", "--at", rollback_time)
    assert (lineage["version"], lineage["decision"]["kind"]) == (2, "rollback")
    assert lineage["decision"]["details"]["reason"] == "too many alarms"
    assert fixture.run_cli("lineage", "--at", "2001-01-01", expect=1).error_code == "no_champion"
    fixture.run_cli("lineage", "--at", "last Tuesday", expect=2)


def test_the_commit_is_recorded_with_whether_it_was_dirty(tmp_path):
    assert describe_environment(tmp_path)["project_git"] is None
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], [*identity, "commit", "--allow-empty", "-m", "first"]):
        subprocess.run(["git", *arguments], cwd=tmp_path, check=True, capture_output=True)
    clean = describe_environment(tmp_path)["project_git"]
    (tmp_path / "oddmill.yaml").touch()
    assert len(clean["commit"]) == 40 and not clean["dirty"]
    assert describe_environment(tmp_path)["project_git"] == clean | {"dirty": True}


@pytest.mark.long
def test_reproduce_uses_the_versions_own_data_and_settings_and_touches_nothing(project_fixture):
    project_fixture.update_settings(
        training={"candidates": ["infonce+gmm", "autoencoder+knn"]}, seed=5
    )
    project_fixture.run_pipeline()
    project_fixture.update_settings(seed=6)
    project_fixture.add_source_file(make_clip_table(300, 1, 5_000))
    before = hash_project_files(project_fixture)
    report = project_fixture.run_cli_json("reproduce", 2)
    assert (report["reproduced"], report["identical"], report["rows"], report["differences"]) == (
        True,
        True,
        1_500,
        [],
    )
    assert before == hash_project_files(project_fixture)


def test_reproduce_reports_a_change_in_code_or_packages(
    one_version_template, monkeypatch, tmp_path
):
    (tmp_path / "extra-1.0.dist-info").mkdir()
    (tmp_path / "extra-1.0.dist-info/METADATA").write_text("Name: extra\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("oddmill.training.contamination.CONTAMINATION_SHARE", 0.2)
    report = reproduce_version(one_version_template.versions, 1)
    assert not report["reproduced"]
    [difference] = report["differences"]
    assert difference.startswith("extra:") and "1.0" in difference
