"""The default ensemble of a table that has labelled anomalies."""

import torch
from torch import Tensor, nn

from oddmill.encoders.estimator import run_in_chunks

_MAX_FIT_ROWS = 2_048
_NOVELTY_QUANTILE = 0.995
_NOVELTY_GAIN = 2.0


class LabelAwareEnsemble(nn.Module):
    """(n, d) -> (n,): a label-aware score, plus the weighted label-free score.

    That weight is too small to flag an anomaly of a new type. So a row with an extreme label-free
    score is also raised to just above the alarm level, and no further: labelled types still rank
    first.

    Args:
        label_aware: The weighted sum of the members that learn from labels.
        label_free: The default ensemble as it would be without labels.
        label_free_weight: The weight of `label_free`.
        x: Training rows that are not labelled as anomalies, which set both levels.
    """

    def __init__(
        self, label_aware: nn.Module, label_free: nn.Module, label_free_weight: float, x: Tensor
    ) -> None:
        super().__init__()
        self.label_aware = label_aware
        self.label_free = label_free
        self.label_free_weight = label_free_weight
        x = x[:: len(x) // _MAX_FIT_ROWS + 1]
        novelty = run_in_chunks(label_free, x)
        self.novelty_level = novelty.quantile(_NOVELTY_QUANTILE).item()
        scores = run_in_chunks(label_aware, x) + label_free_weight * novelty
        self.alarm_level = scores.quantile(0.99).item() + 1

    def compute_scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the score, and the label-free score."""
        novelty = self.label_free(x)
        score = self.label_aware(x) + self.label_free_weight * novelty
        increase = _NOVELTY_GAIN * (novelty - self.novelty_level).relu()
        return score + torch.minimum(increase, (self.alarm_level - score).relu()), novelty

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_scores(x)[0]


class DualScoreModule(nn.Module):
    """(n, d) -> two of (n,): the score and the label-free score, with the out-of-range term."""

    def __init__(self, ensemble: LabelAwareEnsemble, out_of_range: nn.Module) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.out_of_range = out_of_range

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        score, novelty = self.ensemble.compute_scores(x)
        out_of_range = self.out_of_range(x)
        return score + out_of_range, novelty + out_of_range
