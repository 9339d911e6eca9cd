from support import make_clip_table, score_dataframe


def test_active_run_does_not_block_annotation(project_fixture, start_console):
    predictions = score_dataframe(project_fixture, make_clip_table(3, 1, 5_000))
    form = {"action": "anomalous", "prediction": predictions["prediction_id"][0], "why": "top"}
    client = start_console(project_fixture)
    ledger = project_fixture.versions.ledger
    with project_fixture.project.acquire_lock("run"):
        client.post("/review", data=form)
        response = client.post("/review", data={"action": "record"}, follow_redirects=True)
        assert 'value="record" disabled' in response.text
        assert ledger.find_entries("label") == []
    client.post("/review", data={"action": "record"})
    assert ledger.get_last_entry().body.details.anomalies == 1
