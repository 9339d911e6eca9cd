"""A detector that is dominated by the most extreme columns of a row."""

from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.search import sample_rows

_MAX_TAIL_QUANTILE = 3.0


class Extremes(Detector):
    """The 4-norm of the standardised row.

    In a Euclidean distance, the noise of many normal columns would mask one anomalous column.
    """

    def estimate_cost(self, row_count: int, width: int) -> float:
        return 0.01 + width * 2e-4

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        # A heavy-tailed column or a rare indicator would otherwise dominate the top scores.
        tail_quantile = sample_rows(x, 4_096, 0).abs().quantile(0.995, 0, interpolation="lower")
        return _LogFourNorm(_MAX_TAIL_QUANTILE / tail_quantile.clamp(min=_MAX_TAIL_QUANTILE))


class _LogFourNorm(nn.Module):
    gain: Tensor

    def __init__(self, gain: Tensor) -> None:
        super().__init__()
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor) -> Tensor:
        return ((x * self.gain).square().square().sum(1) + 0.01).log() / 4
