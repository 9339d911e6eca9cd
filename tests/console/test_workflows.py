"""End-to-end workflows in a browser: labelling, approval and rollback, and auditing."""

import pandas as pd
import pytest
from playwright.sync_api import expect

from oddmill.audit.bundle import verify_bundle
from oddmill.dataset.rows import IS_MODEL_SELECTED, LABEL
from oddmill.project.factories import open_embedded_mlflow_store
from oddmill.registry.batches import list_label_partitions, read_batch_checks
from oddmill.registry.ledger.formatting import format_entry
from support import find_processes_in, flip_byte, make_clip_table, score_dataframe, wait_until


def press_and_navigate(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def focus_by_tabbing(page, locator):
    for _ in range(40):
        page.keyboard.press("Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"{locator} cannot be reached with the Tab key")


def assert_last_entry_is_confirmed(page, fixture, kind):
    """Assert that the page shows the ledger's last entry, and return that entry's body."""
    body = fixture.versions.ledger.get_last_entry().body
    assert body.kind == kind
    expect(page.get_by_role("status").first).to_have_text(format_entry(body))
    return body


@pytest.mark.long
def test_alarms_are_labelled_by_keyboard_and_used_in_retraining(
    project_fixture, start_console, page
):
    predictions = score_dataframe(project_fixture, make_clip_table(600, 1, 5_000, intruders=4))
    intruder_ids = set(predictions["prediction_id"][-4:])
    page.goto(start_console(project_fixture).url)
    expect(page.get_by_text(f"{predictions['is_anomaly'].sum()} alarms to review")).to_be_visible()
    page.get_by_role("main").get_by_role("link", name="Review").click()
    item = page.get_by_role("article")
    expect(item.locator(".reasons li").filter(has_text="blobs").locator("mark")).to_have_text("1")

    first_id = item.get_attribute("data-prediction")
    press_and_navigate(page, "n")
    press_and_navigate(page, "u")
    assert item.get_attribute("data-prediction") == first_id
    assert first_id in intruder_ids
    for _ in range(20):
        is_intruder = item.get_attribute("data-prediction") in intruder_ids
        press_and_navigate(page, "a" if is_intruder else "n")
    details = assert_last_entry_is_confirmed(page, project_fixture, "label").details
    assert (details.rows, details.anomalies) == (20, 4)
    # This annotation starts a round that is never completed, and the run must still commit it.
    press_and_navigate(page, "n")

    page.get_by_role("link", name="Overview").click()
    page.get_by_role("button", name="Run now").click()
    expect(page.get_by_role("button", name="Run now")).to_be_disabled()
    completed_stage = page.locator(".steps .completed").first
    expect(page.get_by_text("Running: ingest").or_(completed_stage)).to_be_visible()
    expect(page.get_by_text("Finished")).to_be_visible()
    page.goto(f"{page.url}versions/2")
    expect(page.get_by_text("with 4 known anomalies")).to_be_visible()

    partitions = list_label_partitions(project_fixture.versions.ledger)
    labels = pd.concat(map(project_fixture.project.partition_store.read_partition, partitions))
    assert (len(labels), (~labels[IS_MODEL_SELECTED]).sum()) == (21, 2)
    assert set(labels["clip"][labels[LABEL] != ""]) == set(predictions["clip"][-4:])
    wait_until(lambda: not find_processes_in(project_fixture.root))


@pytest.mark.long
def test_challenger_is_approved_and_rolled_back_by_keyboard(project_fixture, start_console, page):
    project_fixture.update_settings(false_alarm_rate=0.05, gate={"require_approval": True})
    project_fixture.run_pipeline()
    client = start_console(project_fixture, ODDMILL_ACTOR="second-engineer")
    page.goto(client.url)
    focus_by_tabbing(page, page.get_by_role("link", name="See the evidence"))
    press_and_navigate(page, "Enter")
    expect(page.get_by_role("heading", name="Fit to replace version 1")).to_be_visible()
    expect(page.locator(".checks .passed")).to_have_count(4)
    expect(page.get_by_role("img", name="Scores of version")).to_have_count(2)
    # With a higher false alarm rate, the same detector flags a superset of the champion's rows.
    expect(page.get_by_text("Of those rows")).to_contain_text("only version 1 flags 0")
    expect(page.get_by_role("group", name="Rows where").get_by_role("row").nth(1)).to_be_visible()

    for reason, kind, champion in [("more recall", "approve", 2), ("too noisy", "rollback", 1)]:
        focus_by_tabbing(page, page.get_by_label("Reason"))
        page.keyboard.type(reason)
        press_and_navigate(page, "Enter")
        assert assert_last_entry_is_confirmed(page, project_fixture, kind).details.reason == reason
        assert project_fixture.ledger_state.champion == champion
        aliases = open_embedded_mlflow_store(project_fixture.project).get_aliases("clips")
        assert aliases == {"champion": champion}
    assert project_fixture.versions.ledger.get_last_entry().body.actor == "second-engineer"

    page.get_by_role("link", name="Version 2 20").click()
    page.get_by_label("Reason").fill("second attempt")
    page.get_by_role("button", name="Promote version 2").click()
    expect(page.get_by_text("You asked for this promotion")).to_be_visible()
    response = client.post("/versions/2", data={"action": "approve", "reason": "self-approval"})
    assert (response.status_code, project_fixture.ledger_state.champion) == (409, 1)
    assert 'data-code="self_approval"' in response.text


def test_prediction_is_traced_to_its_data(project_fixture, start_console, page):
    predictions = score_dataframe(project_fixture, make_clip_table(50, 1, 5_000, intruders=1))
    [batch] = read_batch_checks(project_fixture.project)
    [partition_path] = project_fixture.project.paths.batches.glob("*.parquet")
    version = project_fixture.versions.get_version(1)
    page.goto(f"{start_console(project_fixture, '--read-only').url}/lineage")
    page.get_by_label("Prediction id").fill(f" {predictions['prediction_id'].iloc[-1]} ")
    press_and_navigate(page, "Enter")
    step_details = page.locator("#step-details")
    verification = page.get_by_label("Verification")
    expect(step_details).to_contain_text("id 5050")
    expect(verification).to_contain_class("success")

    for step_name, expected_text in [
        ("Decision", project_fixture.last_verdict["reason"]),
        ("Model", version.registration.scorer),
        ("night-01.csv", version.read_record("data")["batches"][0]["parts"][0]["sha256"]),
    ]:
        page.get_by_label("From data to decision").get_by_role("link", name=step_name).click()
        expect(step_details).to_contain_text(expected_text)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the audit bundle").click()
    public_key = project_fixture.versions.ledger.actor.public_key
    assert verify_bundle(download.value.path(), [public_key]).problems == []
    page.get_by_role("link", name="Its page in the Data Docs").click()
    expect(page.locator("p.admitted")).to_be_visible()
    assert batch.id in page.url

    page.go_back()
    flip_byte(partition_path)
    page.get_by_role("button", name="Verify again").click()
    expect(verification).to_contain_class("error")
    expect(verification).to_contain_text(partition_path.name)
    expect(verification).to_contain_text(f"batch {batch.id}")
