"""The contract of every built-in method, as a scikit-learn estimator and as an ONNX graph."""

from functools import cache

import numpy as np
import pytest
import torch
from sklearn.base import clone, is_outlier_detector
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from oddmill.detectors.gmm import GaussianMixture
from oddmill.detectors.random_features import RandomFeatures
from oddmill.inference.onnx_session import OnnxSession
from oddmill.training.methods import BUILT_IN_METHODS, make_method
from oddmill.training.onnx_export import export_to_onnx
from support import raises_code

DETECTORS = [*BUILT_IN_METHODS["detectors"], "icl:rows"]
METHODS = [*DETECTORS, *BUILT_IN_METHODS["encoders"]]
NEURAL_METHODS = [
    "dagmm",
    "icl",
    "icl:rows",
    "masked",
    "reconstruction",
    *BUILT_IN_METHODS["encoders"],
]

every_method = pytest.mark.parametrize("name", METHODS)
every_detector = pytest.mark.parametrize("name", DETECTORS)


@pytest.fixture(autouse=True)
def limit_to_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_estimator(name, **parameters):
    name, _, negatives = name.partition(":")
    method = make_method(
        "encoders" if name in BUILT_IN_METHODS["encoders"] else "detectors", name, 0, {}
    )
    parameters = {"steps": 40, "trees": 20, "negatives": negatives or "windows"} | parameters
    return method.set_params(
        **{key: value for key, value in parameters.items() if key in method.get_params()}
    )


def make_rows(row_count, width=5, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(row_count, 1)) + 0.3 * rng.normal(size=(row_count, width))).astype(
        np.float32
    )


def add_required_labels(method, x):
    """Return `x` and `y`, with three labelled anomalies appended if `method` needs labels."""
    if not method.needs_labels:
        return x, None
    anomalies = x[:3] + 4 * (x.std(0) > 0) * (-1.0) ** np.arange(x.shape[1])
    return np.vstack([x, anomalies], dtype=np.float32), np.repeat([0, 1], [len(x), 3])


def fit_estimator(name, x, **parameters):
    method = make_estimator(name, **parameters)
    return method.fit(*add_required_labels(method, x))


@cache
def get_fitted_estimator(name):
    return fit_estimator(name, make_rows(300))


def compute_output(method, x):
    return method.transform(x) if hasattr(method, "transform") else method.anomaly_score(x)


def get_expected_failed_checks(estimator):
    if estimator.needs_labels:
        reason = "The check fits without `y`, and this detector requires labelled anomalies."
    elif isinstance(estimator, RandomFeatures):
        reason = (
            "The check expects outliers among 300 training rows. With 256 features their scores"
            " are all below the threshold, which is set on leave-one-out scores."
        )
    else:
        return {}
    return dict.fromkeys(["check_outliers_fit_predict", "check_outliers_train"], reason)


def assert_close_in_float32(actual, expected, atol, err_msg):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=err_msg)


@pytest.mark.long
@parametrize_with_checks(
    [make_estimator(name, steps=5, trees=10, permutations=2) for name in METHODS],
    expected_failed_checks=get_expected_failed_checks,
    xfail_strict=True,
)
def test_scikit_learn_estimator_checks(estimator, check, monkeypatch):
    # Without this variable, scikit-learn skips its array API check.
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    if is_outlier_detector(estimator) and check.func.__name__ == "check_methods_subset_invariance":
        # Scores must have dtype float64, for which the check's tolerance is 1e-7. They are computed
        # in float32, and the rounding of a matrix product depends on the batch size.
        monkeypatch.setattr(
            "sklearn.utils.estimator_checks.assert_allclose", assert_close_in_float32
        )
    check(estimator)


@every_detector
def test_outlier_detector_methods_are_consistent(name):
    """Covers the assertions of the checks in `get_expected_failed_checks`."""
    detector = make_estimator(name)
    x, y = add_required_labels(detector, make_rows(300))
    np.testing.assert_array_equal(detector.fit_predict(x, y), detector.predict(x))
    decision = detector.decision_function(x)
    assert decision.dtype == detector.score_samples(x).dtype == np.float64
    np.testing.assert_allclose(decision, detector.score_samples(x) - detector.offset_)
    np.testing.assert_array_equal(detector.predict(x), np.where(decision < 0, -1, 1))


@every_method
def test_output_is_independent_of_batch_size_and_row_order(name):
    x = make_rows(50, seed=1)
    order = np.random.default_rng(0).permutation(50)
    batch_output = compute_output(get_fitted_estimator(name), x)
    np.testing.assert_allclose(
        compute_output(get_fitted_estimator(name), x[order]), batch_output[order], atol=1e-3
    )
    np.testing.assert_allclose(
        compute_output(get_fitted_estimator(name), x[7:8]), batch_output[7:8], atol=1e-3
    )


