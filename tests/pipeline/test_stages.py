import shutil
from pathlib import Path

import pytest

import oddmill
from oddmill.errors import SettingsError, StateError
from oddmill.pipeline.creation import create_project
from oddmill.pipeline.graph import write_dvc_file
from oddmill.pipeline.run import PipelineRun
from oddmill.project.context import Project
from oddmill.project.factories import open_source
from support import (
    FAST_TRAINING_CONFIG,
    REPOSITORY_ROOT,
    ProjectFixture,
    make_clip_table,
    raises_code,
)

TRAINING_STAGES = ["pretrain", "fit", "evaluate", "register"]


@pytest.mark.parametrize(
    ("change", "expected_stages"),
    [
        ({}, []),
        ({"gate": {"margin": 0.03}}, []),
        ({"validation": {"max_quarantined": 0.2}}, ["validate"]),
        ({"training": {"methods": {"knn": {"k": 3}}}}, TRAINING_STAGES[1:]),
        ({"seed": 1}, TRAINING_STAGES),
    ],
)
def test_changed_setting_reruns_only_the_dependent_stages(project_fixture, change, expected_stages):
    project_fixture.update_settings(**change)
    assert project_fixture.run_pipeline() == expected_stages
    assert PipelineRun(project_fixture.project).is_up_to_date()


def test_new_rate_registers_a_new_threshold_without_retraining(project_fixture):
    project_fixture.update_settings(false_alarm_rate=0.2)
    assert project_fixture.run_pipeline() == ["register"]
    frame = make_clip_table(2_000, 1)
    old = oddmill.load(project_fixture.root, 1).score(frame)
    new = oddmill.load(project_fixture.root).score(frame)
    assert old["score"].equals(new["score"])
    assert project_fixture.ledger_state.champion == 2
    assert new["is_anomaly"].mean() == pytest.approx(0.2, abs=0.04)


def test_same_rows_in_another_order_and_format_do_not_retrain(project_fixture):
    (project_fixture.source_directory / "night-01.csv").unlink()
    make_clip_table(1_500)[::-1].to_parquet(project_fixture.source_directory / "all.parquet")
    assert not PipelineRun(project_fixture.project).is_up_to_date()
    assert project_fixture.run_pipeline() == ["validate"]


@pytest.fixture
def package_copy(project_fixture, tmp_path, monkeypatch):
    """A copy of the package that `hash_modules` reads instead of the original."""
    project_fixture.run_pipeline()
    directory = shutil.copytree(
        Path(oddmill.__file__).parent,
        tmp_path / "code/oddmill",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    monkeypatch.setattr(oddmill.__spec__, "submodule_search_locations", [str(directory)])
    assert PipelineRun(project_fixture.project).is_up_to_date()
    return directory


def append_comment(path):
    path.write_text(path.read_text() + "# edited\n")


def test_changed_code_reruns_the_dependent_stages(project_fixture, package_copy):
    append_comment(package_copy / "detectors/knn.py")
    assert not PipelineRun(project_fixture.project).is_up_to_date()
    assert project_fixture.run_pipeline() == TRAINING_STAGES[:3]
    assert project_fixture.ledger_state.latest == 1


@pytest.mark.parametrize(
    ("modality", "is_stale"), [("image", False), ("video", False), ("tabular", True)]
)
def test_table_project_depends_only_on_the_code_of_its_modality(
    project_fixture, package_copy, modality, is_stale
):
    paths = list((package_copy / "modalities" / modality).rglob("*.py"))
    assert paths
    for path in paths:
        append_comment(path)
    assert PipelineRun(project_fixture.project).is_up_to_date() is not is_stale
    assert ("fit" in project_fixture.run_pipeline()) is is_stale


def test_deleted_data_files_are_restored_from_dvc(project_fixture):
    shutil.rmtree(project_fixture.root / "data")
    last_seq = project_fixture.versions.ledger.get_last_entry().seq
    assert project_fixture.run_pipeline() == []
    assert project_fixture.versions.ledger.get_last_entry().seq == last_seq


def test_unknown_label_column_raises_and_label_matching_ignores_case(project_fixture):
    project_fixture.update_settings(data={"label": "blbos"})
    with raises_code("missing_column", "data.label", "'blbos'", error_class=SettingsError):
        project_fixture.run_pipeline()
    project_fixture.update_settings(data={"label": "Blobs"})
    schema = project_fixture.project.settings.data_schema
    assert schema.label == "blobs"
    assert "blobs" not in schema.features


def test_name_cannot_change_after_registration(project_fixture):
    project_fixture.update_settings(name="other")
    with raises_code("name_changed", "'clips'", error_class=SettingsError):
        project_fixture.run_pipeline()


def test_project_directory_can_be_the_source_directory(tmp_path):
    make_clip_table(200).to_csv(tmp_path / "clips.csv", index=False)
    create_project(tmp_path, {"source": str(tmp_path)})
    ProjectFixture(tmp_path).update_settings(training=FAST_TRAINING_CONFIG)
    ProjectFixture(tmp_path).run_pipeline()
    assert PipelineRun(Project(tmp_path)).is_up_to_date()
    assert open_source(Project(tmp_path)).table_names == ["clips.csv"]


@pytest.mark.parametrize("name", ["oddmill.yaml", "dvc.yaml", "contract.json"])
def test_init_does_not_overwrite_existing_files(tmp_path, name):
    make_clip_table(50).to_csv(tmp_path / "clips.csv", index=False)
    (tmp_path / name).write_text("user content")
    with raises_code("file_exists", name, error_class=StateError):
        create_project(tmp_path, {"source": str(tmp_path / "clips.csv")})
    assert (tmp_path / name).read_text() == "user content"
    assert len(list(tmp_path.iterdir())) == 2


def test_repository_dvc_file_matches_the_generated_one(tmp_path):
    write_dvc_file(Project(tmp_path))
    assert (tmp_path / "dvc.yaml").read_text() == (REPOSITORY_ROOT / "dvc.yaml").read_text()
