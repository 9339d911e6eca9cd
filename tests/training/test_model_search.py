"""Training on tables through `oddmill.fit`."""

import numpy as np
import pandas as pd
import pytest

import oddmill
from oddmill.demo.aurora import INTRUDER_FEATURES
from oddmill.errors import DataError
from oddmill.modality import get_modality
from support import FAST_TRAINING_CONFIG, get_real_data_path, make_clip_table, raises_code

DEFAULT_CANDIDATE_CONFIG = {"candidates": ["default"]}
# The default and its alternatives, with few pretraining steps.
SHORT_SEARCH_CONFIG = {
    "budget": 4,
    "methods": {name: {"steps": 12} for name in ("infonce", "autoencoder")},
}


def make_gaussian_rows(row_count, seed, centre=0.0, spread=1.0):
    return pd.DataFrame(
        centre + spread * np.random.default_rng(seed).normal(size=(row_count, 6))
    ).add_prefix("x")


@pytest.mark.long
def test_default_search_evaluates_classic_detectors_on_features_and_embeddings():
    frame = make_clip_table(200, intruders=1)
    scorer = oddmill.fit(frame)
    assert set(get_modality("table").get_default_candidates(0, False).alternatives[:12]) <= {
        standing.name for standing in scorer.evaluation.leaderboard.standings
    }
    result = scorer.score(frame)
    assert result["score"].idxmax() == 200 and result["is_anomaly"][200]


def test_larger_budget_skips_fewer_candidates():
    leaderboards = [
        oddmill.fit(make_clip_table(60), training={"budget": budget}).evaluation.leaderboard
        for budget in (0.01, 1.5)
    ]
    assert [standing.name for standing in leaderboards[0].standings] == ["default"]
    assert 0 < len(leaderboards[1].skipped) < len(leaderboards[0].skipped)


@pytest.mark.parametrize("row_count", [1_500, 12_000], ids=["cross-fit", "held-out"])
@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_new_normal_rows_are_flagged_at_the_requested_rate(row_count, rate):
    scorer = oddmill.fit(
        make_gaussian_rows(row_count, 0), false_alarm_rate=rate, training=DEFAULT_CANDIDATE_CONFIG
    )
    assert scorer.score(make_gaussian_rows(20_000, 1))["is_anomaly"].mean() == pytest.approx(
        rate, rel=0.5
    )
    assert not scorer.score(make_gaussian_rows(500, 2, spread=0.3))["is_anomaly"].any()


def test_recurring_cluster_is_flagged_if_a_few_rows_are_labelled():
    contaminated = pd.concat(
        [make_gaussian_rows(250, 1, centre=5, spread=0.5), make_gaussian_rows(4_750, 0)],
        ignore_index=True,
    )
    contaminated["kind"] = np.where(contaminated.index < 10, "attack", None)
    scorer, clean_scorer = (
        oddmill.fit(contaminated, "kind", assume_clean=clean, training=DEFAULT_CANDIDATE_CONFIG)
        for clean in (False, True)
    )
    attack = make_gaussian_rows(200, 2, centre=5, spread=0.5)
    assert scorer.score(attack)["is_anomaly"].mean() > 0.95
    assert scorer.score(make_gaussian_rows(5_000, 3))["is_anomaly"].mean() < 0.02
    assert scorer.evaluation.patterns == []
    assert (
        len(clean_scorer.manifest.calibration.removed) == clean_scorer.evaluation.trimmed_rows == 0
    )
    assert clean_scorer.score(attack)["is_anomaly"].mean() < 0.3


def make_ring_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, row_count)
    return pd.DataFrame({"x": np.cos(angle), "y": np.sin(angle)}) + rng.normal(
        0, 0.05, (row_count, 2)
    )


def make_aurora_rows(row_count, seed):
    return make_clip_table(row_count, seed).drop(columns="clip")


@pytest.mark.parametrize(
    ("make_normal_rows", "row_count", "anomaly", "copy_count", "noise"),
    [
        (make_aurora_rows, 200, INTRUDER_FEATURES, 6, 0),
        (make_aurora_rows, 4_000, INTRUDER_FEATURES, 20, 0.2),
        (make_ring_rows, 300, {"x": 0, "y": 0}, 9, 0.01),
    ],
    ids=["equal", "near-equal and held out", "inside a ring"],
)
def test_an_anomaly_that_recurs_a_few_times_in_training_is_still_flagged(
    make_normal_rows, row_count, anomaly, copy_count, noise
):
    recurring = pd.DataFrame([anomaly] * copy_count)
    recurring += np.random.default_rng(0).normal(0, noise, recurring.shape)
    scorer = oddmill.fit(
        pd.concat([make_normal_rows(row_count, 0), recurring]), training=DEFAULT_CANDIDATE_CONFIG
    )
    assert scorer.score(recurring)["is_anomaly"].all()
    assert scorer.score(make_normal_rows(2_000, 1))["is_anomaly"].mean() < 0.03


def test_a_cluster_that_is_labelled_normal_is_learned():
    recurring = pd.DataFrame([INTRUDER_FEATURES] * 6)
    frame = pd.concat([make_aurora_rows(200, 0), recurring.assign(kind="0")])
    assert (
        not oddmill.fit(frame, "kind", training=FAST_TRAINING_CONFIG)
        .score(recurring)["is_anomaly"]
        .any()
    )


