"""Synthetic anomalies, generated from held-out video windows."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.modalities.video.inputs import load_frame_windows
from oddmill.training.synthetic_anomalies import SyntheticAnomalies

# A synthetic anomaly must differ from its parent window by at least this much.
_MIN_GRAY_LEVEL_CHANGE = 12
_MIN_CHANGED_PIXELS = 8


@dataclass(frozen=True)
class SyntheticWindows:
    """Per synthetic anomaly: its window, its family, and the index of its parent window."""

    windows: np.ndarray
    families: np.ndarray
    parents: np.ndarray


class _AnomalyGenerator:
    """Each public method maps one float window (k, h, w), newest frame last, to an anomaly."""

    def __init__(self, source: np.ndarray, rng: np.random.Generator) -> None:
        self.source = source
        self.rng = rng
        self.frame_size = np.array(source.shape[2:])
        self.ages = np.arange(source.shape[1])[::-1]

    def _draw_ellipse_mask(self, speed: float) -> np.ndarray:
        """Return the mask (k, h, w), in 0..1, of an ellipse that moves `speed` pixels per frame."""
        radii = self.rng.uniform(0.05, 0.18, 2) * self.frame_size[0]
        heading = self.rng.uniform(0, 2 * np.pi)
        step = speed * np.array([np.sin(heading), np.cos(heading)])
        centers = self.rng.uniform(0.1, 0.9, 2) * self.frame_size - self.ages[:, None] * step
        offsets = np.indices(self.source.shape[2:]) - centers[:, :, None, None]
        normalized_distance = np.linalg.norm(offsets / radii[:, None, None], axis=1)
        return (0.5 + (1 - normalized_distance) * radii.min()).clip(0, 1)

    def _add_object(self, window: np.ndarray, speed: float) -> np.ndarray:
        mask = self._draw_ellipse_mask(speed)
        # Stay within the intensity range of the scene, so that brightness alone is no signal.
        gray_level = self.rng.uniform(*np.quantile(window[-1], [0.01, 0.99]))
        return window + mask * (gray_level - window)

    def add_static_object(self, window: np.ndarray) -> np.ndarray:
        """Insert a stationary object."""
        return self._add_object(window, 0)

    def add_moving_object(self, window: np.ndarray) -> np.ndarray:
        """Insert a moving object."""
        return self._add_object(window, self.rng.uniform(1, 6))

    def add_temporal_jump(self, window: np.ndarray) -> np.ndarray:
        """Replace all frames but the newest with those of a random window."""
        return np.concatenate([self.source[self.rng.integers(len(self.source)), :-1], window[-1:]])

    def shift_camera(self, window: np.ndarray) -> np.ndarray:
        """Translate all frames by a few pixels."""
        shift = self.rng.uniform(0.5, 2.5, 2) * self.rng.choice([-1, 1], 2)
        return ndimage.shift(window, (0, *shift), order=1, mode="nearest")

    def displace_patch(self, window: np.ndarray) -> np.ndarray:
        """Copy a patch of the scene, including its motion, to another position."""
        shift = (self.rng.uniform(0.2, 0.8, 2) * self.frame_size).astype(int)
        return window + self._draw_ellipse_mask(0) * (
            np.roll(window, tuple(shift), (1, 2)) - window
        )


def make_synthetic_windows(
    source: np.ndarray, count: int, seed: int, for_gate: bool = False
) -> SyntheticWindows:
    """Generate up to `count` anomalies per family from the uint8 windows `source` (n, k, h, w).

    Anomalies that barely differ from their parents are dropped. `for_gate` adds a family that model
    selection never uses.
    """
    generator = _AnomalyGenerator(source, np.random.default_rng(seed))
    # The keys are stored in leaderboards and MLflow metrics.
    families = {
        "still": generator.add_static_object,
        "mover": generator.add_moving_object,
        "jump": generator.add_temporal_jump,
        "turned": generator.shift_camera,
    }
    if for_gate:
        families["misplaced"] = generator.displace_patch
    names = np.repeat(list(families), count if len(source) else 0)
    parents = np.resize(generator.rng.permutation(len(source)), len(names))
    windows = np.array(source[parents])
    is_visible = np.zeros(len(parents), bool)
    for index, name in enumerate(names):
        parent = windows[index].astype(np.float32)
        windows[index] = families[name](parent).round().clip(0, 255)
        is_changed = np.abs(windows[index] - parent) >= _MIN_GRAY_LEVEL_CHANGE
        is_visible[index] = is_changed.sum((1, 2)).max() >= _MIN_CHANGED_PIXELS
    return SyntheticWindows(windows[is_visible], names[is_visible], parents[is_visible])


def make_synthetic_anomalies(
    source: FeatureBatch, count: int, seed: int, for_gate: bool = False
) -> SyntheticAnomalies:
    """Apply `make_synthetic_windows` to the frames of `source`."""
    synthetic = make_synthetic_windows(load_frame_windows(source), count, seed, for_gate)
    values = replace(source.take(synthetic.parents), source_refs=synthetic.windows)
    return SyntheticAnomalies(values, synthetic.families, synthetic.parents)
