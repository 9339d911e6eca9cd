"""Rollbacks, exclusions, corrections and changed settings persist across runs."""

import pandas as pd
import pytest

from oddmill.pipeline.run import PipelineRun
from oddmill.registry.batches import read_admitted_data, read_batch_checks, resolve_batch
from oddmill.registry.garbage_collection import delete_garbage, find_garbage
from oddmill.registry.ledger.formatting import describe_pending_decisions
from support import ProjectFixture, make_clip_table

WEAK_TRAINING_CONFIG = {"candidates": ["iforest"], "methods": {"iforest": {"trees": 1}}}


def get_batch_statuses(fixture):
    return {check.origin: check.status for check in read_batch_checks(fixture.project)}


def test_rollback_holds_the_training_batches_until_they_are_accepted(project_with_three_versions):
    fixture = project_with_three_versions
    fixture.promotions.roll_back_champion("it misses intruders")
    [held_batch_id] = fixture.ledger_state.held
    assert get_batch_statuses(fixture)["night-03.csv"] == "held"
    fixture.add_source_file(make_clip_table(1_500, 4, 40_000))
    fixture.run_pipeline()
    dataset = fixture.versions.get_active_version(4).read_admitted_data()
    assert held_batch_id not in dataset.training_batch_ids
    assert fixture.ledger_state.champion == 4
    resolve_batch(fixture.project, held_batch_id, "accepted", "it was not the cause")
    fixture.run_pipeline()
    dataset = fixture.versions.get_active_version().read_admitted_data()
    assert held_batch_id in dataset.training_batch_ids


def test_repromoting_a_version_accepts_only_its_training_batches(
    project_with_three_versions,
):
    fixture = project_with_three_versions
    fixture.promotions.roll_back_champion("it misses intruders")
    fixture.promotions.roll_back_champion("so does this one")
    fixture.promotions.promote_version(2, "it did not", force=True)
    statuses = get_batch_statuses(fixture)
    assert (statuses["night-02.csv"], statuses["night-03.csv"]) == ("accepted", "held")
    assert len(fixture.ledger_state.held) == 1


def test_gate_respects_a_rollback_whose_batches_were_not_held(
    project_with_three_versions, monkeypatch
):
    fixture = project_with_three_versions
    monkeypatch.setattr("oddmill.registry.promotion.hold_learned_batches", lambda *_: None)
    fixture.promotions.roll_back_champion("it misses intruders")
    fixture.add_source_file(make_clip_table(1_500, 4, 40_000))
    fixture.run_pipeline()
    assert (
        fixture.ledger_state.champion,
        fixture.ledger_state.challenger,
    ) == (2, 4)
    assert [
        regression["code"] for regression in fixture.last_verdict["evidence"]["regressions"]
    ] == ["rollback"]


def test_rolled_back_settings_are_not_promoted_with_newer_data(project_fixture):
    project_fixture.update_settings(false_alarm_rate=0.05)
    project_fixture.run_pipeline()
    project_fixture.promotions.roll_back_champion("too many alarms")
    project_fixture.add_source_file(make_clip_table(1_500, 2, 20_000))
    project_fixture.run_pipeline()
    assert (project_fixture.ledger_state.champion, project_fixture.ledger_state.challenger) == (
        1,
        3,
    )


def test_excluded_batch_stays_excluded_when_exported_again(project_fixture):
    frame = make_clip_table(500, 2, 20_000)
    path = project_fixture.add_source_file(frame)
    project_fixture.run_pipeline()
    resolve_batch(
        project_fixture.project,
        read_batch_checks(project_fixture.project)[1].id,
        "excluded",
        "a test rig",
    )
    frame.round().to_csv(path, index=False)
    project_fixture.run_pipeline()
    assert get_batch_statuses(project_fixture)["night-02.csv"] == "excluded"
    assert read_admitted_data(project_fixture.project).row_count == 1_500

    delete_garbage(project_fixture.versions, find_garbage(project_fixture.versions))
    pd.concat([frame.round(1), make_clip_table(300, 3, 30_000)]).to_csv(path, index=False)
    project_fixture.run_pipeline()
    assert read_admitted_data(project_fixture.project).row_count == 1_800


