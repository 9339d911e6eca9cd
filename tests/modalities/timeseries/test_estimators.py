"""The time series estimators, on streams from known processes."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

from oddmill.detectors.extremes import Extremes
from oddmill.encoders.srnn import DiagonalGaussian
from oddmill.errors import TrainingError
from oddmill.inference.windows import SlidingWindows
from oddmill.modalities.timeseries.estimators.forecast_mixture import ForecastMixture
from oddmill.modalities.timeseries.estimators.innovations import Innovations
from oddmill.modalities.timeseries.estimators.next_step import NextStepDetector
from oddmill.modalities.timeseries.estimators.window_features import WindowFeatures
from oddmill.modalities.timeseries.synthetic_anomalies import make_anomalous_windows
from oddmill.training.model_search import single_threaded_training
from oddmill.training.onnx_export import export_to_onnx
from support import raises_code

CYCLE, AR1, WALK, MISSING, CONSTANT = range(5)


def make_stream(row_count, seed=0):
    """Return a cycle, an AR(1), a random walk with missing values, their indicator, a constant."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((3, row_count))
    is_missing = rng.random(row_count) < 0.03
    cycle = 3 * np.sin(np.arange(row_count) * np.pi / 8) + 0.3 * noise[0]
    walk = np.where(is_missing, 0, 50 + noise[2].cumsum())
    autoregression = signal.lfilter([1], [1, -0.7], noise[1])
    return np.column_stack([cycle, autoregression, walk, is_missing, np.zeros(row_count)])


def make_windows(matrix, length=10**9):
    series, times = np.divmod(np.arange(len(matrix)), length)
    return SlidingWindows(times.astype(float), series, 1.0).gather_inputs(matrix.__getitem__)


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    with single_threaded_training():
        yield


@pytest.fixture(scope="module")
def training_windows():
    return make_windows(make_stream(600))


@pytest.fixture(scope="module")
def srnn(training_windows):
    return NextStepDetector(steps=60).fit(training_windows)


@pytest.fixture(scope="module")
def encoder(training_windows):
    return WindowFeatures().fit(training_windows)


@pytest.fixture(scope="module")
def scorers(training_windows, srnn, encoder):
    detector = Extremes().fit(encoder.transform(training_windows))
    return {
        "srnn": srnn.anomaly_score,
        "features": lambda x: detector.anomaly_score(encoder.transform(x)),
    }


for_each_method = pytest.mark.parametrize("method", ["srnn", "features"])


@for_each_method
@settings(max_examples=10)
@given(split_index=st.integers(1, 79), seed=st.integers(0, 99))
def test_scores_are_causal_and_independent_of_chunking(scorers, method, split_index, seed):
    score = scorers[method]
    matrix = make_stream(80, seed)
    expected = score(make_windows(matrix))
    np.testing.assert_allclose(
        score(make_windows(matrix[:split_index])), expected[:split_index], atol=1e-3
    )
    state = SlidingWindows(
        np.arange(float(split_index)), np.zeros(split_index, int), 1.0
    ).get_state_rows()
    remaining_scores = score(make_windows(np.concatenate([matrix[state], matrix[split_index:]])))[
        len(state) :
    ]
    np.testing.assert_allclose(remaining_scores, expected[split_index:], atol=1e-3)


@for_each_method
def test_series_starts_missing_values_and_a_shifted_random_walk_raise_no_alarms(scorers, method):
    matrix = make_stream(1_200, 1)
    threshold = np.quantile(scorers[method](make_windows(matrix)), 0.99)
    matrix[:, WALK] += 2_000 * (1 - matrix[:, MISSING])
    alarms = scorers[method](make_windows(matrix)) > threshold
    assert alarms.mean() < 0.015
    assert alarms[matrix[:, MISSING] == 1].mean() < 0.1
    assert (scorers[method](make_windows(matrix, length=5)) > threshold).mean() < 0.03


@for_each_method
@pytest.mark.parametrize("column", [CYCLE, AR1, WALK])
def test_extreme_first_step_is_an_alarm(scorers, method, column):
    matrix = make_stream(200, 1)
    threshold = scorers[method](make_windows(matrix)).max()
    matrix[0, column] = 1e9
    assert threshold < scorers[method](make_windows(matrix[:1]))[0] < np.inf


