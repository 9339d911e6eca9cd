"""A real schedule, on Prefect's scheduler and runner."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest

from support import (
    find_free_port,
    find_processes_in,
    make_clip_table,
    query_sqlite,
    run_in_background,
    run_scoring_server,
    run_webhook_receiver,
    wait_until,
)

LEAP_DAY_CRON = "0 0 29 2 *"


def get_flow_run_states(fixture):
    query = (
        "SELECT state_name FROM flow_run WHERE deployment_id IS NOT NULL AND state_type !="
        " 'SCHEDULED'"
    )
    return sorted(
        state for (state,) in query_sqlite(fixture.root / ".oddmill/prefect/prefect.db", query)
    )


def open_prefect_client(fixture, port):
    password = fixture.root / ".oddmill/prefect/password"
    user, secret = wait_until(lambda: password.exists() and password.read_text().strip()).split(":")
    return httpx.Client(
        base_url=f"http://127.0.0.1:{port}/api", auth=(user, secret), timeout=60, trust_env=False
    )


@pytest.mark.long
def test_scheduled_run_trains_and_serves_new_data_without_a_command(project_fixture):
    port = find_free_port()
    options = ["--cron", "* * * * *", "--monitor-cron", LEAP_DAY_CRON, "--timezone", "Europe/Oslo"]
    with (
        run_scoring_server(project_fixture) as client,
        run_in_background(project_fixture, "schedule", "--port", port, *options),
    ):
        project_fixture.add_source_file(make_clip_table(1_500, 1, 5_000))
        wait_until(
            lambda: (
                client.post("/score", json=make_clip_table(1).to_dict("records")).json()[
                    "model_version"
                ]
                == 2
            ),
            180,
        )
        wait_until(lambda: "Completed" in get_flow_run_states(project_fixture))
        with open_prefect_client(project_fixture, port) as api:
            schedules = [
                deployment["schedules"][0]["schedule"]
                for deployment in api.post("/deployments/filter").json()
            ]
            assert {(schedule["cron"], schedule["timezone"]) for schedule in schedules} == {
                ("* * * * *", "Europe/Oslo"),
                (LEAP_DAY_CRON, "Europe/Oslo"),
            }
            assert api.post("/deployments/filter", auth=None).status_code == 401
            assert "<html" in api.get(f"http://127.0.0.1:{port}/").text
    assert find_processes_in(project_fixture.root) == []
    assert project_fixture.run_cli_json("verify")["ok"]


@pytest.mark.long
def test_backlog_collapses_to_one_run_that_retries_an_unavailable_source(project_fixture):
    port = find_free_port()
    project_fixture.update_settings(retry_seconds=[1] * 40)
    with run_in_background(
        project_fixture,
        "schedule",
        "--port",
        port,
        "--cron",
        "*/5 * * * *",
        "--monitor-cron",
        LEAP_DAY_CRON,
    ) as first_process:
        wait_until(lambda: "monitor: " in first_process.log.read_text())
        database = project_fixture.root / ".oddmill/prefect/prefect.db"
        wait_until(
            lambda: (
                len(
                    query_sqlite(
                        database,
                        "SELECT id FROM flow_run WHERE expected_start_time < datetime('now', '+2"
                        " hours') AND state_type = 'SCHEDULED'",
                    )
                )
                >= 11
            ),
            120,
        )
        first_process.kill()
        first_process.wait()
    wait_until(lambda: not find_processes_in(project_fixture.root))
    # Simulate downtime by making the scheduled runs overdue.
    states_before = get_flow_run_states(project_fixture)
    overdue_time = f"{datetime.now(UTC) - timedelta(minutes=1):%Y-%m-%d %H:%M:%S}.000000"
    query_sqlite(
        database,
        "UPDATE flow_run SET expected_start_time = ?1, next_scheduled_start_time = ?1 WHERE"
        " state_type = 'SCHEDULED' AND expected_start_time < datetime('now', '+2 hours')",
        overdue_time,
    )

    project_fixture.add_source_file(make_clip_table(300, 1, 5_000).assign(brightness=55))
    project_fixture.source_directory.rename(project_fixture.root / "unmounted")
    with (
        run_webhook_receiver() as (url, received),
        run_in_background(
            project_fixture, "schedule", "--port", port, ODDMILL_WEBHOOK_URL=url
        ) as second_process,
    ):
        wait_until(
            lambda: str(project_fixture.source_directory) in second_process.log.read_text(), 120
        )
        (project_fixture.root / "unmounted").rename(project_fixture.source_directory)
        wait_until(lambda: "Failed" in get_flow_run_states(project_fixture))
        states_after = get_flow_run_states(project_fixture)
    assert states_after.count("Skipped") >= 10
    assert states_after.count("Failed") - states_before.count("Failed") == 1
    assert received[0]["subject"] == "oddmill clips: retraining failed"
    assert "'brightness'" in received[0]["body"]


@pytest.mark.long
def test_pending_approval_sends_a_notification(project_fixture):
    project_fixture.update_settings(false_alarm_rate=0.02, gate={"require_approval": True})
    with run_webhook_receiver() as (url, received):
        project_fixture.run_cli("run", ODDMILL_WEBHOOK_URL=url)
    assert ["oddmill approve 2" in message["text"] for message in received] == [True]


@pytest.mark.parametrize(
    ("options", "code", "value"),
    [
        ([], "missing_option", "--cron"),
        (["--cron", "61 * * * *"], "invalid_cron", "'61 * * * *'"),
        (["--cron", LEAP_DAY_CRON, "--timezone", "Mars"], "invalid_timezone", "'Mars'"),
    ],
)
def test_invalid_schedule_is_reported(one_version_template, options, code, value):
    result = one_version_template.run_cli("schedule", *options, expect=1)
    assert result.error_code == code
    assert value in result.stderr
