"""Synthetic anomalies for time series, injected into the last steps of held-out windows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.streams import Stream
from oddmill.training.synthetic_anomalies import SyntheticAnomalies

_MIN_ANOMALY_STEPS = 4
_MAX_ANOMALY_STEPS = 16
_AFFECTED_COLUMN_FRACTION = 0.15


class AnomalousWindows(NamedTuple):
    """For each synthetic anomaly: its (W, k) values, its family and its source window's index."""

    numbers: np.ndarray
    families: np.ndarray
    source_indices: np.ndarray


class _AnomalyGenerator:
    """Each family maps (m, W, k) `windows` to anomalous ones, from the (m, 1, 1) steps `onset`.

    Magnitudes are multiples of each column's typical change per step, because the standard
    deviation of a drifting column is not informative.
    """

    def __init__(self, source: np.ndarray, rng: np.random.Generator) -> None:
        self.source = source
        self.rng = rng
        self.step_indices = np.arange(source.shape[1])[:, None]
        changes = np.abs(source[:, -1] - source[:, -2])
        nonzero_changes = [column[column > 0] for column in changes.T]
        self.step_change_scale = np.array(
            [np.median(column) / 0.67 if len(column) else 0.0 for column in nonzero_changes]
        )

    def _sample_magnitudes(self, windows: np.ndarray, low: float, high: float) -> np.ndarray:
        shape = (len(windows), 1, len(self.step_change_scale))
        return (
            self.step_change_scale
            * self.rng.uniform(low, high, shape)
            * self.rng.choice([-1, 1], shape)
        )

    def add_spike(self, windows: np.ndarray, onset: np.ndarray) -> np.ndarray:
        """Add an offset to the last step only."""
        is_last_step = self.step_indices == self.step_indices[-1]
        return windows + self._sample_magnitudes(windows, 2, 6) * is_last_step

    def add_level_shift(self, windows: np.ndarray, onset: np.ndarray) -> np.ndarray:
        """Add a constant offset."""
        return windows + self._sample_magnitudes(windows, 1.5, 5)

    def hold_last_value(self, windows: np.ndarray, onset: np.ndarray) -> np.ndarray:
        """Repeat the value before `onset`, as a stuck sensor does."""
        return np.take_along_axis(windows, onset - 1, axis=1)

    def add_noise(self, windows: np.ndarray, onset: np.ndarray) -> np.ndarray:
        """Add Gaussian noise."""
        magnitudes = self._sample_magnitudes(windows, 1, 3)
        return windows + magnitudes * self.rng.standard_normal(windows.shape)

    def break_correlation(self, windows: np.ndarray, onset: np.ndarray) -> np.ndarray:
        """Continue with the changes of a random window, independently of the other columns."""
        donors = self.source[self.rng.integers(len(self.source), size=len(windows))]
        return donors + np.take_along_axis(windows - donors, onset - 1, axis=1)

    def add_ramp(self, windows: np.ndarray, onset: np.ndarray) -> np.ndarray:
        """Add a linear trend whose slope is within the typical change per step."""
        return windows + self._sample_magnitudes(windows, 0.4, 1) * (self.step_indices - onset + 1)

    def inject_anomalies(
        self, family: Callable[..., np.ndarray], source_indices: np.ndarray
    ) -> np.ndarray:
        """Apply `family` to random columns of the last steps of the windows at `source_indices`."""
        windows = self.source[source_indices]
        count, length, width = windows.shape
        # An anomaly needs a preceding step, even at the start of a series.
        first_step = np.isfinite(windows).any(axis=2).argmax(axis=1)
        durations = self.rng.integers(_MIN_ANOMALY_STEPS, _MAX_ANOMALY_STEPS + 1, count)
        onset = np.maximum(length - durations, first_step + 1).clip(max=length - 1)[:, None, None]
        draws = np.where(self.step_change_scale > 0, self.rng.random((count, 1, width)), np.inf)
        column_mask = (draws < _AFFECTED_COLUMN_FRACTION) | (
            draws == draws.min(axis=2, keepdims=True)
        )
        anomalous = family(windows, onset)
        is_finite = np.isfinite(windows) & np.isfinite(anomalous)
        return np.where(column_mask & (self.step_indices >= onset) & is_finite, anomalous, windows)


def make_anomalous_windows(
    source: np.ndarray, count: int, seed: int, for_gate: bool = False
) -> AnomalousWindows:
    """Return up to `count` anomalous windows of each family that applies to the columns.

    Args:
        source: (n, W, k) values. Missing values and padding steps are NaN, and remain so.
        count: The number of windows per family, before unchanged ones are dropped.
        seed: The seed of all random draws.
        for_gate: Adds the family `ramp`, which model selection never uses.
    """
    generator = _AnomalyGenerator(source, np.random.default_rng(seed))
    varying_column_count = int(np.count_nonzero(generator.step_change_scale))
    if not varying_column_count:
        return AnomalousWindows(source[:0], np.empty(0, str), np.empty(0, int))
    # The keys are stored in leaderboards and MLflow metrics.
    families = {
        "spike": generator.add_spike,
        "shift": generator.add_level_shift,
        "freeze": generator.hold_last_value,
        "noise": generator.add_noise,
    }
    if varying_column_count > 1:
        families["relation"] = generator.break_correlation
    if for_gate:
        families["ramp"] = generator.add_ramp
    eligible = np.flatnonzero(np.isfinite(source[:, :-1]).any(axis=(1, 2)))
    source_indices = np.resize(generator.rng.permutation(eligible), len(families) * count)
    pairs = zip(families.values(), source_indices.reshape(len(families), count), strict=True)
    numbers = np.concatenate([generator.inject_anomalies(*pair) for pair in pairs])
    names = np.repeat(list(families), count)
    last_step_changes = np.abs(numbers[:, -1] - source[source_indices, -1])
    is_changed = (last_step_changes > 1e-9 * generator.step_change_scale).any(axis=1)
    return AnomalousWindows(numbers[is_changed], names[is_changed], source_indices[is_changed])


def make_synthetic_anomalies(
    source: FeatureBatch, count: int, seed: int, for_gate: bool = False
) -> SyntheticAnomalies:
    """Return `make_anomalous_windows` as rows of a new stream, with one series per window."""
    stream = source.source_refs.stream
    width = len(source.schema.model_input_schema.numeric_columns)
    positions = stream.get_windows(stream.step).get_row_indices(source.source_refs.positions)
    numbers = np.where(
        positions[..., None] < 0, np.nan, stream.values.numeric_values[positions, :width]
    )
    windows = make_anomalous_windows(numbers, count, seed, for_gate)
    is_present = positions[windows.source_indices] >= 0
    values = stream.values.take(positions[windows.source_indices][is_present])
    values.numeric_values[:, :width] = windows.numbers[is_present]
    last_rows = is_present.sum(axis=1).cumsum() - 1
    return SyntheticAnomalies(
        Stream(values, is_present.nonzero()[0]).take_rows(last_rows),
        windows.families,
        windows.source_indices,
    )
