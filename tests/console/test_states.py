"""The pages of empty, failed and scheduled projects, and the escaping of user data."""

import pytest
from playwright.sync_api import expect

from oddmill.errors import DataError
from oddmill.registry.retention import retire_version
from oddmill_flows.run_status import track_run_status
from support import (
    ProjectFixture,
    find_free_port,
    flip_byte,
    make_clip_table,
    raises_code,
    run_in_background,
    score_dataframe,
    wait_until,
)

MARKUP_COLUMN = "<img/class=injected>{{7*7}}" + "W" * 45
MARKUP_VALUE = '"><b class=injected>'
MARKUP_FILENAME = "<i class=injected>.csv"


def add_markup(frame):
    return frame.rename(columns={"blobs": MARKUP_COLUMN}).assign(
        clip=MARKUP_VALUE + frame["clip"].astype(str), kind=[MARKUP_VALUE, "b"] * (len(frame) // 2)
    )


def assert_page_renders(page, url, *expected_texts):
    """At phone width, in dark mode: no horizontal overflow, and no user data parsed as HTML."""
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    page.goto(url)
    for text in expected_texts:
        expect(page.get_by_role("main")).to_contain_text(text)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator(".injected").count() == 0


@pytest.mark.long
def test_pages_render_and_escape_data_from_empty_project_to_drift(tmp_path, start_console, page):
    clips = add_markup(make_clip_table(400))
    fixture = ProjectFixture.from_frame(tmp_path / "project", clips, id="clip")
    url = start_console(fixture).url
    for path, text in {
        "/": "Nothing is serving yet",
        "/review": "no champion",
        "/versions": "No version yet",
        "/lineage": "Nothing to trace yet",
    }.items():
        assert_page_renders(page, url + path, text)

    fixture.run_pipeline()
    assert_page_renders(page, url, "Version 1", "Nothing has been scored yet")
    assert_page_renders(page, f"{url}/review", "Nothing has been scored")
    drifted_clips = make_clip_table(300, 1, 5_000)
    drifted_clips = add_markup(drifted_clips.assign(blobs=drifted_clips["blobs"] + 20))
    prediction_id = score_dataframe(fixture, drifted_clips)["prediction_id"][0]
    expect(page.get_by_role("article")).to_contain_text(MARKUP_COLUMN)
    fixture.add_source_file(drifted_clips).rename(fixture.source_directory / MARKUP_FILENAME)
    with (
        raises_code("contract_violation", error_class=DataError),
        track_run_status(fixture.project),
    ):
        fixture.run_pipeline()
    assert_page_renders(
        page, f"{url}/review?prediction={prediction_id}", MARKUP_COLUMN, f"Row {MARKUP_VALUE}5000"
    )
    assert_page_renders(page, f"{url}/versions", "Fit to serve", "Effective rank")
    assert_page_renders(page, f"{url}/lineage?q={prediction_id}", MARKUP_COLUMN, MARKUP_VALUE)
    assert_page_renders(page, f"{url}/lineage?node=settings", "{{7*7}}")
    assert_page_renders(page, f"{url}/lineage?q={MARKUP_VALUE}", MARKUP_VALUE)
    expect(page.get_by_role("alert")).to_have_attribute("data-code", "invalid_prediction_id")
    assert_page_renders(
        page, url, "Alert", MARKUP_COLUMN, f"{MARKUP_FILENAME} is invalid", "Failed"
    )

    page.get_by_label("Reason").fill(MARKUP_VALUE)
    page.get_by_role("button", name="Exclude").click()
    expect(page.get_by_role("status").first).to_contain_text(MARKUP_VALUE)
    details = fixture.versions.ledger.get_last_entry().body.details
    assert (details.status, details.reason) == ("excluded", MARKUP_VALUE)


def test_errors_are_shown_with_their_codes(project_with_three_versions, start_console):
    fixture = project_with_three_versions
    client = start_console(fixture)

    def assert_response(path, status, code, *values, **form):
        response = client.post(path, data=form) if form else client.get(path)
        assert response.status_code == status, response.text
        assert code is None or f'data-code="{code}"' in response.text
        for value in values:
            assert value in response.text

    assert_response("/nowhere", 404, None, "Page not found")
    assert_response("/data-docs/..%2F..%2Fx.html", 404, None, "Page not found")
    assert_response("/versions/x", 400, None, "&#39;x&#39;")
    assert_response("/versions/9", 409, "unknown_version", "version 9", "latest is 3")
    assert_response("/lineage?q=<i>`x`", 409, "invalid_prediction_id", "&lt;i&gt;<code>x</code>")
    assert_response("/lineage?q=2001-01-01", 409, "no_champion", "2001-01-01T23:59:59")
    assert_response("/lineage?q=2001-13-01", 409, "invalid_time")
    assert_response("/lineage?q=2999-01-01", 200, None, "<b>Version 3</b>")
    annotation_form = {"action": "normal", "prediction": "000000000000-1", "why": "top"}
    assert_response("/review", 409, "unknown_prediction", **annotation_form)
    assert_response("/versions/3", 409, "invalid_reason", action="rollback", reason=" ")
    # These forms come from pages that were loaded under an earlier champion.
    rollback_form = {"action": "rollback", "reason": "x"}
    assert_response("/versions/2", 409, "champion_changed", "not version 2", **rollback_form)
    promotion_form = {"action": "promote", "reason": "x", "champion": 1, "force": "on"}
    assert_response("/versions/2", 409, "champion_changed", "not version 1", **promotion_form)
    assert client.post("/versions/3", data={"reason": "x" * 70_000}).status_code == 413
    assert fixture.ledger_state.champion == 3

    flip_byte(fixture.versions.get_version(1).directory / "artifacts/scorer/score.onnx")
    wait_until(lambda: "score.onnx" in client.get("/versions/1").text)
    retire_version(fixture.versions, 1, "corrupted")
    assert_response("/versions/1", 200, None, "This version is retired")
    fixture.update_settings(montior={"hours": 1})
    assert_response("/", 409, "invalid_setting", "montior", "monitor")


@pytest.mark.long
def test_failed_run_is_shown_with_its_stage_and_error(project_fixture, start_console, page):
    project_fixture.source_directory.rename(project_fixture.root / "unmounted")
    assert project_fixture.run_cli("run", expect=1).error_code == "missing_source"
    assert_page_renders(page, start_console(project_fixture).url, "Failed", "at ingest")
    expect(page.locator(".error-detail")).to_contain_text(project_fixture.source_directory.name)


@pytest.mark.long
def test_next_run_and_prefect_link_reflect_the_schedule(project_fixture, start_console):
    client = start_console(project_fixture)
    port = find_free_port()
    options = ["--port", port, "--cron", "0 3 29 2 *", "--timezone", "UTC"]
    with run_in_background(project_fixture, "schedule", *options) as process:
        wait_until(lambda: "-02-29 03:00:00 UTC" in client.get("/").text, 120)
        assert f'href="http://127.0.0.1:{port}/"' in client.get("/open/prefect").text
        process.kill()
        process.wait()
    assert "No schedule is running" in client.get("/").text
