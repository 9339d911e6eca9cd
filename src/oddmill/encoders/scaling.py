"""Column scaling, and the penalty for values far outside the training range."""

from typing import Self

import torch
from torch import Tensor, nn

_MAX_MAGNITUDE = 1e6


def apply_signed_log(values: Tensor) -> Tensor:
    """Return sign(v) log(1 + |v|), which is linear near zero and logarithmic far from it."""
    return values.sign() * (1 + values.abs()).log()


class Standardizer(nn.Module):
    """(n, d) -> (n, d). A column that is constant in training becomes zero."""

    centre: Tensor
    gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))

    def fit(self, x: Tensor, range_exponent: float = 0.0) -> Self:
        """Fit to the rows `x`.

        The scale is the standard deviation if `range_exponent` is 0, a fifth of the range if it is
        1, and their weighted geometric mean in between.
        """
        x = x.double()
        span = x.amax(0) - x.amin(0)
        scale = x.std(0, correction=0) ** (1 - range_exponent) * (span / 5) ** range_exponent
        self.centre.copy_(x.mean(0))
        self.gain.copy_(torch.where(span > 0, 1 / scale.clamp(min=1e-20), 0))
        return self

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.centre) * self.gain).clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)


class TailCompressor(nn.Module):
    """(n, d) -> (n, d): a signed logarithm around each column's median in `x`.

    Without it, standardising a heavy-tailed column would make its typical values nearly equal.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        centre = x.median(0).values
        median_deviation = (
            torch.where(x != centre, (x - centre).abs(), torch.nan).nanmedian(0).values
        )
        self.register_buffer("centre", centre)
        self.register_buffer("gain", 1 / (3 * median_deviation.nan_to_num(1.0).clamp(min=1e-20)))

    def forward(self, x: Tensor) -> Tensor:
        return apply_signed_log((x - self.centre) * self.gain)


class OutOfRangePenalty(nn.Module):
    """(n, d) -> (n,): a penalty for values far outside their range in `x`.

    It is zero unless the excess is larger than the width of the range, as any change to a constant
    column is. Trees and normalised networks do not detect such values.
    """

    middle: Tensor
    reach: Tensor
    gain: Tensor

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        low = x.amin(0)
        high = x.amax(0)
        span = high - low
        # If many rows are the only one to deviate in some column, new rows will often do so too.
        is_deviating = x != x.median(0).values
        sole_deviation_count = is_deviating[:, is_deviating.sum(0) == 1].any(1).sum().item()
        self.weight = 3 / (1 + 100 * max(sole_deviation_count - 1, 0) / len(x))
        self.register_buffer("middle", low + span / 2)
        self.register_buffer("reach", 1.5 * span + 1e-6 * low.abs())
        self.register_buffer("gain", 1 / torch.where(span > 0, span.clamp(min=1e-20), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        excess = ((x - self.middle).abs() - self.reach).clamp(0.0, 1e12)
        return self.weight * (1 + (excess * self.gain).sum(-1)).log()