@for_each_method
def test_in_range_value_with_the_wrong_phase_is_an_alarm(scorers, method):
    x = make_windows(make_stream(400, 2))
    peaks = x[36::16].copy()
    peaks[:, -1, CYCLE] *= -1
    assert (scorers[method](peaks) > np.quantile(scorers[method](x), 0.99)).all()


@pytest.mark.parametrize("column", [CYCLE, AR1, WALK])
def test_window_features_detect_a_stuck_sensor(scorers, column):
    x = make_windows(make_stream(400, 2))[32:]
    stuck = x[x[:, -25, MISSING] == 0]
    stuck[:, -24:, column] = stuck[:, -25:-24, column]
    score = scorers["features"]
    assert (score(stuck) > np.quantile(score(x), 0.99)).mean() > 0.9


def test_random_walks_and_trends_drift_but_cycles_and_one_level_shift_do_not():
    rng = np.random.default_rng(0)
    times = np.arange(3_000)
    noise = rng.standard_normal((4, len(times)))
    columns = [
        noise[0].cumsum(),
        times / 400 + noise[1],
        30 * np.sin(times / 50) + noise[2],
        noise[3] + 20 * (times > 2_750),
    ]
    encoder = WindowFeatures().fit(make_windows(np.column_stack(columns)))
    assert encoder.module_.innovations.drifting.tolist() == [True, True, False, False]


def test_lattice_recovers_the_innovations_of_an_autoregression():
    noise = np.random.default_rng(0).standard_normal(3_000)
    x = torch.tensor(make_windows(signal.lfilter([1], [1, -0.9, 0.5], noise)[:, None]))
    outputs = Innovations(x)(x[2:])
    assert np.abs((outputs.residual * outputs.scale)[:, -1, 0].numpy() - noise[2:]).mean() < 0.05


def test_counter_has_zero_features_until_it_skips_a_value():
    centred = (np.arange(50_000.0)[:, None] - 150) / 70
    encoder = WindowFeatures().fit(make_windows(centred[:300]))
    later = make_windows(centred[-40:])
    later[-1, -1, 0] += 1 / 70
    features = np.abs(encoder.transform(later)).max(axis=1)
    assert features[:-1].max() < 1e-3
    assert features[-1] > 10


def test_mixture_matches_scipy():
    mean = np.array([-1.0, 2])
    deviation = np.array([0.1, 3])
    weights = np.array([0.7, 0.3])
    components = DiagonalGaussian(
        torch.tensor(mean)[:, None], torch.tensor(deviation**2).log()[:, None]
    )
    mixture = ForecastMixture(components, torch.tensor(weights))
    reference = stats.norm(mean, deviation)
    loss = mixture.compute_negative_log_likelihood(torch.tensor([0.5]), torch.ones(1))
    assert loss.item() == pytest.approx(-np.log(reference.pdf(0.5) @ weights))
    quantile = mixture.compute_quantile(0.95).item()
    assert reference.cdf(quantile) @ weights == pytest.approx(0.95, abs=1e-4)
    assert mixture.compute_variance().item() == pytest.approx(
        reference.moment(2) @ weights - (mean @ weights) ** 2
    )


def test_forecast_has_nominal_coverage_and_ignores_the_last_step(srnn):
    x = make_windows(make_stream(1_000, 3))[32:]
    x = x[(x[:, -2:, MISSING] == 0).all(1)]
    forecast = srnn.forecast(x)
    observed = x[:, -1, :-1].copy()
    covered = (forecast.low <= observed) & (observed <= forecast.high)
    assert covered[:, :MISSING].mean(0) == pytest.approx([0.9] * 3, abs=0.05)
    assert (observed - forecast.mean)[:, [AR1, WALK]].std(0) == pytest.approx([1, 1], abs=0.12)
    assert forecast.variance[:, [AR1, WALK]].mean(0) == pytest.approx([1, 1], abs=0.3)
    x[:, -1, :-1] = 7
    np.testing.assert_array_equal(np.column_stack(srnn.forecast(x)), np.column_stack(forecast))


def test_likelihood_integrates_to_one_in_input_units():
    x = make_windows(20 * make_stream(200)[:, [WALK]].clip(min=500 / 20))
    detector = NextStepDetector(steps=5).fit(x)
    grid = np.linspace(-3_000, 3_000, 1_501)
    grid_windows = np.repeat(x[-1:], len(grid), axis=0)
    grid_windows[:, -1, 0] += grid
    assert np.exp(detector.compute_log_likelihood(grid_windows)).sum() * 4 == pytest.approx(
        1, abs=0.01
    )


