"""How invalid and anomalous batches affect the current run and later ones."""

import json

import pandas as pd
import pytest

import oddmill
from oddmill.errors import SettingsError
from oddmill.pipeline.contract_update import update_contract
from oddmill.registry.batches import read_admitted_data, read_batch_checks, resolve_batch
from support import ProjectFixture, make_clip_table, raises_code


def get_batch_statuses(fixture):
    return [check.status for check in read_batch_checks(fixture.project)]


@pytest.mark.parametrize(
    ("frame", "expected_values"),
    [
        (make_clip_table(0), ["night-02.csv"]),
        (make_clip_table(300, 1, 5_000).assign(blobs=""), ["'blobs'", "100%"]),
        (make_clip_table(300, 1, 5_000).drop(columns="motion"), ["'motion'"]),
    ],
    ids=["no rows", "empty column", "missing column"],
)
def test_invalid_batch_fails_the_run_and_is_skipped_once_newer_data_arrives(
    project_fixture, frame, expected_values
):
    project_fixture.add_source_file(frame)
    for _ in range(2):
        with raises_code("contract_violation", *expected_values, "Version 1"):
            project_fixture.run_pipeline()
        assert project_fixture.ledger_state.champion == 1
    project_fixture.add_source_file(make_clip_table(1_000, 2, 10_000))
    assert "register" in project_fixture.run_pipeline()
    assert sorted(get_batch_statuses(project_fixture)) == ["admitted", "admitted", "invalid"]
    assert read_admitted_data(project_fixture.project).row_count == 2_500


def test_restoring_an_overwritten_file_does_not_retrain(project_fixture):
    path = project_fixture.source_directory / "night-01.csv"
    rows = make_clip_table(1_500)
    rows.assign(active_sec=1000 * rows["active_sec"]).to_csv(path, index=False)
    with raises_code("contract_violation", "'active_sec'", "median"):
        project_fixture.run_pipeline()
    rows.to_csv(path, index=False)
    assert not {"fit", "register"} & set(project_fixture.run_pipeline())


def test_unparsable_rows_are_quarantined_with_reasons(project_fixture):
    frame = make_clip_table(300, 1, 5_000).astype({"motion": object})
    frame.loc[3, "motion"] = "=cmd()"
    with project_fixture.add_source_file(frame).open("a") as file:
        file.write("9999,1\n")
    project_fixture.run_pipeline()
    [file] = (project_fixture.root / "reports/quarantine").iterdir()
    quarantined = pd.read_csv(file)
    assert quarantined["row"].tolist() == [5, 302]
    assert quarantined["motion"][0] == "'=cmd()"
    assert "=cmd()" in quarantined["reason"][0]
    assert "2 cells" in quarantined["reason"][1]
    assert read_admitted_data(project_fixture.project).row_count == 1_799


def make_incident_table(row_count, first_id):
    return make_clip_table(row_count, 7, first_id).assign(blobs=lambda rows: 10 - rows["blobs"])


def test_incident_batch_stays_held_until_it_is_resolved(project_fixture):
    project_fixture.add_source_file(make_incident_table(600, 5_000))
    assert project_fixture.run_pipeline() == ["validate"]
    assert get_batch_statuses(project_fixture) == ["admitted", "held"]

    # Neither later batches nor a change to every stored row admits it.
    project_fixture.add_source_file(make_clip_table(1_000, 2, 10_000))
    for path in project_fixture.source_directory.iterdir():
        pd.read_csv(path).assign(camera=lambda rows: rows["clip"] % 300).to_csv(path, index=False)
    project_fixture.update_settings(data={"group": "camera"})
    project_fixture.run_pipeline()
    assert get_batch_statuses(project_fixture) == ["admitted", "held", "admitted"]
    assert (
        oddmill.load(project_fixture.root, 2)
        .score(make_incident_table(200, 0))["is_anomaly"]
        .mean()
        > 0.5
    )

    [held_batch] = project_fixture.run_cli_json("status")["batches_kept_out"]
    project_fixture.run_cli("batch", "accept", held_batch["id"], expect=2)
    project_fixture.run_cli("batch", "accept", held_batch["id"], "--reason", "new camera firmware")
    assert "fit" in project_fixture.run_pipeline()
    assert read_admitted_data(project_fixture.project).row_count == 3_100
    project_fixture.run_cli(
        "batch", "exclude", held_batch["id"], "--reason", "it was an attack after all"
    )
    assert "fit" in project_fixture.run_pipeline()
    assert read_admitted_data(project_fixture.project).row_count == 2_500
    history = project_fixture.run_cli("history").stdout
    assert any(
        "accepted" in line and "new camera firmware" in line for line in history.splitlines()
    )


