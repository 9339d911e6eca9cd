import shutil

import pytest

import oddmill
from oddmill.audit.verify import verify_project
from oddmill.dataset.snapshot import read_partition_index
from oddmill.errors import IntegrityError
from oddmill.project.factories import open_mlflow_store
from oddmill.registry.data_versions import get_local_copy_paths
from support import flip_byte, make_clip_table, query_sqlite, raises_code


def assert_problems(fixture, *expected):
    """Each of `expected` is a problem's code, followed by the values that its message names."""
    report = verify_project(fixture.project)
    assert report.problem_codes == [code for code, *_ in expected], report.problems
    for message, (_, *values) in zip(report.problems, expected, strict=True):
        assert all(str(value) in message for value in values), message


def test_a_flipped_byte_in_any_file_of_a_version_is_reported(project_fixture):
    version = project_fixture.versions.get_version(1)
    assert {
        "MLmodel",
        "record/oddmill.yaml",
        "record/evaluation.json",
        "artifacts/scorer/score.onnx",
    } < version.registration.files.keys()
    for name in version.registration.files:
        flip_byte(version.directory / name)
        assert_problems(project_fixture, ("altered_file", name))
        flip_byte(version.directory / name)
    assert_problems(project_fixture)


@pytest.mark.parametrize("name", ["manifest.json", "score.onnx"])
def test_loading_rejects_an_overwritten_model(project_with_three_versions, name):
    versions = project_with_three_versions.versions
    source = versions.get_version(1).directory / "artifacts/scorer" / name
    shutil.copy(source, versions.get_version(3).directory / "artifacts/scorer")
    with raises_code("altered_file", name, error_class=IntegrityError):
        oddmill.load(project_with_three_versions.root)


@pytest.mark.parametrize("copy_index", [0, 1], ids=["in the project", "in DVC's cache"])
def test_altered_data_is_detected_before_training_and_by_verify(project_fixture, copy_index):
    project = project_fixture.project
    partition = read_partition_index(project.paths.batches)[0]
    path = get_local_copy_paths(project, partition)[copy_index]
    flip_byte(path, 500)
    assert_problems(project_fixture, ("altered_file", path, "version 1"))
    project_fixture.add_source_file(make_clip_table(300, 1, 5_000))
    with raises_code("altered_file", path, error_class=IntegrityError):
        project_fixture.run_pipeline()
    path.unlink()
    assert "fit" in project_fixture.run_pipeline()
    assert path.exists()
    assert_problems(project_fixture)


def test_a_deleted_run_version_or_directory_is_reported(project_with_three_versions):
    fixture = project_with_three_versions
    run_id = fixture.versions.get_version(1).registration.mlflow_run
    client = open_mlflow_store(fixture.project).client
    client.delete_run(run_id)
    client.delete_model_version("clips", "2")
    shutil.rmtree(fixture.versions.get_version(3).directory)
    assert_problems(
        fixture,
        ("missing_directory", "version 3"),
        ("missing_mlflow_run", "version 1", run_id),
        ("missing_mlflow_version", "version 2"),
    )


def test_an_added_file_and_a_redirected_version_are_reported(project_fixture):
    (project_fixture.versions.get_version(1).directory / "code/extra.py").touch()
    query_sqlite(
        project_fixture.root / "mlflow/mlflow.db",
        "UPDATE model_versions SET storage_location = '/elsewhere'",
    )
    assert_problems(
        project_fixture, ("unexpected_file", "extra.py"), ("altered_mlflow_source", "/elsewhere")
    )


def test_a_removed_ledger_is_not_mistaken_for_a_new_project(project_fixture):
    shutil.rmtree(project_fixture.root / "ledger")
    assert_problems(project_fixture, ("missing_ledger",))