def test_srnn_learns_nonlinear_dynamics():
    logistic_map = [0.3]
    for _ in range(900):
        logistic_map.append(3.99 * logistic_map[-1] * (1 - logistic_map[-1]))
    x = make_windows(np.array(logistic_map)[:, None])
    detector = NextStepDetector(context=3, steps=120).fit(x[:700])
    assert min(detector.history_.held_out) < detector.history_.held_out[0]
    assert (detector.forecast(x[700:]).mean - x[700:, -1, :1]).std() < 0.4 * np.std(logistic_map)


def test_scores_are_deterministic_and_normalized(training_windows):
    first, second = (
        NextStepDetector(steps=4).fit(training_windows).anomaly_score(training_windows)
        for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    assert np.median(first) == pytest.approx(0, abs=1e-3)
    assert 0.7 < np.quantile(first, 0.9) < 1.5


def test_onnx_graphs_match_their_modules_for_any_row_count(training_windows, srnn, encoder):
    x = make_windows(make_stream(90, 4), length=40)
    for module in (srnn.module_, srnn.forecast_, encoder.module_):
        graph = onnxruntime.InferenceSession(
            export_to_onnx(module, "y", x=torch.tensor(training_windows[:3]))
        )
        for rows in (x, x[50:51]):
            expected = module(torch.tensor(rows))
            np.testing.assert_allclose(graph.run(None, {"x": rows})[0], expected, 1e-3, 1e-3)


@pytest.mark.parametrize(
    "method", [WindowFeatures(), NextStepDetector(steps=3)], ids=["features", "srnn"]
)
@pytest.mark.parametrize(
    "case", ["20 rows", "pairs", "wide", "indicators only", "counter", "one change", "huge"]
)
def test_degenerate_streams_give_finite_outputs(method, case):
    rng = np.random.default_rng(0)
    x = {
        "20 rows": make_windows(make_stream(20)),
        "pairs": make_windows(make_stream(60), length=2),
        "wide": make_windows(np.tile(rng.standard_normal((30, 20)), 2)),
        "indicators only": make_windows(np.eye(3)[np.arange(60) % 3]),
        "counter": make_windows(np.arange(60.0)[:, None]),
        "one change": make_windows(np.repeat([[0.0], [5]], [59, 1], axis=0)),
        "huge": make_windows(np.where(rng.random((60, 2)) < 0.05, 1e9, rng.random((60, 2)))),
    }[case]
    new_windows = make_windows(1e3 * rng.standard_normal((40, x.shape[2] - 1)))
    assert method.fit(x).module_(torch.tensor(np.concatenate([x, new_windows]))).isfinite().all()


@pytest.mark.parametrize("method", [WindowFeatures(), NextStepDetector()], ids=["features", "srnn"])
def test_fit_rejects_single_row_series_and_constant_columns(method):
    with raises_code("too_few_rows", 10, "got 0", error_class=TrainingError):
        method.fit(make_windows(make_stream(50), length=1))
    with raises_code("constant_data", error_class=TrainingError):
        method.fit(make_windows(np.ones((50, 2))))


@settings(max_examples=15)
@given(seed=st.integers(0, 999), length=st.sampled_from([3, 20, 200]))
def test_synthetic_anomalies_change_the_last_step_and_preserve_missing_values_and_early_steps(
    seed, length
):
    x = make_windows(make_stream(200, seed), length)
    source = np.where(x[..., -1:] < 0, np.nan, x[..., [CYCLE, AR1, WALK, CONSTANT]].astype(float))
    source[source[..., WALK] == 0, WALK] = np.nan
    source_copy = source.copy()
    numbers, families, source_indices = make_anomalous_windows(source, 20, seed, for_gate=True)
    before = source[source_indices]
    np.testing.assert_array_equal(source, source_copy)
    np.testing.assert_array_equal(np.isnan(numbers), np.isnan(before))
    np.testing.assert_array_equal(numbers[:, :16], before[:, :16])
    np.testing.assert_array_equal(numbers[..., -1], before[..., -1])
    assert (np.abs(numbers - before)[:, -1] > 0).any(axis=1).all()
    assert set(families) - set(make_anomalous_windows(source, 20, seed).families) == {"ramp"}


def test_no_synthetic_anomalies_without_varying_columns():
    for source in (np.ones((9, 32, 2)), np.ones((9, 32, 0))):
        assert not len(make_anomalous_windows(source, 20, 0).source_indices)