@pytest.mark.parametrize("row_count", [1, 200])
def test_corrected_row_replaces_the_row_with_the_same_id(project_fixture, row_count):
    corrected = make_clip_table(1_500)[:row_count]
    corrected["brightness"] = corrected["brightness"].round() + 0.125
    project_fixture.add_source_file(corrected)
    project_fixture.run_pipeline()
    values = PipelineRun(project_fixture.project).search_spec.search.sample.feature_batch.to_frame()
    assert (len(values), (values["brightness"] % 1 == 0.125).sum()) == (1_500, row_count)


def test_init_detects_whether_ids_are_unique(project_fixture, tmp_path):
    assert project_fixture.project.settings.data.unique_ids is True
    rows = pd.concat([make_clip_table(200), make_clip_table(200, 1)])
    fixture = ProjectFixture.from_frame(tmp_path / "other", rows, id="clip")
    assert fixture.project.settings.data.unique_ids is False


def test_new_rate_applies_to_the_champion_after_the_challenger_loses(project_fixture):
    project_fixture.update_settings(training=WEAK_TRAINING_CONFIG, false_alarm_rate=0.05)
    project_fixture.run_pipeline()
    first = project_fixture.versions.get_version(1)
    champion = project_fixture.versions.get_active_version()
    assert (champion.number, champion.registration.detector) == (3, first.registration.detector)
    assert project_fixture.run_cli_json("status")["champion"]["false_alarm_rate"] == 0.05
    assert PipelineRun(project_fixture.project).is_up_to_date()


def test_retained_champion_over_its_alarm_budget_is_reported(project_fixture):
    project_fixture.update_settings(training=WEAK_TRAINING_CONFIG, validation={"incident_rate": 1})
    project_fixture.add_source_file(
        make_clip_table(3_000, 2, 20_000).assign(brightness=lambda rows: rows["brightness"] + 12)
    )
    project_fixture.run_pipeline()
    assert (project_fixture.ledger_state.champion, project_fixture.last_verdict["action"]) == (
        1,
        "keep",
    )
    assert project_fixture.run_cli_json("status")["champion_over_budget"] is True
    assert describe_pending_decisions(
        project_fixture.versions.ledger.find_entries("verdict", limit=1)
    )


def test_run_without_a_champion_fails_every_time(tmp_path, monkeypatch):
    monkeypatch.setattr("oddmill.registry.gate.decision._EXPORT_TOLERANCE", -1)
    fixture = ProjectFixture.from_frame(tmp_path / "project", make_clip_table(300), id="clip")
    fixture.run_pipeline()
    assert fixture.last_verdict["action"] == "reject"
    assert fixture.run_cli_json("run", expect=1)["champion"] is None


@pytest.mark.long
def test_label_command_labels_a_recurring_pattern(tmp_path):
    fixture = ProjectFixture.from_frame(
        tmp_path / "project", make_clip_table(3_500, intruders=140), id="clip"
    )
    fixture.update_settings(training={"candidates": ["default"]})
    fixture.run_pipeline()
    intruder = make_clip_table(0, intruders=1)
    assert not fixture.versions.load_scorer().score(intruder)["is_anomaly"].item()
    [pattern] = fixture.run_cli_json("status")["champion"]["patterns"]
    fixture.run_cli("label", "--pattern", pattern["id"], expect=2)
    fixture.run_cli("label", "--pattern", "absent", "--as", "intruder", expect=1)
    fixture.run_cli("label", "--pattern", pattern["id"], "--as", "intruder")
    fixture.run_pipeline()
    assert fixture.versions.load_scorer().score(intruder)["is_anomaly"].item()
    assert fixture.run_cli_json("status")["champion"]["patterns"] == []
