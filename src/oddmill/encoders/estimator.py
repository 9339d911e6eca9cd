"""The scikit-learn base class of the encoders and detectors that are torch modules."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from oddmill.encoders.tags import TaggedEstimator
from oddmill.encoders.training import LossHistory, Network, train_network
from oddmill.errors import TrainingError
from oddmill.inference.onnx_session import get_chunk_row_count


class BaseTorchEstimator(TaggedEstimator):
    """After `fit`, `module_` holds the complete computation, and is exported to ONNX.

    In `y`, 1 marks a known anomaly. Any other value means normal or unknown.
    """

    module_: nn.Module
    history_: LossHistory

    def estimate_cost(self, row_count: int, width: int) -> float:
        """Return the estimated seconds to fit and evaluate on one core, for `training.budget`."""
        return 0.1

    def trained[N: Network](self, build: Callable[[], N], x: Tensor, **options: int) -> N:
        """Train the network that `build` returns on `x`, and record `history_`.

        `train_network` receives `options`, and this estimator's `steps`, `batch_size`,
        `learning_rate` and `seed`.
        """
        names = ("steps", "batch_size", "learning_rate", "seed")
        parameters = {name: getattr(self, name) for name in names}
        network, self.history_ = train_network(build, x, **parameters | options)
        return network

    def get_scoring_module(self) -> nn.Module:
        """Return the fitted module that an ensemble uses."""
        return self.module_

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return the state dictionary of `module_` as NumPy arrays."""
        return {name: tensor.numpy() for name, tensor in self.module_.state_dict().items()}

    def _prepare_training_rows(self, X: Any, y: Any) -> tuple[Tensor, Tensor]:
        """Validate `X`, and return the rows presumed normal and the known anomalies."""
        X = validate_data(self, X, dtype=[np.float64, np.float32], ensure_min_samples=2)
        # float32 would lose the variation of a column such as 1e9 + noise.
        self.origin_ = np.median(X, axis=0) if X.dtype == np.float64 else np.float32(0)
        return self._split_by_label(torch.tensor(X - self.origin_, dtype=torch.float32), y)

    def _split_by_label(self, x: Tensor, y: Any) -> tuple[Tensor, Tensor]:
        is_anomalous = torch.tensor(np.zeros(len(x), bool) if y is None else np.asarray(y) == 1)
        if self.needs_labels and not is_anomalous.any():
            raise TrainingError(
                f"{type(self).__name__} requires at least one row labelled as an anomaly",
                code="missing_labels",
            )
        if (~is_anomalous).sum() < 2:
            raise TrainingError(
                f"{type(self).__name__} requires at least 2 rows not labelled as anomalies",
                code="too_few_rows",
            )
        return x[~is_anomalous], x[is_anomalous]

    def _run_module(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "module_")
        X = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        return run_in_chunks(
            self.module_, torch.tensor(X - self.origin_, dtype=torch.float32)
        ).numpy()


def split_into_chunks(x: Tensor) -> tuple[Tensor, ...]:
    """Split the rows of `x` into chunks of the size that the scorer uses."""
    return x.split(get_chunk_row_count(x.shape))


@torch.no_grad()
def run_in_chunks(module: nn.Module, x: Tensor) -> Tensor:
    """Apply `module` to `x` chunk by chunk, without gradients."""
    return torch.cat([module(chunk) for chunk in split_into_chunks(x)])
