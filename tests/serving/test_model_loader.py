"""The scoring server during promotions, rollbacks and failures."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from oddmill.monitoring.check import check_production
from oddmill.monitoring.log import PredictionLog
from support import flip_byte, make_clip_table, run_scoring_server, wait_until

CLIPS = make_clip_table(200, 1, intruders=1)
RECORDS = CLIPS.to_dict("records")


def get_health(client):
    return client.get("/health").json()


def wait_for_version(client, version):
    wait_until(lambda: get_health(client)["model_version"] == version)


def test_twenty_promotions_and_rollbacks_under_load(project_with_three_versions):
    """No request fails, each response is from exactly one version, and all are logged."""
    fixture = project_with_three_versions
    expected_scores = {
        version: fixture.versions.load_scorer(version).score(CLIPS)["score"].to_numpy()
        for version in (1, 2, 3)
    }
    stop_event = threading.Event()

    def send_requests(row_count):
        bodies = []
        with httpx.Client(base_url=client.base_url, trust_env=False) as thread_client:
            while not stop_event.is_set():
                response = thread_client.post("/score", json=RECORDS[:row_count])
                bodies.append(response.raise_for_status().json())
                time.sleep(0.005)
        return bodies

    with run_scoring_server(fixture) as client, ThreadPoolExecutor() as executor:
        futures = [executor.submit(send_requests, row_count) for row_count in (1, 1, 5, 201)]
        try:
            for index in range(20):
                if index % 2:
                    entry = fixture.promotions.roll_back_champion("test")
                else:
                    version = 1 + index // 2 % 2
                    entry = fixture.promotions.promote_version(version, "test", force=True)
                wait_for_version(client, entry.body.state.champion)
        finally:
            stop_event.set()
        bodies = [body for future in futures for body in future.result()]

    assert {body["model_version"] for body in bodies} == {1, 2, 3}
    served = {}
    for body in bodies:
        version = body["model_version"]
        scores = [prediction["score"] for prediction in body["predictions"]]
        np.testing.assert_allclose(scores, expected_scores[version][: len(scores)], atol=1e-4)
        for prediction in body["predictions"]:
            served[prediction["prediction_id"]] = (version, prediction["score"], prediction["id"])
    prediction_log = PredictionLog(fixture.project)
    logged = {
        prediction_id: (batch.version, batch.results[index, 1], batch.ids[index])
        for version in (1, 2, 3)
        for batch in prediction_log.iter_recent_batches(version, 1)
        for index, prediction_id in enumerate(batch.get_prediction_ids())
    }
    assert logged == served


def test_load_failure_keeps_the_previous_version_and_degrades_health(project_with_three_versions):
    fixture = project_with_three_versions
    fixture.promotions.roll_back_champion("first")
    graph_path = fixture.versions.get_version(1).directory / "artifacts/scorer/score.onnx"
    with run_scoring_server(fixture) as client:
        client.process.send_signal(signal.SIGSTOP)
        fixture.promotions.roll_back_champion("second")
        flip_byte(graph_path)
        client.process.send_signal(signal.SIGCONT)
        wait_until(lambda: get_health(client)["status"] == "degraded")
        health = get_health(client)
        assert health["model_version"] == 2
        assert "score.onnx" in health["problem"]
        assert "version 2" in health["problem"]
        assert client.post("/score", json=RECORDS[:1]).json()["model_version"] == 2
        assert "oddmill_degraded 1.0" in client.get("/metrics").text
        flip_byte(graph_path)
        wait_for_version(client, 1)


def test_logged_prediction_survives_sigkill_and_has_lineage(project_fixture):
    with run_scoring_server(project_fixture) as client:
        [prediction] = client.post("/score", json=RECORDS[-1:]).json()["predictions"]
        wait_until(lambda: list(PredictionLog(project_fixture.project).iter_recent_batches(1, 1)))
        client.process.kill()
        client.process.wait()
    lineage = project_fixture.run_cli_json("lineage", "--prediction", prediction["prediction_id"])
    expected_input = {"motion": 70, "blobs": 1, "active_sec": 23, "brightness": 54}
    assert lineage["prediction"]["input"] == expected_input
    assert lineage["prediction"]["score"] == prediction["score"]
    assert (lineage["version"], lineage["data"]["rows"]) == (1, 1_500)
    result = project_fixture.run_cli("lineage", "--prediction", "0123456789ab-1", expect=1)
    assert result.error_code == "unknown_prediction"


def test_requests_are_rejected_while_the_log_cannot_be_written(project_fixture):
    project_fixture.project.paths.predictions.touch()
    with run_scoring_server(project_fixture) as client:
        wait_until(lambda: client.post("/score", json=RECORDS[:1]).status_code == 503)
        assert (
            client.post("/score", json=RECORDS[:1]).json()["code"] == "prediction_log_unavailable"
        )
        assert get_health(client)["status"] == "unavailable"
        project_fixture.project.paths.predictions.unlink()
        wait_until(lambda: client.post("/score", json=RECORDS[:1]).status_code == 200)


def test_challenger_scores_in_shadow_even_if_only_digests_are_logged(project_fixture):
    project_fixture.update_settings(
        false_alarm_rate=0.2, gate={"require_approval": True}, predictions={"inputs": "digests"}
    )
    project_fixture.run_pipeline()
    with run_scoring_server(project_fixture) as client:
        predictions = client.post("/score", json=RECORDS).json()["predictions"]
    versions = project_fixture.versions
    champion_alarm_count = versions.load_scorer(1).score(CLIPS)["is_anomaly"].sum()
    challenger_alarm_count = versions.load_scorer(2).score(CLIPS)["is_anomaly"].sum()
    report = check_production(versions)
    shadow = report["shadow"]
    assert shadow["version"] == 2
    assert shadow["both"] == champion_alarm_count
    assert shadow["challenger_only"] == challenger_alarm_count - champion_alarm_count
    assert shadow["champion_only"] == 0
    assert len(shadow["examples"]) == 10
    assert "moved_columns" not in report
    prediction_id = predictions[0]["prediction_id"]
    logged = project_fixture.run_cli_json("lineage", "--prediction", prediction_id)["prediction"]
    assert logged["input"] is None
    assert len(logged["input_sha256"]) == 64
