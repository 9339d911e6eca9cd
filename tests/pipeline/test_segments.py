"""One model per segment: a value of the `data.per` column."""

import io
import re

import numpy as np
import pandas as pd
import pytest

import oddmill
from oddmill.audit.lineage import get_version_lineage
from oddmill.audit.prediction import get_prediction_lineage
from oddmill.audit.reproduce import reproduce_version
from oddmill.audit.verify import verify_project
from oddmill.modalities.batch import ScoringOptions
from oddmill.monitoring.check import check_production
from oddmill.pipeline.creation import create_project
from oddmill.project.factories import open_embedded_mlflow_store
from oddmill.registry.aliases import get_alias_name
from oddmill.registry.batches import read_batch_checks, resolve_batch
from oddmill.registry.promotion import PromotionService
from oddmill.scoring.batch import score_source
from support import (
    ProjectFixture,
    make_clip_table,
    raises_code,
    run_scoring_server,
    score_dataframe,
    wait_until,
)
from support.images import write_plate_images
from support.timeseries import make_pump_series

DARK = "oslo"
BRIGHT = "São Paulo/{2} <b>"
BRIGHTNESS_OFFSETS = {DARK: -30, BRIGHT: 30, "small": 0, "new": 0}


def make_segmented_table(seed, **row_counts):
    frames = []
    for index, (name, row_count) in enumerate(row_counts.items()):
        segment = BRIGHT if name == "bright" else name
        rows = make_clip_table(row_count, 10 * seed + index, 100_000 * seed + 10_000 * index)
        frames.append(
            rows.assign(site=segment, brightness=rows["brightness"] + BRIGHTNESS_OFFSETS[segment])
        )
    return pd.concat(frames).sample(frac=1, random_state=seed).reset_index(drop=True)


def make_row(segment, brightness):
    return {"site": segment, "motion": 50, "blobs": 5, "active_sec": 15, "brightness": brightness}


# Each brightness is normal in some segment, so only a segment model can flag it.
ROWS = [
    make_row(DARK, 85),
    make_row(BRIGHT, 85),
    make_row("new", 85),
    make_row(DARK, 25),
    make_row(None, 25),
]
EXPECTED_PREDICTIONS = [(3, True), (2, False), (1, False), (3, False), (1, False)]


@pytest.fixture(scope="module")
def segmented_template(tmp_path_factory):
    rows = make_segmented_table(1, oslo=700, bright=700, small=200)
    root = tmp_path_factory.mktemp("segments") / "project"
    fixture = ProjectFixture.from_frame(root, rows, id="clip", per="site")
    fixture.run_pipeline()
    return fixture


@pytest.fixture
def segmented_project(segmented_template, tmp_path):
    return segmented_template.copy_to(tmp_path / "project")


def test_rows_are_routed_to_their_segment_model_in_python_files_and_http(
    segmented_project, tmp_path
):
    states = segmented_project.versions.get_segment_states()
    assert {name: state.champion for name, state in states.items()} == {BRIGHT: 2, DARK: 3}
    frame = pd.DataFrame(ROWS, index=list("edcba"))
    scored = oddmill.load(segmented_project.root).score(frame)
    assert scored.index.equals(frame.index)
    assert (
        list(zip(scored["model_version"], scored["is_anomaly"], strict=True))
        == EXPECTED_PREDICTIONS
    )

    file_result = score_dataframe(segmented_project, frame)
    assert file_result["row"].tolist() == [1, 2, 3, 4, 5]
    assert file_result["site"][0] == DARK
    assert np.allclose(file_result["score"], scored["score"], atol=1e-5)
    lineage = get_prediction_lineage(segmented_project.versions, file_result["prediction_id"][3])
    assert (lineage["site"], lineage["prediction"]["input"]["brightness"]) == (DARK, 25)
    with raises_code("missing_column", "'site'"):
        score_dataframe(segmented_project, frame.drop(columns="site"))
    single_model_result = score_source(
        segmented_project.project, tmp_path / "tonight.csv", None, ScoringOptions(per=BRIGHT)
    ).frame
    assert single_model_result["model_version"].tolist() == [2] * 5

    with run_scoring_server(segmented_project) as client:

        def post_rows(**options):
            predictions = client.post("/score", **options).json()["predictions"]
            return [(item["model_version"], item["is_anomaly"]) for item in predictions]

        csv_request = {
            "content": frame.to_csv(index=False),
            "headers": {"content-type": "text/csv"},
        }
        assert (
            post_rows(json=ROWS)
            == post_rows(**csv_request, params={"explain": 1})
            == EXPECTED_PREDICTIONS
        )
        rows_without_segment = [{key: value for key, value in ROWS[0].items() if key != "site"}]
        assert client.post("/score", json=rows_without_segment).json()["field"] == "site"
        assert (
            post_rows(json=rows_without_segment, params={"per": DARK}) == EXPECTED_PREDICTIONS[:1]
        )

        segmented_project.run_cli("rollback", "--per", DARK, "--reason", "x")
        assert segmented_project.versions.get_segment_states()[DARK].champion is None
        wait_until(lambda: post_rows(json=ROWS[:2]) == [(1, False), (2, False)])
    aliases = open_embedded_mlflow_store(segmented_project.project).get_aliases("clips")
    assert aliases == {"champion": 1, get_alias_name("champion", BRIGHT): 2}


