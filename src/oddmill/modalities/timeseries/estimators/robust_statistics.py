"""Statistics that ignore missing values and are robust to outliers."""

import torch
from torch import Tensor


def compute_robust_rms(values: Tensor, is_observed: Tensor) -> Tensor:
    """Return the root mean square of the observed `values` along axis 0, with outliers clipped."""
    magnitudes = torch.where(is_observed > 0, values.abs(), torch.nan)
    limit = 3 * torch.where(magnitudes > 0, magnitudes, torch.nan).nanquantile(0.9, 0, keepdim=True)
    return torch.minimum(magnitudes, limit).square().nanmean(0).sqrt().nan_to_num(0)


def compute_winsorized_mean(values: Tensor, is_observed: Tensor) -> Tensor:
    """Return the mean of the observed `values` along axis 0, with outliers clipped."""
    median = torch.where(is_observed > 0, values, torch.nan).nanmedian(0).values.nan_to_num(0)
    limit = 5 * compute_robust_rms(values - median, is_observed)
    residuals = (values - median).clamp(-limit, limit) * is_observed
    return median + residuals.sum(0) / is_observed.sum(0).clamp(min=1)
