import oddmill
from oddmill.errors import IntegrityError, StateError
from oddmill.project.factories import open_embedded_mlflow_store, open_mlflow_store
from oddmill.registry.gate import collection
from support import flip_byte, make_clip_table, raises_code

WEAK_TRAINING_CONFIG = {"candidates": ["iforest"], "methods": {"iforest": {"trees": 2}}}


def get_aliases(fixture):
    return open_embedded_mlflow_store(fixture.project).get_aliases("clips")


def get_champion_and_challenger(fixture):
    state = fixture.ledger_state
    return state.champion, state.challenger


def test_a_worse_challenger_is_promoted_only_with_force(project_fixture):
    project_fixture.update_settings(training=WEAK_TRAINING_CONFIG)
    project_fixture.run_pipeline()
    evidence = project_fixture.last_verdict["evidence"]
    assert project_fixture.last_verdict["action"] == "keep"
    assert project_fixture.ledger_state.champion == 1
    assert get_aliases(project_fixture) == {"champion": 1}
    assert evidence["probes"]["difference"]["high"] < -0.05
    assert evidence["labels"] is None

    command = ("promote", 2, "--reason", "I like it")
    result = project_fixture.run_cli(*command, expect=1)
    assert result.error_code == "gate_refused"
    assert "--force" in result.stderr
    details = project_fixture.run_cli_json(*command, "--force")["details"]
    assert (details["override"], details["reason"]) == (True, "I like it")
    assert details["evidence"]["uses"] == 3
    assert oddmill.load(project_fixture.root).version == 2
    assert get_aliases(project_fixture)["champion"] == 2


def test_real_labels_decide_if_there_are_enough(project_fixture):
    project_fixture.update_settings(data={"label": "kind"})
    rows = make_clip_table(1_500, 1, 5_000, intruders=200)
    project_fixture.add_source_file(rows.assign(kind=["0"] * 1_500 + ["intruder"] * 200))
    project_fixture.run_pipeline()
    evidence = project_fixture.last_verdict["evidence"]
    assert evidence["labels"]["anomalies"] >= 10
    assert evidence["known_normals"] > 100
    aurocs = [f"{100 * evidence['labels'][role]:.1f}" for role in ("challenger", "champion")]
    assert all(auroc in project_fixture.last_verdict["reason"] for auroc in aurocs)


def test_a_challenger_that_cannot_be_compared_is_held(project_fixture):
    project_fixture.update_settings(columns={"brightness": "ignore"})
    project_fixture.run_pipeline()
    verdict = project_fixture.last_verdict["verdict"]
    assert get_aliases(project_fixture) == {"champion": 1, "challenger": 2}
    assert verdict["code"] == "not_comparable"
    assert "'brightness'" in verdict["reason"]
    entry = project_fixture.promotions.promote_version(2, "the sensor was removed")
    assert entry.body.details.override is False
    assert get_champion_and_challenger(project_fixture) == (2, None)


def test_each_rollback_goes_back_one_champion_and_a_run_undoes_none(project_with_three_versions):
    fixture = project_with_three_versions
    assert fixture.run_cli_json("rollback", "--reason", "too many alarms")["champion"] == 2
    assert get_aliases(fixture) == {"champion": 2}
    fixture.promotions.roll_back_champion("still too many")
    fixture.run_pipeline()
    state = fixture.ledger_state
    assert (state.latest, len(state.held)) == (3, 2)
    assert state.champion == get_aliases(fixture)["champion"] == 1
    with raises_code("no_earlier_champion", error_class=StateError):
        fixture.promotions.roll_back_champion("again")


def test_a_rolled_back_scorer_does_not_return_under_a_new_number(project_fixture):
    for rate in (0.02, 0.03, 0.02):
        project_fixture.update_settings(false_alarm_rate=rate)
        project_fixture.run_pipeline()
        if project_fixture.ledger_state.latest == 2:
            project_fixture.promotions.roll_back_champion("too many alarms")
    assert get_champion_and_challenger(project_fixture) == (3, 4)
    assert project_fixture.last_verdict["action"] == "hold"
    assert "version 2" in project_fixture.last_verdict["reason"]


def test_a_rollback_never_restores_an_altered_version(project_with_three_versions):
    fixture = project_with_three_versions
    flip_byte(fixture.versions.get_version(2).directory / "artifacts/scorer/score.onnx")
    with raises_code("altered_file", "score.onnx", error_class=IntegrityError):
        fixture.promotions.roll_back_champion("worse")
    assert fixture.ledger_state.champion == 3


def test_a_second_actor_must_approve(project_fixture, monkeypatch):
    project_fixture.update_settings(false_alarm_rate=0.02, gate={"require_approval": True})
    project_fixture.run_pipeline()
    assert get_champion_and_challenger(project_fixture) == (1, 2)
    assert project_fixture.run_pipeline() == []
    with raises_code("self_approval", "first-engineer", error_class=StateError):
        project_fixture.promotions.approve_promotion(2)
    with raises_code("no_pending_approval", "version 1", error_class=StateError):
        project_fixture.promotions.approve_promotion(1)

    key = project_fixture.run_cli_json("key", ODDMILL_ACTOR="second-engineer")
    project_fixture.update_settings(gate={"approvers": [key["fingerprint"]]})
    monkeypatch.setenv("ODDMILL_ACTOR", "stranger")
    with raises_code("unauthorized_approver", "gate.approvers", error_class=StateError):
        project_fixture.promotions.approve_promotion(2)
    project_fixture.run_cli("approve", 2, ODDMILL_ACTOR="second-engineer")
    assert project_fixture.run_cli_json("status")["champion"]["actor"] == "second-engineer"
    entry = project_fixture.promotions.promote_version(1, "back", force=True)
    assert entry.body.state.champion == 2


def test_the_gate_reruns_if_the_champion_changes_meanwhile(
    project_with_three_versions, monkeypatch
):
    fixture = project_with_three_versions
    collect_evidence = collection.collect_evidence
    champions = []

    def collect_with_concurrent_rollback(versions, number, state, rows):
        champions.append(state.champion)
        if len(champions) == 1:
            fixture.promotions.roll_back_champion("concurrent")
        return collect_evidence(versions, number, state)

    monkeypatch.setattr(collection, "collect_evidence", collect_with_concurrent_rollback)
    entry = fixture.promotions.promote_version(1, "older is better", force=True)
    assert champions == [3, 2]
    assert entry.body.details.evidence.champion == 2


def test_a_manually_moved_alias_does_not_change_the_served_version(project_with_three_versions):
    fixture = project_with_three_versions
    open_mlflow_store(fixture.project).client.set_registered_model_alias("clips", "champion", "1")
    assert oddmill.load(fixture.root).version == 3
    report = fixture.run_cli_json("verify", expect=1)
    assert report["problem_codes"] == ["alias_mismatch"]
    assert "version 1" in report["problems"][0]
    assert report["problems"][0] in fixture.run_cli("status").stdout
    fixture.run_pipeline()
    assert get_aliases(fixture) == {"champion": 3}