@pytest.mark.long
def test_only_changed_segments_retrain_and_only_the_incident_segment_is_held(segmented_project):
    normal_rows = make_segmented_table(2, oslo=1_500, small=100)
    incident_rows = make_segmented_table(3, bright=60).assign(brightness=25)
    segmented_project.add_source_file(pd.concat([normal_rows, incident_rows]))
    segmented_project.run_pipeline()
    states = segmented_project.versions.get_segment_states()
    assert (states[DARK].champion, states[BRIGHT].latest) == (5, 2)
    [held] = [
        check for check in read_batch_checks(segmented_project.project) if check.status == "held"
    ]
    assert (held.rows, held.origin) == (60, f"night-02.csv, site {BRIGHT}")

    resolve_batch(segmented_project.project, held.id, "accepted", "the lamp was changed")
    segmented_project.run_pipeline()
    states = segmented_project.versions.get_segment_states()
    assert (states[DARK].latest, states[BRIGHT].latest) == (5, 7)
    assert segmented_project.run_pipeline() == []
    assert verify_project(segmented_project.project).problems == []
    assert get_version_lineage(segmented_project.versions, 5)["status"] == "champion"
    assert reproduce_version(segmented_project.versions, 5)["identical"]


@pytest.mark.long
@pytest.mark.parametrize("is_segment_held", [True, False])
def test_segment_rollback_persists_whether_or_not_its_rows_were_held(
    segmented_project, monkeypatch, is_segment_held
):
    segmented_project.add_source_file(make_segmented_table(2, oslo=1_500))
    segmented_project.run_pipeline()
    if not is_segment_held:
        monkeypatch.setattr("oddmill.registry.promotion.hold_learned_batches", lambda *_: None)
    promotions = PromotionService(segmented_project.project, DARK)
    restored = int(promotions.roll_back_champion("it misses intruders").body.subject)
    segmented_project.add_source_file(make_segmented_table(3, oslo=1_500))
    segmented_project.run_pipeline()
    [verdict] = promotions.ledger.find_entries("verdict", limit=1)
    codes = [
        item["code"] for item in verdict.body.details.to_json()["evidence"].get("regressions", [])
    ]
    assert codes == ([] if is_segment_held else ["rollback"])
    assert (promotions.ledger.get_state().champion == restored) != is_segment_held


def test_monitor_reports_the_drifting_segment(segmented_project):
    drifted_rows = make_segmented_table(4, oslo=300).assign(
        brightness=lambda rows: rows["brightness"] + 25
    )
    score_dataframe(
        segmented_project, pd.concat([drifted_rows, make_segmented_table(5, bright=300)])
    )
    report = check_production(segmented_project.versions)
    assert report["alerts"] == [f"alarm rate at {DARK}", f"drift at {DARK}"]
    assert report["sites"][DARK]["moved_columns"][0]["column"] == "brightness"
    assert "moved_columns" not in report["sites"][BRIGHT]


@pytest.mark.long
def test_commands_support_segment_versions(segmented_project, tmp_path):
    segmented_project.update_settings(
        retention={"keep_versions": 1}, gate={"require_approval": True}
    )
    segmented_project.add_source_file(make_segmented_table(2, oslo=1_500, bright=1_500))
    lines = segmented_project.run_cli("run").stdout.splitlines()
    # Both eligible segments are trained, and one is below per.min_rows.
    assert ["2", "2", "1", "500"] in [re.findall(r"\d+", line) for line in lines]
    status = segmented_project.run_cli_json("status")["sites"][DARK]
    assert (status["challenger"], status["awaits_approval"]) == (6, True)
    assert f"{DARK}: version 6" in segmented_project.run_cli("status").stdout
    segmented_project.run_cli("approve", 6, ODDMILL_ACTOR="second-engineer")
    assert segmented_project.run_cli_json("status", "--per", DARK)["champion"]["version"] == 6
    assert (
        segmented_project.run_cli_json("lineage", "--per", DARK, "--at", "2999-01-01")["version"]
        == 6
    )
    assert {
        entry["site"] for entry in segmented_project.run_cli_json("history", "--per", DARK)
    } == {DARK}
    result = segmented_project.run_cli("rollback", "--per", "olso", "--reason", "x", expect=1)
    assert result.error_code == "unknown_segment"
    assert "'oslo'" in result.stderr
    segmented_project.run_cli("export", 6, "-o", tmp_path / "bundle.zip")
    segmented_project.run_cli("verify", tmp_path / "bundle.zip")
    assert segmented_project.run_cli_json("run")["stages"] == []


