import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oddmill.errors import SettingsError
from oddmill.modalities.video.adaptive import (
    COARSE_LEVEL,
    FINE_LEVEL,
    MAX_INTERVAL_EXPONENT,
    STILL_LEVEL,
    apply_sampling_levels,
    compute_max_due_interval,
)
from oddmill.modalities.video.decoding.windows import WINDOW_SHAPE
from oddmill.modalities.video.estimators.next_frame import FramePredictor
from oddmill.modalities.video.estimators.sampling_policy import SamplingPolicy
from oddmill.training.model_search import single_threaded_training
from support import raises_code


@pytest.fixture(scope="module")
def windows():
    """A square that moves over a textured background, in the upper half only."""
    rng = np.random.default_rng(0)
    x = np.tile(rng.integers(100, 130, WINDOW_SHAPE[1:], np.uint8), (200, 4, 1, 1))
    for window, (top, left) in zip(x, rng.integers((0, 0), (10, 50), (200, 2)), strict=True):
        for age, frame in enumerate(window):
            frame[top : top + 6, left + 2 * age : left + 2 * age + 6] = 20
    return x


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(0, 3))
def test_cell_uses_only_the_pixels_of_its_level(seed, count):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 256, (count, *WINDOW_SHAPE), np.uint8)
    levels = rng.integers(0, 3, (count, 5, 8))
    level = levels.repeat(4, 1).repeat(4, 2)[:, None]
    means = np.floor(x.reshape(count, 4, 20, 2, 32, 2).mean((3, 5)) + 0.5)
    coarse = np.empty_like(means)
    for row, column in ((1, 1), (0, 2), (3, 0), (2, 3)):
        coarse[:, :, row // 2 :: 2, column // 2 :: 2] = x[:, :, row::4, column::4]
    candidates = [coarse[:, 3:], coarse, means]
    expected = np.select(
        [level == STILL_LEVEL, level == COARSE_LEVEL, level == FINE_LEVEL], candidates
    )
    assert (apply_sampling_levels(x, levels) == expected).all()


@given(st.sampled_from([2, 5, 10, 29.97]), st.integers(1, 99))
def test_due_intervals_are_independent_of_block_boundaries(frame_rate, split_index):
    seconds = np.arange(100) / frame_rate
    due_intervals = compute_max_due_interval(seconds, None)
    assert due_intervals[0] >= MAX_INTERVAL_EXPONENT
    assert (
        compute_max_due_interval(seconds[split_index:], seconds[split_index - 1]).tolist()
        == due_intervals[split_index:].tolist()
    )
    for score_interval in range(1, MAX_INTERVAL_EXPONENT + 1):
        assert (
            np.abs(
                np.diff(seconds[due_intervals >= score_interval]) - 0.1 * 2**score_interval
            ).max()
            <= 1 / frame_rate + 1e-9
        )


def test_policy_samples_moving_cells_and_fewer_at_a_higher_penalty(windows):
    with single_threaded_training():
        low_penalty_plan, high_penalty_plan = (
            SamplingPolicy(penalty=penalty, steps=120).fit(windows).compute_plan(windows)
            for penalty in (1, 30)
        )
    assert (
        low_penalty_plan.uncertainty[:, :2].max((1, 2)).min()
        > low_penalty_plan.uncertainty[:, 3:].max()
    )
    assert (low_penalty_plan.levels[:, 3:] == STILL_LEVEL).all()
    assert (low_penalty_plan.levels[:, :2] > STILL_LEVEL).any((1, 2)).mean() > 0.9
    assert high_penalty_plan.levels.mean() < low_penalty_plan.levels.mean()
    assert high_penalty_plan.score_interval.mean() > low_penalty_plan.score_interval.mean()


@pytest.mark.parametrize("bottleneck", [0, 1])
def test_sudden_change_forces_the_fine_level_and_an_immediate_score(windows, bottleneck):
    with single_threaded_training():
        policy = SamplingPolicy(penalty=100, bottleneck=bottleneck, steps=24).fit(windows)
    assert policy.history_.held_out[-1] < policy.history_.held_out[0]
    altered = windows[:20].copy()
    altered[:, -1, 33:37, 9:13] += 30
    before = policy.compute_plan(windows[:20])
    after = policy.compute_plan(altered)
    assert (after.uncertainty == before.uncertainty).all()
    assert (after.levels[:, 4, 1] == FINE_LEVEL).all() and not after.score_interval.any()
    assert before.score_interval.any()
    with raises_code("invalid_setting", "penalty", -1, error_class=SettingsError):
        SamplingPolicy(penalty=-1).fit(windows)


def test_sparse_nll_equals_dense_nll_when_all_cells_move():
    torch.manual_seed(0)
    predictor = FramePredictor(8, 2, 1)
    x = torch.randint(0, 255, (3, 4, 20, 32), dtype=torch.uint8)
    error, scale = predictor.predict_frame(x)[:2]
    expected = error / scale + (scale / 0.02).log()
    torch.testing.assert_close(predictor.compute_sparse_nll(x), expected, atol=1e-3, rtol=1e-4)
    assert not predictor.compute_sparse_nll(x[:, :1].repeat(1, 4, 1, 1)).any()
