"""The base class of encoders, with the check for representation collapse."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from torch import Tensor, nn

from oddmill.encoders.devices import use_seed
from oddmill.encoders.estimator import BaseTorchEstimator, run_in_chunks
from oddmill.encoders.scaling import Standardizer
from oddmill.encoders.training import Network
from oddmill.errors import TrainingError

_SAMPLE_ROWS = 1_024


class Encoder(TransformerMixin, BaseTorchEstimator):
    """Maps rows to embeddings.

    A subclass implements `network`, and has the parameters `steps`, `batch_size`, `learning_rate`
    and `seed`.
    """

    steps: int

    is_pretrained = True
    allows_rank_one: ClassVar[bool] = False

    def network(self, width: int, anomalies: Tensor) -> Network:
        """Return an untrained network for standardised rows of `width` columns.

        Its `forward` embeds rows, and its `loss` is the pretext task, which may use `anomalies`.
        """
        raise NotImplementedError

    def estimate_cost(self, row_count: int, width: int) -> float:
        return self.steps * (0.0008 + width * 8e-6)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # Embeddings are float32 for any input, as in the exported graph.
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on the rows of `X` that `y` does not mark as anomalies with a 1.

        Raises:
            TrainingError: The rows or labels are insufficient, or training diverged or collapsed.
        """
        normal, anomalies = self._prepare_training_rows(X, y)
        scaler = Standardizer(normal.shape[1]).fit(normal)
        network = self.trained(
            lambda: self.network(normal.shape[1], scaler(anomalies)), scaler(normal)
        )
        self.module_ = nn.Sequential(scaler, network).eval()
        sample = normal[:_SAMPLE_ROWS]
        self.effective_rank_ = self._check_collapse(
            scaler(sample), run_in_chunks(self.module_, sample)
        )
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the float32 embedding of each row of `X`."""
        return self._run_module(X)

    def load_weights(self, weights: dict[str, np.ndarray]) -> Self:
        """Load the `weights` of an encoder with the same parameters, instead of training."""
        width = self.n_features_in_ = len(weights["0.centre"])
        with use_seed(0):
            network = self.network(width, torch.empty(0, width))
        self.origin_ = np.float32(0)
        self.module_ = nn.Sequential(Standardizer(width), network).eval().requires_grad_(False)
        self.module_.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return self

    def _check_collapse(self, rows: Tensor, embeddings: Tensor) -> float:
        """Return the effective rank of `embeddings`, or raise `TrainingError` on collapse."""
        if not embeddings.isfinite().all():
            raise TrainingError("the embeddings are not finite", code="non_finite_embeddings")
        # Rounding noise has full rank, so the standard deviation is checked first.
        if embeddings.std(0).max() <= 1e-4 * embeddings.abs().mean() + 1e-12:
            raise TrainingError(
                "the encoder collapsed: every row has the same embedding", code="encoder_collapsed"
            )
        rank = compute_effective_rank(embeddings)
        attainable_rank = min(embeddings.shape[1], compute_effective_rank(rows[:, :256]))
        if rank < 1.05 and attainable_rank >= 2 and not self.allows_rank_one:
            raise TrainingError(
                f"the encoder collapsed to one dimension: the effective rank is {rank:.2f}",
                code="encoder_collapsed",
            )
        return rank


def compute_effective_rank(embeddings: Tensor) -> float:
    """Return exp(entropy of the normalised singular values) (Roy and Vetterli 2007)."""
    singular_values = torch.linalg.svdvals((embeddings - embeddings.mean(0)).double())
    return (
        torch.special.entr(singular_values / singular_values.sum().clamp(min=1e-30))
        .sum()
        .exp()
        .item()
    )