def test_novel_cluster_below_the_alarm_threshold_is_held(project_fixture):
    cluster_center = {"motion": 57.0, "blobs": 5, "active_sec": 13.5, "brightness": 63.0}
    frame = make_clip_table(600, 1, 5_000)
    frame.loc[:200, list(cluster_center)] = list(cluster_center.values())
    assert oddmill.load(project_fixture.root).score(frame)["is_anomaly"].mean() < 0.03
    project_fixture.add_source_file(frame)
    project_fixture.run_pipeline()
    check = read_batch_checks(project_fixture.project)[1]
    assert (check.status, check.code) == ("held", "novel_cluster")


@pytest.mark.long
def test_rolling_window_drops_old_rows_but_keeps_labeled_anomalies(tmp_path):
    def make_daily_table(day):
        rows = make_clip_table(300, day, 1_000 * day, intruders=1).assign(
            at=f"2024-03-{day:02} 02:00"
        )
        return rows.assign(kind=[None] * 300 + ["intruder"])

    fixture = ProjectFixture.from_frame(
        tmp_path, make_daily_table(1), id="clip", time="at", label="kind"
    )
    fixture.run_pipeline()
    for day in (2, 3, 4):
        fixture.add_source_file(make_daily_table(day))
    for window, row_count in (({"batches": 3}, 904), ({"batches": None, "days": 1.5}, 604)):
        fixture.update_settings(window=window)
        fixture.run_pipeline()
        assert read_admitted_data(fixture.project).row_count == row_count


def test_excluding_an_invalid_batch_lets_runs_succeed(project_fixture):
    project_fixture.add_source_file(make_clip_table(0))
    with raises_code("contract_violation"):
        project_fixture.run_pipeline()
    resolve_batch(
        project_fixture.project,
        read_batch_checks(project_fixture.project)[1].id,
        "excluded",
        "failed export",
    )
    assert project_fixture.run_pipeline() == ["validate"]


@pytest.mark.long
def test_contract_update_records_changes_and_keeps_user_expectations(project_fixture):
    contract = json.loads(project_fixture.project.paths.contract_file.read_text())
    user_expectation = {
        "type": "expect_column_values_to_be_between",
        "kwargs": {"column": "blobs", "max_value": 50},
        "meta": {},
    }
    project_fixture.project.paths.contract_file.write_text(
        json.dumps(contract | {"expectations": [*contract["expectations"], user_expectation]})
    )
    assert update_contract(project_fixture.project, "") == []
    frame = (
        make_clip_table(1_500)
        .drop(columns="brightness")
        .assign(zone=["a", "b"] * 750, active_sec=lambda rows: rows["active_sec"] * 1000)
    )
    frame.to_csv(project_fixture.source_directory / "night-01.csv", index=False)
    with raises_code("contract_violation", "'brightness'"):
        project_fixture.run_pipeline()

    settings_file = project_fixture.project.paths.settings_file
    settings_file.write_text("# user comment\n" + settings_file.read_text())
    planned_changes = update_contract(project_fixture.project, "", dry_run=True)
    assert (
        planned_changes
        == project_fixture.run_cli_json("contract", "update", "--reason", "new firmware")["changes"]
    )
    assert planned_changes[:2] == ["- column 'brightness'", "+ column 'zone': category (2 values)"]
    assert sum("'active_sec'" in line and "median" in line for line in planned_changes) == 2
    assert "'motion'" not in str(planned_changes)
    assert (
        user_expectation
        in json.loads(project_fixture.project.paths.contract_file.read_text())["expectations"]
    )
    assert (
        project_fixture.versions.ledger.find_entries("contract")[0].body.details.to_json()[
            "changes"
        ]
        == planned_changes
    )
    assert "# user comment" in settings_file.read_text()
    project_fixture.run_pipeline()
    assert (project_fixture.ledger_state.champion, project_fixture.ledger_state.challenger) == (
        1,
        2,
    )


def test_changed_column_type_requires_a_contract_update(project_fixture):
    project_fixture.update_settings(columns={"blobs": "category"})
    with raises_code("column_type_changed", "'blobs'", error_class=SettingsError):
        project_fixture.run_pipeline()
    additions = [line for line in update_contract(project_fixture.project, "") if line[0] == "+"]
    assert any("'blobs'" in line and line.endswith("str") for line in additions)
    project_fixture.run_pipeline()
    assert oddmill.load(project_fixture.root, 2).manifest.table.features["blobs"] == "category"
