"""Screening and the gate keep retraining from unlearning what the champion detects."""

import numpy as np
import pytest

from oddmill.settings import ValidationSettings
from oddmill.validation.drift_correction import estimate_median_shifts
from oddmill.validation.screening import screen_batch
from support import add_labels, make_clip_table


def get_regression_codes(fixture):
    return {
        regression["code"] for regression in fixture.last_verdict["evidence"].get("regressions", [])
    }


def shift_brightness(rows, deviations):
    return rows.assign(brightness=rows["brightness"] + 6 * deviations)


@pytest.mark.parametrize(
    ("intruder_count", "deviations", "is_held"),
    [(0, 0, False), (0, 1, False), (60, 0, True), (200, 0, True), (100, 1, True), (0, 4, True)],
)
def test_screening_holds_an_incident_but_not_mild_drift(
    one_version_template, intruder_count, deviations, is_held
):
    rows = shift_brightness(make_clip_table(2_000, 5, intruders=intruder_count), deviations)
    champion = one_version_template.versions.load_scorer()
    assert (
        bool(screen_batch(champion, rows, make_clip_table(1_500), ValidationSettings()).code)
        == is_held
    )


def test_sampling_noise_is_not_a_shift_even_in_a_balanced_binary_column():
    rng = np.random.default_rng(0)
    numbers = np.column_stack(
        [rng.random(999) < 0.52, rng.normal(size=999), rng.normal(2, size=999)]
    )
    shifts = estimate_median_shifts(numbers, np.zeros(3))
    assert shifts.tolist() == [0, 0, pytest.approx(2, abs=0.25)]


def test_the_gate_holds_a_version_that_unlearned_an_unscreened_incident(project_fixture):
    project_fixture.update_settings(validation={"incident_rate": 1})
    project_fixture.add_source_file(make_clip_table(1_350, 2, 20_000, intruders=150))
    project_fixture.run_pipeline()
    state = project_fixture.ledger_state
    assert (state.champion, state.challenger) == (1, 2)
    assert "lost_alarms" in get_regression_codes(project_fixture)


def test_the_gate_holds_a_version_that_misses_labelled_anomalies(project_fixture):
    night = make_clip_table(1_350, 2, 20_000, intruders=150)
    add_labels(project_fixture, night[-4:].assign(label="intruder"))
    project_fixture.update_settings(assume_clean=True, validation={"incident_rate": 1})
    project_fixture.add_source_file(night)
    project_fixture.run_pipeline()
    assert project_fixture.ledger_state.champion == 1
    assert "lost_labels" in get_regression_codes(project_fixture)


@pytest.mark.long
def test_drift_stops_at_the_limit_until_one_approval_resets_it(project_fixture):
    champions = []
    for night, deviations in enumerate([1, 2, 2.3], start=2):
        project_fixture.add_source_file(
            shift_brightness(make_clip_table(1_500, night, 10_000 * night), deviations)
        )
        project_fixture.run_pipeline()
        champions.append(project_fixture.ledger_state.champion)
        if project_fixture.ledger_state.challenger:
            assert get_regression_codes(project_fixture) == {"drift"}
            project_fixture.promotions.promote_version(
                project_fixture.ledger_state.challenger, "the season has changed"
            )
    assert champions == [2, 2, 4]
