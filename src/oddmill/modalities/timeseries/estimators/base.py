"""The base class of estimators whose input is windows of a time series."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from oddmill.encoders.estimator import BaseTorchEstimator, run_in_chunks
from oddmill.errors import TrainingError

_MAX_TRAINING_CELLS = 8_000_000


class BaseWindowEstimator(BaseTorchEstimator):
    """Takes (n, W, d + 1) windows. `fit` needs them in time order, to detect drifting columns."""

    accepts_lazy_input = True

    def _sample_training_windows(self, X: Any, y: Any) -> Tensor:
        """Return the windows that are not labelled anomalous, subsampled to bound memory."""
        shape = (len(X), *np.shape(X[:1])[1:])
        if len(shape) != 3 or shape[1] < 4 or shape[2] < 2:
            raise TrainingError(
                f"X must contain windows of at least 4 steps, got shape {shape}",
                code="invalid_shape",
            )
        rows = np.arange(len(X)) if y is None else np.flatnonzero(np.asarray(y) != 1)
        max_rows = max(_MAX_TRAINING_CELLS // (shape[1] * shape[2]), 256)
        if len(rows) > max_rows:
            # A fixed stride could alias with a cycle, or with the interleaving of series.
            rng = np.random.default_rng(0)
            rows = rows[np.sort(rng.choice(len(rows), max_rows, replace=False))]
        x = torch.tensor(np.asarray(X[rows]), dtype=torch.float32)
        linked_count = int((x[:, -2, -1] >= 0).sum())
        if linked_count < 10:
            raise TrainingError(
                f"at least 10 rows must have a preceding row, got {linked_count}",
                code="too_few_rows",
            )
        return x

    def _run_module(self, X: Any, attribute: str = "module_") -> np.ndarray:
        check_is_fitted(self, attribute)
        return run_in_chunks(getattr(self, attribute), torch.tensor(X, dtype=torch.float32)).numpy()


def lag_one_step(steps: Tensor) -> Tensor:
    """Shift (n, W, c) `steps` forward by one step. The first step becomes zero."""
    return torch.cat([torch.zeros_like(steps[:, :1]), steps[:, :-1]], 1)
