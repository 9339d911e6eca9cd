import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddmill.inference.windows import (
    MAX_GAP_STEPS,
    SlidingWindows,
    compute_median_step,
    detect_autocorrelation,
)

WINDOW_LENGTH = 4
streams = st.lists(
    st.tuples(st.sampled_from([0, 0.5, 1, 1, 1, 2, 10, 11]), st.integers(0, 2)), max_size=40
)


def make_columns(stream):
    intervals, series = np.array(stream, float).reshape(-1, 2).T
    return intervals.cumsum(), series.astype(int)


def compute_reference_window(times, series, row):
    earlier_rows = [i for i in range(len(times)) if series[i] == series[row]]
    earlier_rows = sorted(
        (i for i in earlier_rows if (times[i], i) < (times[row], row)), key=times.__getitem__
    )
    window = [row]
    while (
        earlier_rows
        and len(window) < WINDOW_LENGTH
        and times[window[0]] - times[earlier_rows[-1]] <= MAX_GAP_STEPS
    ):
        window.insert(0, earlier_rows.pop())
    padding = [-1] * (WINDOW_LENGTH - len(window))
    return padding + window, [*padding, 0, *np.diff(times[window])]


@given(streams, st.integers(0, 99))
def test_windows_of_shuffled_rows_match_reference(stream, seed):
    order = np.random.default_rng(seed).permutation(len(stream))
    times, series = (column[order] for column in make_columns(stream))
    windows = SlidingWindows(times, series, 1.0, WINDOW_LENGTH)
    actual = list(
        zip(windows.get_row_indices().tolist(), windows.get_elapsed_steps().tolist(), strict=True)
    )
    assert actual == [compute_reference_window(times, series, row) for row in range(len(stream))]


@given(streams, st.integers(1, 9))
def test_chunked_stream_has_same_windows_as_whole_stream(stream, chunk_size):
    times, series = make_columns(stream)
    matrix = np.arange(1.0, len(stream) + 1)[:, None]
    expected = SlidingWindows(times, series, 1.0, WINDOW_LENGTH).gather_inputs(matrix.__getitem__)
    state = np.empty(0, int)
    for start in range(0, len(stream), chunk_size):
        rows = np.concatenate([state, np.arange(len(stream))[start : start + chunk_size]])
        windows = SlidingWindows(times[rows], series[rows], 1.0, WINDOW_LENGTH)
        actual = windows.gather_inputs(matrix[rows].__getitem__, slice(len(state), None))
        np.testing.assert_array_equal(actual, expected[start : start + chunk_size])
        state = rows[windows.get_state_rows()]
        assert np.bincount(series[state]).max() < WINDOW_LENGTH


def test_padding_is_zero_and_row_without_time_has_no_history():
    windows = SlidingWindows(np.array([20, np.nan, 0, np.nan]), np.zeros(4, int), 10.0, 3)
    inputs = windows.gather_inputs(np.array([[1.0], [2], [3], [4]]).__getitem__)
    assert inputs.dtype == np.float32
    assert inputs[0].tolist() == [[0, -1], [3, 0], [1, 2]]
    assert inputs[3].tolist() == [[0, -1], [0, -1], [4, 0]]
    assert windows.get_state_rows().tolist() == [2, 0]


def test_median_step_ignores_duplicates_gaps_and_other_series():
    times = np.array([0, 0, 0, 0, 10, 20, 30, 900, 1, 11, 21.0])
    assert compute_median_step(times, np.repeat([0, 1], [8, 3])) == 10
    assert compute_median_step(times, np.arange(11)) == 1
    with pytest.raises(ValueError, match="positive"):
        SlidingWindows(times, np.arange(11), 0.0)


@pytest.mark.parametrize("length", [2, 3, 10, 600])
@pytest.mark.parametrize("seed", range(5))
def test_no_autocorrelation_in_independent_rows_with_series_offsets(length, seed):
    rng = np.random.default_rng(seed)
    series, times = np.divmod(np.arange(600), length)
    columns = {
        "level": rng.normal(0, 10, 600)[series] + rng.standard_normal(600),
        "heavy": rng.standard_cauchy(600),
        "rare": (rng.random(600) < 0.01).astype(float),
        "sparse": np.where(rng.random(600) < 0.5, np.nan, rng.random(600)),
        "constant": np.ones(600),
        "missing": np.full(600, np.nan),
    }
    is_autocorrelated, reason = detect_autocorrelation(times.astype(float), series, columns)
    assert not is_autocorrelated, reason


def test_no_autocorrelation_in_rows_sorted_within_equal_times():
    values = np.sort(np.random.default_rng(0).random((40, 30))).ravel()
    assert not detect_autocorrelation(
        np.arange(1200) // 30 * 1.0, np.zeros(1200, int), {"a": values}
    )[0]


@pytest.mark.parametrize("length", [10, 600])
@pytest.mark.parametrize("signal", ["walk", "cycle of four"])
def test_autocorrelation_in_shuffled_stream_is_reported_with_column(signal, length):
    rng = np.random.default_rng(0)
    rows = rng.permutation(600)
    series, times = np.divmod(rows, length)
    noise = rng.standard_normal(600)
    flow = noise.cumsum() if signal == "walk" else noise + 3 * np.sin(np.arange(600) * np.pi / 2)
    columns = {"other": rng.random(600), "flow": flow[rows]}
    is_autocorrelated, reason = detect_autocorrelation(times.astype(float), series, columns)
    assert is_autocorrelated
    assert reason.startswith("'flow'")


def test_too_few_rows_are_reported_with_count():
    is_autocorrelated, reason = detect_autocorrelation(
        np.arange(5.0), np.zeros(5, int), {"a": np.arange(5.0)}
    )
    assert not is_autocorrelated
    assert "4 rows" in reason
