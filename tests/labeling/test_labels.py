import pandas as pd
import pytest

from oddmill.audit.reproduce import reproduce_version
from oddmill.audit.verify import verify_project
from oddmill.errors import DataError
from oddmill.pipeline.run import PipelineRun
from support import (
    ProjectFixture,
    add_labels,
    flip_byte,
    make_clip_table,
    raises_code,
    score_dataframe,
)


def load_training_sample(project_fixture):
    return PipelineRun(project_fixture.project).search_spec.search.sample


def count_training_rows(project_fixture):
    """Return the numbers of known anomalies, known normal rows and all rows."""
    sample = load_training_sample(project_fixture)
    return int(sample.is_anomalous.sum()), int(sample.is_known_normal.sum()), len(sample)


def find_label_entries(project_fixture):
    return project_fixture.versions.ledger.find_entries("label")


def test_labels_on_predictions_train_the_next_version_and_persist_when_the_rows_are_ingested(
    project_fixture, tmp_path
):
    frame = make_clip_table(1_000, 1, 5_000, intruders=4)
    scored = score_dataframe(project_fixture, frame)
    label_path = tmp_path / "reviewed.csv"
    scored[-6:].assign(label=["normal", "0", *["intruder"] * 4]).to_csv(label_path, index=False)
    project_fixture.run_cli("label", label_path)
    [entry] = find_label_entries(project_fixture)
    details = entry.body.details.to_json()
    assert (details["rows"], details["anomalies"]) == (6, 4)
    assert not PipelineRun(project_fixture.project).is_up_to_date()
    assert "fit" in project_fixture.run_pipeline()
    assert count_training_rows(project_fixture) == (4, 2, 1_506)
    assert project_fixture.versions.get_version(2).read_record("evaluation")["known_anomalies"] == 4

    project_fixture.add_source_file(frame)
    project_fixture.run_pipeline()
    assert count_training_rows(project_fixture) == (4, 2, 2_504)
    add_labels(project_fixture, pd.DataFrame({"clip": frame["clip"][-1:], "label": "normal"}))
    project_fixture.run_pipeline()
    assert count_training_rows(project_fixture) == (3, 3, 2_504)
    assert reproduce_version(project_fixture.versions, 2)["identical"]
    assert verify_project(project_fixture.project).problems == []

    partition_path = next(project_fixture.project.paths.batches.glob("labels-*"))
    flip_byte(partition_path, 100)
    assert partition_path.name in str(verify_project(project_fixture.project).problems[0])


def test_rows_without_an_id_are_matched_by_their_values_in_a_later_export(tmp_path):
    rows = make_clip_table(400).drop(columns="clip")
    project_fixture = ProjectFixture.from_frame(tmp_path / "project", rows)
    add_labels(project_fixture, rows[:3].assign(LABEL=["intruder", "intruder", None]))
    [source_path] = project_fixture.source_directory.iterdir()
    source_path.unlink()
    rows[::-1].to_parquet(project_fixture.source_directory / "export.parquet")
    project_fixture.run_pipeline()
    assert count_training_rows(project_fixture) == (2, 0, 400)


@pytest.mark.parametrize("is_random", [False, True], ids=["model-selected", "random"])
def test_only_randomly_sampled_labels_can_show_that_a_challenger_is_better(
    project_fixture, is_random
):
    frame = make_clip_table(200, 2, 9_000)
    anomalies = frame.assign(blobs=15 - frame["blobs"], label="intruder")
    add_labels(project_fixture, anomalies, is_random)
    project_fixture.run_pipeline()
    evidence = project_fixture.last_verdict["evidence"]
    assert evidence["known_anomalies"]["anomalies"] >= 10
    assert (evidence["labels"] is not None) == is_random


def test_an_unknown_id_is_reported(project_fixture):
    assert add_labels(project_fixture, pd.DataFrame({"clip": [5, 99_999], "label": 1})) == ["99999"]
    project_fixture.run_pipeline()
    assert count_training_rows(project_fixture) == (1, 0, 1_500)


