"""On normal data, a scorer flags approximately the requested fraction of new rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oddmill
from oddmill.dataset.column_types import find_running_totals
from oddmill.training.calibration_drift import estimate_score_increase
from oddmill.training.calibration_outliers import CalibrationRows, find_calibration_outliers

DEFAULT_CANDIDATE_CONFIG = {"candidates": ["default"]}


def make_frame(case, seed, row_count=6_000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "c"])
    is_minority = rng.random(row_count) < 0.04
    if case in ("named subgroup", "unnamed subgroup"):
        frame.loc[is_minority, ["a", "b"]] += 7
    if case == "named subgroup":
        frame["line"] = np.where(is_minority, "spare", "main")
    if case == "few distinct rows":
        frame = frame.round().clip(-1, 1).assign(gift=np.where(is_minority, "yes", "no"))
    if case == "quantized":
        frame = pd.DataFrame(
            {"load": rng.choice([0.5, 0.52, 1, 3], row_count, p=[0.3, 0.03, 0.64, 0.03])}
        )
    if case == "running total":
        frame["energy"] = 1e4 * seed + rng.uniform(0, 1, row_count).cumsum()
    return frame


@pytest.mark.parametrize(
    "case",
    ["named subgroup", "unnamed subgroup", "few distinct rows", "quantized", "running total"],
)
def test_false_alarm_rate_holds_on_normal_data(case):
    scorer = oddmill.fit(make_frame(case, 0), training=DEFAULT_CANDIDATE_CONFIG)
    assert scorer.score(make_frame(case, 1))["is_anomaly"].mean() < 0.02
    assert scorer.evaluation.export_gap < 1e-3
    if case.endswith("subgroup"):
        [pattern] = scorer.evaluation.patterns
        assert pattern.share == pytest.approx(0.04, abs=0.012)
        # The subgroup must not raise the threshold above an anomaly that is less extreme.
        assert scorer.score(make_frame(case, 2, 200).assign(c=6))["is_anomaly"].mean() > 0.9


def test_only_a_steady_trend_is_a_running_total():
    rng = np.random.default_rng(0)
    total = rng.exponential(size=1_000).cumsum()
    frame = pd.DataFrame(
        {
            "total": total,
            "newest_first": total[::-1],
            "sorted_amount": np.sort(rng.normal(size=1_000)),
            "random_walk": rng.normal(size=1_000).cumsum(),
            "constant": 1.5,
        }
    )
    assert find_running_totals(frame, list(frame)) == ["total", "newest_first"]


def find_outliers(scores, **fields):
    fields = {"is_trusted": np.zeros(len(scores), bool)} | fields
    return find_calibration_outliers(CalibrationRows(scores, np.arange(len(scores)), **fields))


def test_separated_scores_are_all_removed_only_if_few():
    rng = np.random.default_rng(0)
    few_outliers, many_outliers = (
        np.append(rng.normal(size=950), rng.normal(12, size=count)) for count in (5, 60)
    )
    assert find_outliers(few_outliers)[950:].all()
    assert find_outliers(many_outliers)[950:].sum() == 20
    assert not find_outliers(few_outliers, is_trusted=np.ones(955, bool)).any()
    assert find_outliers(many_outliers, anomaly_votes=(many_outliers > 6).astype(float))[950:].all()


@given(st.integers(0, 1_000), st.floats(0, 0.09), st.floats(0, 30), st.sampled_from([0.01, 0.05]))
def test_unlabelled_removals_raise_the_rate_by_half_at_most(seed, share, distance, rate):
    rng = np.random.default_rng(seed)
    scores = rng.pareto(3, 4_000) + distance * (rng.random(4_000) < share)
    retained_scores = scores[~find_outliers(scores, sampled_share=0.15)]
    assert (scores > np.quantile(retained_scores, 1 - rate)).mean() <= 1.5 * rate + 0.001


@pytest.mark.parametrize(("count", "removed_count"), [(10, 0), (40, 35)])
def test_weak_votes_remove_rows_only_if_the_normal_tail_cannot_explain_them(count, removed_count):
    votes = np.append(np.linspace(0, 0.05, 960), np.linspace(0.3, 0.4, count))
    is_outlier = find_outliers(np.linspace(0, 1, len(votes)), anomaly_votes=votes)
    assert (is_outlier[:960].sum(), is_outlier[960:].sum()) == (0, removed_count)
    scores = np.linspace(0, 1, len(votes))
    assert not find_outliers(scores, anomaly_votes=votes, has_random_labels=False).any()


@pytest.mark.parametrize("drift", [-1, 0, 1])
def test_calibration_follows_only_an_increase_in_the_newest_batches(drift):
    rng = np.random.default_rng(0)
    batch_indices = np.repeat(np.arange(40), 150)
    scores = rng.normal(size=len(batch_indices)) + drift * (batch_indices >= 30)
    increase = estimate_score_increase(scores, batch_indices)
    assert (increase > 0) == (drift > 0)
    if drift > 0:
        new_scores = rng.normal(drift, size=20_000)
        assert (new_scores > np.quantile(scores, 0.99)).mean() > 0.025
        assert (new_scores > np.quantile(scores + increase, 0.99)).mean() < 0.015
    assert estimate_score_increase(scores, np.zeros(len(scores), int)) == 0
