import pytest

from oddmill.monitoring.check import check_production, evaluate_served_scores
from oddmill.monitoring.formatting import format_monitoring_report
from oddmill.settings import MonitorSettings
from support import make_clip_table, query_sqlite, run_webhook_receiver, score_dataframe


def test_stationary_data_raises_at_most_one_false_alert_in_100_checks(one_version_template):
    scorer = one_version_template.versions.load_scorer()
    alert_count = 0
    for seed in range(100, 200):
        scores = scorer.score(make_clip_table(2_000, seed))["score"].to_numpy()
        if evaluate_served_scores(scorer, scores, MonitorSettings())["alerts"]:
            alert_count += 1
    assert alert_count <= 1


def test_drift_is_attributed_to_its_column(project_fixture):
    report = check_production(project_fixture.versions)
    assert report == {"version": 1, "rows": 0, "alerts": [], "shadow": None}

    project_fixture.update_settings(monitor={"max_rows": 1_000})
    score_dataframe(project_fixture, make_clip_table(1_000, 1))
    report = check_production(project_fixture.versions)
    assert report["alerts"] == []
    assert report["moved_columns"] == []
    assert report["alarm_rate"] < 0.025

    frame = make_clip_table(1_000, 2)
    score_dataframe(project_fixture, frame.assign(brightness=frame["brightness"] - 12))
    report = check_production(project_fixture.versions)
    assert report["alerts"] == ["alarm rate", "drift"]
    assert [column["column"] for column in report["moved_columns"]] == ["brightness"]
    assert "brightness" in format_monitoring_report(report)


@pytest.mark.long
def test_the_flow_notifies_once_and_retrains_on_an_alert(project_fixture):
    frame = make_clip_table(1_500, 1, 5_000)
    frame["brightness"] -= 5.5
    score_dataframe(project_fixture, frame)
    project_fixture.add_source_file(frame)
    with run_webhook_receiver() as (url, notifications):
        report = project_fixture.run_cli_json("monitor", ODDMILL_WEBHOOK_URL=url)
        assert report["retrained"] is False
        report = project_fixture.run_cli_json("monitor", "--retrain", ODDMILL_WEBHOOK_URL=url)
        assert report["retrained"] is True
    [notification] = notifications
    assert notification["subject"] == "oddmill clips: drift"
    assert "brightness" in notification["body"]
    assert project_fixture.ledger_state.champion == 2
    runs = query_sqlite(
        project_fixture.root / ".oddmill/prefect/prefect.db",
        "SELECT flow.name, state_type FROM flow_run JOIN flow ON flow.id = flow_id",
    )
    assert sorted(runs) == [("monitor", "COMPLETED")] * 2 + [("retrain", "COMPLETED")] * 2
    assert not [
        path
        for path in project_fixture.root.rglob("*")
        if path.is_file() and b"hook-secret" in path.read_bytes()
    ]