@pytest.mark.parametrize(
    ("columns", "code", "values"),
    [
        ({"clip": [1], "is_anomaly": [True]}, "missing_column", ["'label'"]),
        ({"clip": [1], "label": [None]}, "no_labels", []),
        ({"motion": [1], "label": [1]}, "missing_column", ["'prediction_id'", "'clip'"]),
        (
            {"prediction_id": ["0123456789ab-3"], "label": [1]},
            "unknown_prediction",
            ["0123456789ab-3"],
        ),
    ],
)
def test_an_invalid_label_file_records_nothing(project_fixture, columns, code, values):
    with raises_code(code, *values):
        add_labels(project_fixture, pd.DataFrame(columns))
    assert find_label_entries(project_fixture) == []


def test_a_label_stays_with_its_observation_when_ids_restart(project_fixture):
    scored = score_dataframe(project_fixture, make_clip_table(0, 1, 1, intruders=5))
    add_labels(project_fixture, scored.assign(label="intruder"))
    project_fixture.add_source_file(make_clip_table(400, 2, 1))
    project_fixture.run_pipeline()
    sample = load_training_sample(project_fixture)
    assert len(sample) == 1_500 + 400 + 5
    assert sample.feature_batch.to_frame()["blobs"][sample.is_anomalous].tolist() == [1] * 5
    with raises_code("ambiguous_id", "'300'", error_class=DataError):
        add_labels(project_fixture, pd.DataFrame({"clip": [300], "label": "intruder"}))
    assert len(find_label_entries(project_fixture)) == 1


def test_a_label_matches_its_row_in_a_rounded_export(project_fixture):
    frame = make_clip_table(400, 1, 5_000)
    add_labels(project_fixture, frame[:3].assign(label="intruder"))
    project_fixture.add_source_file(frame.round())
    project_fixture.run_pipeline()
    assert count_training_rows(project_fixture) == (3, 0, 1_900)


def test_synonyms_of_normal_and_unknown_are_not_anomaly_types(project_fixture):
    labels = [
        "False Alarm",
        "false_positive",
        "benign",
        "unsure",
        "Not sure",
        "theft",
        "Theft",
        "1",
    ]
    add_labels(project_fixture, pd.DataFrame({"clip": range(1, 9), "label": labels}))
    details = find_label_entries(project_fixture)[0].body.details.to_json()
    assert details["rows"] == 6
    assert details["types"] == {"theft": 2, "1": 1}


@pytest.mark.long
def test_a_few_labels_neither_block_promotion_nor_mask_other_anomalies(project_fixture):
    project_fixture.update_settings(training={"candidates": ["default"]})
    project_fixture.run_pipeline()
    if project_fixture.ledger_state.champion == 1:
        project_fixture.promotions.promote_version(2, "the default method", force=True)
    frame = make_clip_table(1_000, 1, 5_000, intruders=6)
    project_fixture.add_source_file(frame)
    add_labels(project_fixture, frame[-6:][["clip"]].assign(label="intruder"))
    project_fixture.run_pipeline()
    assert project_fixture.ledger_state.champion == 3
    assert project_fixture.versions.get_version(3).read_record("evaluation")["known_anomalies"] == 6
    dark_clips = make_clip_table(200, 2).assign(brightness=55 - 8 * 6)
    assert project_fixture.versions.load_scorer().score(dark_clips)["is_anomaly"].mean() > 0.9


def test_only_the_labelled_anomalies_of_a_held_batch_are_trained_on(project_fixture):
    frame = make_clip_table(500, 1, 5_000, intruders=100)
    project_fixture.add_source_file(frame)
    add_labels(project_fixture, frame[-4:].assign(label="intruder"))
    project_fixture.run_pipeline()
    assert len(project_fixture.ledger_state.held) == 1
    assert count_training_rows(project_fixture) == (4, 0, 1_504)
