"""Detection of unlabelled anomalies among the training frames."""

import numpy as np
import torch

from oddmill.encoders.estimator import run_in_chunks
from oddmill.modalities.video.estimators.base import GRID_SHAPE, MIN_WINDOWS
from oddmill.modalities.video.estimators.cell_memory import CellMemory
from oddmill.training.contamination import CONTAMINATION_SHARE

_FOLD_COUNT = 4


def detect_video_contamination(
    windows: np.ndarray, block_keys: np.ndarray, is_unlabeled: np.ndarray, seed: int
) -> np.ndarray:
    """Return a mask of the `windows` to exclude from training, a subset of `is_unlabeled`.

    An incident spans many similar frames, which would be each other's nearest neighbors. Each time
    block, identified by `block_keys`, is therefore scored by a model of other blocks.
    """
    unique_keys, block_indices = np.unique(block_keys, return_inverse=True)
    if len(unique_keys) < _FOLD_COUNT or len(windows) < 2 * MIN_WINDOWS or not is_unlabeled.any():
        return np.zeros(len(windows), bool)
    folds = (np.random.default_rng(seed).permutation(len(unique_keys)) % _FOLD_COUNT)[block_indices]
    maps = np.empty((len(windows), *GRID_SHAPE))
    for is_held_out in (folds == fold for fold in range(_FOLD_COUNT)):
        memory = CellMemory(patches=64, seed=seed).fit_module(
            torch.from_numpy(windows[~is_held_out])
        )
        maps[is_held_out] = run_in_chunks(memory, torch.from_numpy(windows[is_held_out])).numpy()
    # Normalize each cell by its 0.9 quantile, which the few anomalies cannot shift.
    cell_baseline = np.quantile(maps, 0.9, axis=0)
    scores = np.sort((maps / (cell_baseline + cell_baseline.mean())).reshape(len(windows), -1))[
        :, -2:
    ].mean(1)
    return is_unlabeled & (scores > np.quantile(scores[is_unlabeled], 1 - CONTAMINATION_SHARE))
