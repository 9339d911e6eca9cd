"""Adaptive sampling: a policy network selects the resolution and the scoring rate.

The policy reads one pixel in 16. Each cell of a 5 x 8 grid is then sampled at one of three levels,
and a frame that is not due for scoring reuses the score of the previous frame.
"""

from typing import NamedTuple

import numpy as np

from oddmill.inference.onnx_session import OnnxSession
from oddmill.modalities.video.decoding.windows import HEIGHT, LAG_SECONDS, WIDTH

# The levels read one pixel in 4 of the newest frame, one in 4 of all frames, and all pixels.
STILL_LEVEL, COARSE_LEVEL, FINE_LEVEL = range(3)
ADAPTIVE_WINDOW_SHAPE = (len(LAG_SECONDS), HEIGHT // 2, WIDTH // 2)
CELL_PIXELS = 8
# A score interval of k means one score per BASE_INTERVAL_SECONDS * 2**k. 0 scores every frame.
BASE_INTERVAL_SECONDS = 0.1
MAX_INTERVAL_EXPONENT = 3
MAX_INTERVAL_SECONDS = BASE_INTERVAL_SECONDS * 2**MAX_INTERVAL_EXPONENT

_GRID_COLUMNS = WIDTH // CELL_PIXELS
_CELL_COUNT = HEIGHT // CELL_PIXELS * _GRID_COLUMNS


def _compute_sampled_indices(height: int, width: int) -> np.ndarray:
    """Return the flat index of one pixel per 2 x 2 block, covering every row and column.

    On a square lattice, horizontal and vertical edges would alias when the camera shakes.
    """
    rows, columns = np.indices((height // 2, width // 2))
    return (2 * rows + 1 - columns % 2) * width + 2 * columns + (rows + columns + 1) % 2


SAMPLED_PIXEL_INDICES = _compute_sampled_indices(HEIGHT, WIDTH)
_SAMPLED_CELL_INDICES = _compute_sampled_indices(CELL_PIXELS, CELL_PIXELS).ravel()


# The output names of a stored `scout` graph, in the field order of `SamplingPlan`.
PLAN_OUTPUT_NAMES = ("uncertainty", "levels", "pace")


class SamplingPlan(NamedTuple):
    """`uncertainty` and `levels` have shape (n, 5, 8), and `score_interval` has shape (n,)."""

    uncertainty: np.ndarray
    levels: np.ndarray
    score_interval: np.ndarray


def subsample_frames(windows: np.ndarray) -> np.ndarray:
    """Return the policy input (n, 4, 10, 16). Every sampling level includes these pixels."""
    return np.ascontiguousarray(windows[:, :, 1::4, 1::4])


def compute_sampling_plan(policy_session: OnnxSession, windows: np.ndarray) -> SamplingPlan:
    """Run the exported policy on `windows` (n, 4, 40, 64)."""
    outputs = policy_session.run({"glances": subsample_frames(windows)})
    return SamplingPlan(*(outputs[name] for name in PLAN_OUTPUT_NAMES))


def apply_sampling_levels(windows: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Downsample `windows` (n, 4, 40, 64) to (n, 4, 20, 32), reading what `levels` select."""
    sampled = np.empty((len(windows), *ADAPTIVE_WINDOW_SHAPE), np.uint8)
    sampled[:] = (
        windows[:, -1:].reshape(len(windows), 1, HEIGHT * WIDTH).take(SAMPLED_PIXEL_INDICES, 2)
    )
    # Each row of a cell is one machine word, in both the input and the output.
    source = np.ascontiguousarray(windows).view(np.uint64).ravel()
    target = sampled.view(np.uint32).ravel()
    for level in (COARSE_LEVEL, FINE_LEVEL):
        cells = np.flatnonzero(levels == level)
        pixels = source[_compute_word_indices(cells, CELL_PIXELS)].view(np.uint8)
        if level == FINE_LEVEL:
            pair_sums = pixels.reshape(-1, 2, CELL_PIXELS).astype(np.uint16)
            pair_sums = (pair_sums[:, 0] + pair_sums[:, 1]).ravel()
            cell_values = ((pair_sums[::2] + pair_sums[1::2] + 2) >> 2).astype(np.uint8)
        else:
            cell_values = pixels.reshape(-1, CELL_PIXELS**2).take(_SAMPLED_CELL_INDICES, 1).ravel()
        target[_compute_word_indices(cells, CELL_PIXELS // 2)] = cell_values.view(np.uint32)
    return sampled


def _compute_word_indices(cells: np.ndarray, cell_size: int) -> np.ndarray:
    """Return the word indices of the `cell_size` rows of each of `cells`, in all four frames."""
    words_per_frame = _CELL_COUNT * cell_size
    window, cell = np.divmod(cells, _CELL_COUNT)
    first_words = (
        window * len(LAG_SECONDS) * words_per_frame
        + cell // _GRID_COLUMNS * cell_size * _GRID_COLUMNS
        + cell % _GRID_COLUMNS
    )
    offsets = (
        np.arange(len(LAG_SECONDS))[:, None] * words_per_frame
        + np.arange(cell_size) * _GRID_COLUMNS
    )
    return (first_words[:, None] + offsets.ravel()).ravel()


def compute_max_due_interval(seconds: np.ndarray, previous_seconds: float | None) -> np.ndarray:
    """Return, per frame, the largest score interval at which the frame is due for scoring.

    `previous_seconds` is the timestamp of the preceding frame, if there is one. The result depends
    only on timestamps, so it is independent of how a clip is split into blocks.
    """
    times = np.append(-1.0 if previous_seconds is None else previous_seconds, seconds)
    ticks = np.floor(times / BASE_INTERVAL_SECONDS + 1e-3).astype(np.int64)
    changed_bits = ticks[1:] ^ ticks[:-1]
    return np.where(
        changed_bits < 0, MAX_INTERVAL_EXPONENT, np.log2(changed_bits.clip(1)).astype(int)
    )