@every_method
def test_clone_is_reproducible_and_preserves_global_rng_state(name):
    rng_state = torch.get_rng_state()
    cloned = clone(get_fitted_estimator(name))
    assert not hasattr(cloned, "module_")
    cloned.fit(*add_required_labels(cloned, make_rows(300)))
    np.testing.assert_array_equal(
        compute_output(cloned, make_rows(20, seed=2)),
        compute_output(get_fitted_estimator(name), make_rows(20, seed=2)),
    )
    assert torch.equal(rng_state, torch.get_rng_state())


@every_method
def test_estimator_works_in_sklearn_pipeline(name):
    method = make_estimator(name, steps=100)
    steps = [method, GaussianMixture()] if hasattr(method, "transform") else [method]
    pipeline = make_pipeline(StandardScaler(), *steps).fit(
        *add_required_labels(method, make_rows(300))
    )
    assert (pipeline.predict(make_rows(300, seed=3)) == 1).mean() > 0.9
    assert pipeline.predict(1000 * np.float32([[1, -1, 1, -1, 1]])) == [-1]


@every_method
def test_onnx_output_matches_at_any_batch_size(name):
    session = OnnxSession(
        export_to_onnx(
            get_fitted_estimator(name).module_, "score", x=torch.from_numpy(make_rows(3))
        )
    )
    for row_count in (1, 259):
        x = 2 * make_rows(row_count, seed=4)
        np.testing.assert_allclose(
            session(x), compute_output(get_fitted_estimator(name), x), atol=5e-3, rtol=1e-3
        )


@every_detector
def test_1000_is_flagged_after_100_standard_normal_values(name):
    detector = fit_estimator(name, make_rows(100, width=1))
    assert detector.predict(np.float32([[1000], [-1000]])).tolist() == [-1, -1]


DEGENERATE_TABLES = {
    "constant column": np.column_stack([make_rows(100, 3), np.full(100, 7, np.float32)]),
    "duplicated column": make_rows(100, 3)[:, [0, 1, 2, 2]],
    "more columns than rows": make_rows(25, 60),
    "one row more than a batch": make_rows(129 + 18),  # after an eighth is held out
}


@every_method
@pytest.mark.parametrize("case", DEGENERATE_TABLES)
def test_degenerate_tables_give_finite_scores(name, case):
    x = DEGENERATE_TABLES[case]
    assert np.isfinite(
        compute_output(fit_estimator(name, x, batch_size=128, steps=12), np.vstack([x, x + 1]))
    ).all()


@every_detector
def test_frequent_duplicate_rows_are_not_flagged(name):
    x = np.vstack([make_rows(250), np.repeat(make_rows(1, seed=5), 50, axis=0)])
    assert (fit_estimator(name, x).predict(x[250:]) == 1).all()


@every_detector
def test_a_change_in_a_constant_column_raises_the_score(name):
    x = DEGENERATE_TABLES["constant column"]
    detector = fit_estimator(name, x)
    assert (
        detector.anomaly_score(x + np.float32([0, 0, 0, 1])) > detector.anomaly_score(x) + 1
    ).all()


@every_detector
def test_violated_correlation_scores_above_normal_rows(name):
    anomalous_rows = make_rows(100, seed=6) + np.float32([3, -3, 3, -3, 3])
    detector = fit_estimator(name, make_rows(300), steps=120)
    assert np.median(detector.anomaly_score(anomalous_rows)) > np.quantile(
        detector.anomaly_score(make_rows(200, seed=7)), 0.8
    )


@pytest.mark.parametrize("name", NEURAL_METHODS)
def test_held_out_pretext_loss_decreases(name):
    losses = get_fitted_estimator(name).history_.held_out
    assert min(losses[1:]) < losses[0] - 0.05 * abs(losses[0])


@every_method
def test_invalid_input_is_rejected(name):
    with pytest.raises(ValueError, match="NaN"):
        make_estimator(name).fit(np.full((30, 2), np.nan))
    with pytest.raises(ValueError, match="5 features"):
        compute_output(get_fitted_estimator(name), make_rows(3, width=4))
    if make_estimator(name).needs_labels:
        with raises_code("missing_labels"):
            make_estimator(name).fit(make_rows(30))


def test_float64_input_preserves_small_variation_at_large_offset():
    x = 1e12 + make_rows(200, 2, seed=1).astype(float)
    assert make_estimator("knn").fit(x).predict([[1e12, 1e12], [1e12 + 2, 1e12 - 2]]).tolist() == [
        1,
        -1,
    ]
