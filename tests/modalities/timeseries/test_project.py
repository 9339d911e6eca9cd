"""A time series project: batch scoring, serving and retraining."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest

import oddmill
from oddmill.audit.reproduce import reproduce_version
from oddmill.monitoring.check import check_production
from oddmill.monitoring.log import PredictionLog
from oddmill.registry.batches import read_batch_checks
from support import ProjectFixture, run_scoring_server, score_dataframe, wait_until
from support.timeseries import inject_anomaly, make_pump_series

NEW_ROWS, ANOMALOUS_ROWS = inject_anomaly(
    make_pump_series(100, seed=9, start=9_000), "flow", 60, 70, 12.0
)


def to_records(frame):
    return frame.astype({"at": str}).to_dict("records")


def test_consecutive_files_score_as_one_stream_and_alarms_become_events(sequence_project, tmp_path):
    expected = oddmill.load(sequence_project.root).score(NEW_ROWS)
    (tmp_path / "in").mkdir()
    for name, rows in {
        "in/1.csv": slice(50),
        "in/2.csv": slice(50, 110),
        "3.csv": slice(110, None),
    }.items():
        NEW_ROWS.iloc[rows].to_csv(tmp_path / name, index=False)
    options = ["--state", tmp_path / "state.json", "--events", tmp_path / "events.csv", "--explain"]
    outputs = [
        sequence_project.run_cli("score", tmp_path / name, *options).stdout
        for name in ("in", "3.csv")
    ]
    actual = pd.concat([pd.read_csv(StringIO(text)) for text in outputs], ignore_index=True)
    columns = ["score", "uncertainty"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=1e-4)
    assert actual.loc[ANOMALOUS_ROWS[0], ["pump", "at", "reason_1"]].tolist() == [
        "a",
        "2024-03-07 07:00:00",
        "flow",
    ]
    events = pd.read_csv(tmp_path / "events.csv", parse_dates=["start"])
    assert events.loc[events["alarms"].idxmax(), "start"] == NEW_ROWS.loc[ANOMALOUS_ROWS[0], "at"]
    repeated_result = sequence_project.run_cli("score", tmp_path / "3.csv", *options, expect=1)
    assert repeated_result.error_code == "rows_out_of_order"
    invalid_result = sequence_project.run_cli(
        "score", tmp_path / "3.csv", "--heatmaps", tmp_path / "h", expect=1
    )
    assert invalid_result.error_code == "invalid_option"
    assert "--heatmaps" in invalid_result.stderr


def test_server_continues_a_stream_until_the_version_changes(sequence_project):
    expected = oddmill.load(sequence_project.root).score(NEW_ROWS)
    state = None
    scores = []
    with run_scoring_server(sequence_project) as client:
        for rows in (slice(1), slice(1, 90), slice(90, None)):
            body = {"inputs": to_records(NEW_ROWS.iloc[rows]), "state": state}
            response = client.post("/score?explain=true", json=body).json()
            scores += [[p["score"], p["uncertainty"]] for p in response["predictions"]]
            state = response["state"]
        np.testing.assert_allclose(scores, expected[["score", "uncertainty"]], atol=1e-4)
        assert client.post("/score", json=body | {"state": state}).status_code == 422
        assert client.post("/score", json=[]).json()["predictions"] == []

        sequence_project.update_settings(false_alarm_rate=0.02)
        assert sequence_project.run_pipeline() == ["register"]
        wait_until(lambda: client.get("/health").json()["model_version"] == 2)
        next_body = {"inputs": to_records(make_pump_series(2, start=20_000))}
        assert client.post("/score", json=next_body | {"state": state}).status_code == 409
        assert client.post("/score", json=next_body).status_code == 200
    lineage = sequence_project.run_cli_json(
        "lineage", "--prediction", response["predictions"][0]["prediction_id"]
    )
    assert lineage["prediction"]["input"]["pump"] == "a"


@pytest.mark.long
def test_new_rows_are_gated_shadowed_and_monitored_and_an_incident_is_held(sequence_project):
    assert reproduce_version(sequence_project.versions, 1)["identical"]
    sequence_project.update_settings(gate={"require_approval": True})
    sequence_project.add_source_file(make_pump_series(2_500, seed=1, start=300))
    sequence_project.run_pipeline()
    aurocs = sequence_project.last_verdict["evidence"]["probes"]
    assert min(aurocs["champion"], aurocs["challenger"]) > 0.7
    assert sequence_project.last_verdict["verdict"]["action"] == "promote"

    score_dataframe(sequence_project, make_pump_series(400, seed=2, start=5_000))
    [batch] = PredictionLog(sequence_project.project).iter_recent_batches(1, 1)
    shadow = sequence_project.versions.load_scorer(2).score(
        make_pump_series(400, seed=2, start=5_000)
    )
    np.testing.assert_allclose(batch.shadow_results[:, 0], shadow["p_value"], atol=1e-3)
    report = check_production(sequence_project.versions)
    assert (report["alerts"], report["moved_columns"]) == ([], [])

    sequence_project.add_source_file(
        inject_anomaly(make_pump_series(300, seed=3, start=6_000), "power", 0, 300, 3.0)[0]
    )
    sequence_project.run_pipeline()
    assert read_batch_checks(sequence_project.project)[-1].status == "held"


@pytest.mark.long
def test_tabular_project_can_switch_to_time_series(tmp_path):
    fixture = ProjectFixture.from_frame(
        tmp_path, make_pump_series(300, names=["a"]), time="at", ordered=False
    )
    fixture.run_pipeline()
    fixture.update_settings(data={"ordered": True})
    fixture.run_pipeline()
    assert fixture.last_verdict["verdict"]["code"] == "not_comparable"
    assert "modality" in fixture.last_verdict["reason"]
    assert fixture.versions.get_version(2).read_record("evaluation")["trained_rows"] == 300
    assert "uncertainty" in fixture.versions.load_scorer(2).score(make_pump_series(5))
