import oddmill
from oddmill.audit.reproduce import reproduce_version
from oddmill.audit.verify import verify_project
from oddmill.errors import StateError
from oddmill.registry.retention import retire_version
from support import make_clip_table, raises_code, run_command


def test_gc_shows_its_plan_and_deletes_only_unreferenced_files(project_fixture):
    source_file = project_fixture.source_directory / "night-01.csv"
    for seed in (1, 2):
        make_clip_table(1_500, seed, 10_000 * seed).to_csv(source_file, index=False)
        project_fixture.run_pipeline()
    assert project_fixture.run_cli_json("gc") == {"plan": [], "deleted": False}
    project_fixture.run_cli("retire", 1)
    directory = project_fixture.versions.get_version(1).directory
    assert len(project_fixture.run_cli_json("gc")["plan"]) == 2 and directory.exists()

    project_fixture.run_cli("gc", "--yes")
    assert (
        not directory.exists()
        and len(list(project_fixture.project.paths.batches.glob("*.parquet"))) == 2
    )
    report = verify_project(project_fixture.project)
    assert report.problems == []
    assert "version 1" in report.notes[0]
    assert project_fixture.run_cli_json("lineage", 1)["status"] == "retired"
    assert "retired" in project_fixture.run_cli("lineage", 1).stdout
    assert project_fixture.run_pipeline() == []

    run_command("gc", "--workspace", "--force", program="dvc", cwd=project_fixture.root)
    for partition in project_fixture.project.paths.batches.glob("*.parquet"):
        partition.unlink()
    assert reproduce_version(project_fixture.versions, 2)["identical"]


def test_a_retired_version_cannot_serve_and_a_rollback_skips_it(project_with_three_versions):
    fixture = project_with_three_versions
    with raises_code("version_in_use", "version 3", error_class=StateError):
        retire_version(fixture.versions, 3, "")
    retire_version(fixture.versions, 2, "")
    with raises_code("retired_version", "version 2", error_class=StateError):
        oddmill.load(fixture.root, 2)
    with raises_code("retired_version", "version 2", error_class=StateError):
        fixture.promotions.promote_version(2, "x", force=True)
    assert fixture.promotions.roll_back_champion("worse").body.state.champion == 1


def test_retention_exempts_the_champion_rollback_target_and_baseline(project_with_three_versions):
    fixture = project_with_three_versions
    fixture.update_settings(retention={"keep_versions": 1}, false_alarm_rate=0.02)
    fixture.run_pipeline()
    assert fixture.ledger_state.baseline_version == 1
    assert fixture.versions.list_active_numbers() == [4, 3, 1]
