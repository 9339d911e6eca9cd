"""Uses a missing detection as evidence that the object is behind an occluder."""

import numpy as np
from scipy.special import ndtri

from oddmill.modalities.video.tracking.footage import HEIGHT, WIDTH
from oddmill.modalities.video.tracking.state_layout import (
    COVARIANCE,
    OBJECT_SIZE,
    POSITION,
    VARIANCE,
    VELOCITY,
    VELOCITY_VARIANCE,
)

_QUANTILES = ndtri((np.arange(9) + 0.5) / 9)
_SIGMA_POINTS = np.reshape(np.meshgrid(_QUANTILES, _QUANTILES), (2, -1)).T / _QUANTILES.std()
_BODY_OFFSETS = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)]) * 0.27
# The probability that the localizer misses a visible object.
_MISS_PROBABILITY = 0.02


def condition_on_occlusion(
    estimates: np.ndarray, is_undetected: np.ndarray, occlusion_mask: np.ndarray
) -> None:
    """Update undetected `estimates` in place to the moments of their part in `occlusion_mask`."""
    for row in np.flatnonzero(is_undetected):
        estimate = estimates[row]
        offsets = _SIGMA_POINTS * np.sqrt(estimate[VARIANCE])
        points = estimate[POSITION] + offsets[:, None] + _BODY_OFFSETS * estimate[OBJECT_SIZE]
        x, y = np.floor(points).astype(int).T
        weights = (
            occlusion_mask[y.clip(0, HEIGHT - 1), x.clip(0, WIDTH - 1)].mean(0) ** 4
            + _MISS_PROBABILITY
        )
        weights /= weights.sum()
        shift = weights @ offsets
        variance_ratio = (weights @ np.square(offsets - shift) / estimate[VARIANCE]).clip(0.5, 1)
        slope = estimate[COVARIANCE] / estimate[VARIANCE]
        estimate[POSITION] += shift
        estimate[VELOCITY] += slope * shift
        estimate[VELOCITY_VARIANCE] -= (1 - variance_ratio) * slope * estimate[COVARIANCE]
        estimate[VARIANCE] *= variance_ratio
        estimate[COVARIANCE] *= variance_ratio
