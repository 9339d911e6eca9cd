"""A detector on the prediction error of the next-frame encoder."""

from typing import Any, Self

from torch import Tensor, nn

from oddmill.encoders.estimator import run_in_chunks
from oddmill.modalities.video.estimators.anomaly_map import AnomalyMapDetector, subsample_windows
from oddmill.modalities.video.estimators.next_frame import NextFrame


class FramePredictionError(AnomalyMapDetector):
    """Scores the cells with the highest predictive negative log likelihood.

    It detects unusual motion, but not stationary objects.
    """

    requires_encoder = "next-frame"

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def fit(self, X: Any, y: Any = None, encoder: NextFrame | None = None) -> Self:
        """Fit on the windows `X`, not on embeddings. Without a fitted `encoder`, train one."""
        self.encoder_ = encoder or NextFrame(seed=self.seed).fit(X, y)
        return super().fit(X, y)

    def fit_module(self, x: Tensor) -> nn.Module:
        return self.encoder_.surprise_

    def score_out_of_sample(self, core: nn.Module, x: Tensor) -> Tensor:
        """Return in-sample maps, because the network is too small to memorize frames."""
        return run_in_chunks(core, subsample_windows(x))
