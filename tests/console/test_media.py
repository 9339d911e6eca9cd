import pytest
from playwright.sync_api import expect

from oddmill.dataset.rows import LABEL
from oddmill.modalities.batch import ScoringOptions
from oddmill.pipeline.graph import STAGES
from oddmill.pipeline.run import PipelineRun
from oddmill.registry.batches import read_latest_snapshot
from oddmill.scoring.batch import score_source
from support import wait_until
from support.timeseries import inject_anomaly, make_pump_series

MEDIA_WIDTH_EXPRESSIONS = {
    "image": "document.querySelector('figure img').naturalWidth",
    "sequence": "document.querySelector('figure img').naturalWidth",
    "video": "document.querySelector('figure video').videoWidth",
}


def prepare_anomalous_input(fixture, modality):
    if modality == "image":
        return fixture.source_directory / "test/hole"
    if modality == "video":
        return fixture.root / "tonight"
    frame = inject_anomaly(make_pump_series(100, seed=9, start=9_000), "flow", 60, 70, 12.0)[0]
    frame.to_csv(fixture.root / "tonight.csv", index=False)
    return fixture.root / "tonight.csv"


def get_prediction_index(prediction_id):
    return int(prediction_id.split("-")[1])


@pytest.mark.parametrize("modality", MEDIA_WIDTH_EXPRESSIONS)
def test_alarm_has_a_media_preview_and_its_annotation_is_stored(
    request, tmp_path, page, start_console, modality
):
    fixture = request.getfixturevalue(f"{modality}_project_template").copy_to(tmp_path / "project")
    input_path = prepare_anomalous_input(fixture, modality)
    predictions = score_source(fixture.project, input_path, None, ScoringOptions()).frame
    client = start_console(fixture)
    page.goto(f"{client.url}/review")
    top_id = predictions["prediction_id"][predictions["score"].idxmax()]
    item = page.locator("article")
    expect(item).to_have_attribute("data-prediction", top_id)
    wait_until(lambda: page.evaluate(MEDIA_WIDTH_EXPRESSIONS[modality]))
    if modality == "sequence":
        expect(page.locator(".reasons li").first).to_contain_text("flow")
    page.keyboard.press("a")
    expect(item).not_to_have_attribute("data-prediction", top_id)
    if modality != "image":
        next_id = item.get_attribute("data-prediction")
        assert abs(get_prediction_index(next_id) - get_prediction_index(top_id)) > 32
    page.get_by_role("button", name="End the round").click()
    wait_until(lambda: fixture.versions.ledger.find_entries("label"))

    expected_texts = {"/": "to review", "/versions/1": "Effective rank", "/lineage": "From data"}
    for path, text in expected_texts.items():
        wait_until(lambda path=path, text=text: text in client.get(path).text)
    assert "Traceback" not in client.process.log.read_text()
    run = PipelineRun(fixture.project)
    with run.lock_project():
        run.run_stage_if_stale(STAGES[0])
    store = fixture.project.partition_store
    frames = map(store.read_batch, read_latest_snapshot(fixture.project).batches)
    labels = [label for frame in frames if LABEL in frame for label in frame[LABEL].dropna()]
    assert labels == ["anomalous"]