def test_few_labels_detect_a_subtle_type_without_losing_unseen_types():
    def make_subtle_anomalies(row_count, seed):
        return make_gaussian_rows(row_count, seed, spread=0.4).assign(x0=1.8, x1=-1.8)

    frame = pd.concat(
        [make_gaussian_rows(3_500, 0), make_subtle_anomalies(8, 1).assign(kind="subtle")]
    )
    supervised = oddmill.fit(frame, "kind", training=DEFAULT_CANDIDATE_CONFIG)
    unsupervised = oddmill.fit(frame, ignore="kind", training=DEFAULT_CANDIDATE_CONFIG)
    assert supervised.evaluation.known_anomalies == 8
    assert (
        supervised.score(make_subtle_anomalies(100, 2))["is_anomaly"].mean()
        > 0.8
        > unsupervised.score(make_subtle_anomalies(100, 2))["is_anomaly"].mean()
    )
    assert supervised.score(make_gaussian_rows(100, 3).assign(x4=12))["is_anomaly"].mean() > 0.9


def test_scorer_digest_depends_on_seed_but_not_row_order():
    frame = make_clip_table(200)
    training = {"candidates": ["infonce+iforest"], "methods": {"infonce": {"steps": 20}}}
    first = oddmill.fit(frame, seed=3, training=training)
    assert oddmill.fit(frame[::-1], seed=3, ignore="clip", training=training).digest == first.digest
    assert oddmill.fit(frame, seed=4, training=training).digest != first.digest


def test_fit_and_run_produce_the_same_scorer(one_version_template):
    assert (
        oddmill.fit(make_clip_table(1_500), id="clip", training=FAST_TRAINING_CONFIG).digest
        == oddmill.load(one_version_template.root).digest
    )


def test_one_column_of_100_values():
    scorer = oddmill.fit(make_gaussian_rows(100, 0)[["x0"]], training=SHORT_SEARCH_CONFIG)
    assert scorer.score(pd.DataFrame({"x0": [1000, 0]}))["is_anomaly"].tolist() == [True, False]


def test_small_sample_reports_the_achievable_false_alarm_rate():
    scorer = oddmill.fit(
        make_gaussian_rows(39, 0), assume_clean=True, training=FAST_TRAINING_CONFIG
    )
    assert scorer.false_alarm_rate == 1 / 40
    assert scorer.score(make_gaussian_rows(5, 1, centre=9))["is_anomaly"].all()


def test_duplicate_rows_are_not_flagged():
    frame = pd.concat(
        [make_gaussian_rows(250, 0), *[make_gaussian_rows(1, 1, centre=1.5)] * 50]
    ).assign(same=1.0, copy=lambda table: table["x0"])
    result = oddmill.fit(frame, training=DEFAULT_CANDIDATE_CONFIG).score(frame)
    assert np.isfinite(result["score"]).all() and not result["is_anomaly"].iloc[250:].any()


def test_categorical_table_flags_a_rare_combination():
    town = np.random.default_rng(0).choice(["Oslo", "Rome", "Lima"], 400)
    frame = pd.DataFrame(
        {"town": town, "coin": pd.Series(town).map({"Oslo": "NOK", "Rome": "EUR", "Lima": "PEN"})}
    )
    result = oddmill.fit(frame, training=SHORT_SEARCH_CONFIG).score(
        pd.DataFrame({"town": ["Oslo", "Oslo"], "coin": ["NOK", "EUR"]})
    )
    assert result["is_anomaly"].tolist() == [False, True]


@pytest.mark.parametrize(
    ("frame", "options", "code", "values"),
    [
        (make_gaussian_rows(10, 0), {}, "too_few_rows", [20, 10]),
        (make_gaussian_rows(0, 0), {}, "empty_source", []),
        (make_gaussian_rows(50, 0) * 0 + 0.5, {}, "constant_data", []),
        (
            make_gaussian_rows(50, 0).assign(g=[0, 1] * 25),
            {"group": "g"},
            "too_few_groups",
            [5, "'g'"],
        ),
        (
            make_gaussian_rows(50, 0).assign(x0=[*"abcdefghij", *range(40)]),
            {},
            "unreadable_rows",
            [10, 50],
        ),
        (np.zeros((50, 2)), {}, "invalid_input_type", ["ndarray"]),
    ],
)
def test_invalid_training_data_is_rejected(frame, options, code, values):
    with raises_code(code, *values, error_class=DataError):
        oddmill.fit(frame, **options)


def test_leave_one_type_out_evaluation():
    anomalies = [
        make_gaussian_rows(40, 1).assign(x0=8, kind="high"),
        make_gaussian_rows(40, 2).assign(x3=-8, kind="low"),
    ]
    frame = pd.concat([make_gaussian_rows(1_500, 0).assign(kind="0"), *anomalies])
    results = oddmill.fit(
        frame, "kind", training=FAST_TRAINING_CONFIG | {"hide_types": True}
    ).evaluation.hidden_types
    errors = pd.DataFrame([row.model_dump() for row in results]).set_index(["model", "type"])
    assert len(errors) == 8 and np.allclose(errors["acer"], (errors["apcer"] + errors["bpcer"]) / 2)
    assert (
        errors.loc["one-class", "apcer"].max()
        < 0.1
        < 0.5
        < errors.loc["binary classifier", "apcer"].min()
    )


@pytest.mark.realdata
def test_aurora_anomaly_ranks_first_and_is_attributed_to_blobs():
    frame = pd.read_csv(get_real_data_path("aurora/clips.csv"))
    scorer = oddmill.fit(frame, id="clip")
    frame = frame.set_index("clip")
    result = scorer.score(frame)
    attribution = scorer.explain(frame.loc[[201]]).iloc[0]
    assert result["score"].idxmax() == 201 and result["is_anomaly"][201]
    assert (attribution["column"], attribution["seen"]) == ("blobs", 1) and attribution[
        "expected"
    ] in (7, 8)


def test_fit_refuses_ignored_columns_for_a_directory(tmp_path):
    with raises_code("invalid_option"):
        oddmill.fit(tmp_path, ignore="clip")