@pytest.mark.long
def test_stream_state_persists_across_segments_and_calls(tmp_path):
    rows = make_pump_series().rename(columns={"pump": "site"})
    fixture = ProjectFixture.from_frame(
        tmp_path / "project", rows, time="at", per="site", ordered=True
    )
    training_config = {"candidates": ["default"], "methods": {"next-step": {"steps": 40}}}
    fixture.update_settings(training=training_config, per={"min_rows": 100})
    fixture.run_pipeline()
    rows = rows.sort_values("at", kind="stable")
    expected = score_dataframe(fixture, rows)
    assert expected["model_version"].nunique() == rows["site"].nunique() > 1
    assert np.allclose(
        oddmill.load(fixture.root).score(rows)["score"], expected["score"], atol=1e-4
    )
    chunk_results = []
    for chunk in (rows[:301], rows[301:]):
        chunk.to_csv(tmp_path / "chunk.csv", index=False)
        output = fixture.run_cli(
            "score", tmp_path / "chunk.csv", "--state", tmp_path / "state.json"
        ).stdout
        chunk_results.append(pd.read_csv(io.StringIO(output)))
    assert np.allclose(pd.concat(chunk_results)["score"], expected["score"], atol=1e-4)


@pytest.mark.long
def test_image_source_has_one_model_per_subdirectory(tmp_path, backbone):
    fixture = ProjectFixture(tmp_path / "project")
    for camera, first, count in (("east", 0, 60), ("west", 100, 60), ("yard", 200, 5)):
        write_plate_images(fixture.source_directory / camera, range(first, first + count))
    create_project(
        fixture.root, {"source": str(fixture.source_directory), "per": "camera"}, name="clips"
    )
    images = {"backbone": str(backbone), "size": 112}
    fixture.update_settings(images=images, training={"budget": 0.1}, per={"min_rows": 50})
    fixture.run_pipeline()
    scored = score_source(fixture.project, fixture.source_directory, None, ScoringOptions()).frame
    versions_by_camera = scored.groupby(scored["path"].str[:4])["model_version"].unique().map(list)
    assert versions_by_camera.to_dict() == {"east": [2], "west": [3], "yard": [1]}
    result = fixture.run_cli("score", fixture.source_directory / "east", expect=1)
    assert result.error_code == "missing_segment"
    assert "--per" in result.stderr
    output = fixture.run_cli("score", fixture.source_directory / "east", "--per", "east").stdout
    assert set(pd.read_csv(io.StringIO(output))["model_version"]) == {2}


def test_first_segment_model_is_compared_with_the_pooled_model(segmented_project):
    segmented_project.add_source_file(make_segmented_table(2, oslo=1_500).assign(site="lima"))
    segmented_project.update_settings(
        training={"candidates": ["iforest"], "methods": {"iforest": {"trees": 1}}}
    )
    segmented_project.run_pipeline()
    ledger = segmented_project.versions.for_segment("lima").ledger
    details = ledger.find_entries("verdict")[0].body.details.to_json()
    assert (details["action"], details["evidence"]["pooled"]) == ("keep", 1)
    assert ledger.get_state().champion is None


def test_per_option_skips_a_model_that_is_incompatible_with_the_pooled_one(
    segmented_project, tmp_path
):
    segmented_project.update_settings(columns={"motion": "ignore"})
    segmented_project.run_pipeline()
    segmented_project.promotions.promote_version(
        segmented_project.ledger_state.latest, "the sensor is gone"
    )
    pd.DataFrame(ROWS).drop(columns="motion").to_csv(tmp_path / "tonight.csv", index=False)
    scored = score_source(
        segmented_project.project, tmp_path / "tonight.csv", None, ScoringOptions(per=DARK)
    ).frame
    assert set(scored["model_version"]) == {segmented_project.ledger_state.champion}
