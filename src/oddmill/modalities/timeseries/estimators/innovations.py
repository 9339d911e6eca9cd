"""Innovations: the residuals of a linear one-step forecast at each step of a window."""

from typing import NamedTuple

import torch
from scipy.stats import rankdata
from torch import Tensor, nn
from torch.nn import functional

from oddmill.errors import TrainingError
from oddmill.modalities.timeseries.estimators.base import lag_one_step
from oddmill.modalities.timeseries.estimators.robust_statistics import (
    compute_robust_rms,
    compute_winsorized_mean,
)

_MAX_LAGS = 16
_PERIOD_COUNT = 8
# About 17 independent values reach this ratio by chance, which is too few to tell a rare level.
_DRIFT_VARIANCE_RATIO = 0.4
_PERSISTENT_AUTOCORRELATION = 0.95
# In standard deviations. The first value of a drifting column, or the first after a missing value,
# is anomalous only if it is extreme.
_DRIFT_INITIAL_SCALE = 1_000
_MIN_RELATIVE_SCALE = 0.01
_MAX_MAGNITUDE = 1e6


class InnovationOutputs(NamedTuple):
    """Tensors of shape (n, W, c) for the c modelled columns, undefined where not `is_observed`.

    Attributes:
        residual: (value - forecast) / scale, with a standard deviation of about 1.
        forecast: The linear forecast, in the units of the input.
        scale: The standard deviation of its error.
        level: The standardised value.
        signal: The forecast target: the level or, in a persistent column, its first difference.
        is_observed: 1 where the value is neither missing nor padding.
        has_predecessor: 1 where the value and the preceding value are observed.
        has_signal: 1 where `signal` is defined. A persistent column needs a predecessor for that.
    """

    residual: Tensor
    forecast: Tensor
    scale: Tensor
    level: Tensor
    signal: Tensor
    is_observed: Tensor
    has_predecessor: Tensor
    has_signal: Tensor


class Innovations(nn.Module):
    """(n, W, d + 1) -> `InnovationOutputs`, by a lattice autoregression per column (Burg 1975).

    Each stage of the lattice adds one lag to the forecast, so a step with a short history uses an
    earlier stage, and that stage's wider scale.

    Attributes:
        columns: The indices of the modelled columns.
        marks: The indices of the indicator columns, which have two values, such as one-hot
            categories. They are modelled only if no other column varies.
        blanks: The result of `_match_missing_indicators`.
        centre: The robust mean of each modelled column.
        spread: Its robust standard deviation.
        drifting: Whether training did not cover its range, so that only its changes are scored.
        persistent: Whether its first difference is forecast instead of its level.
        smooth: Whether its change is proportional to the elapsed time.
        memory: Its lag-1 autocorrelation.
        first: The scale of a value that has no signal.
        reflections: The reflection coefficients of each stage.
        scales: The residual scale before the first stage, and after each stage.
        tolerance: The magnitude below which a residual is set to zero.
    """

    columns: Tensor
    marks: Tensor
    blanks: Tensor
    centre: Tensor
    spread: Tensor
    drifting: Tensor
    persistent: Tensor
    smooth: Tensor
    memory: Tensor
    first: Tensor
    reflections: Tensor
    scales: Tensor
    tolerance: Tensor

    def __init__(self, x: Tensor) -> None:
        """Fit to the last steps of the windows `x`, which are in time order.

        Raises:
            TrainingError: Every column is constant.
        """
        super().__init__()
        last_step = x[:, -1, :-1]
        minimum = last_step.amin(0)
        maximum = last_step.amax(0)
        is_varying = maximum > minimum
        if not is_varying.any():
            raise TrainingError("every column is constant", code="constant_data")
        is_binary = ((last_step == minimum) | (last_step == maximum)).all(0) & is_varying
        is_continuous = is_varying & ~is_binary
        is_modelled = is_continuous if is_continuous.any() else is_varying
        is_indicator = is_binary & ~is_modelled
        self.register_buffer("columns", is_modelled.nonzero()[:, 0])
        self.register_buffer("marks", is_indicator.nonzero()[:, 0])
        self.register_buffer("blanks", _match_missing_indicators(x, is_indicator, self.columns))
        self.has_missing_values = bool(self.blanks.any())

        values, is_observed = self._select_values(x)
        centre = compute_winsorized_mean(values[:, -1], is_observed[:, -1])
        spread = compute_robust_rms(values[:, -1] - centre, is_observed[:, -1])
        self.register_buffer("centre", centre)
        self.register_buffer("spread", torch.where(spread > 0, spread, 1))
        self._classify_columns(self._standardize_values(values, is_observed), is_observed)
        self._fit_lattice(x[:, -_MAX_LAGS - 2 :])

    def forward(self, x: Tensor) -> InnovationOutputs:
        level, signal, is_observed, has_predecessor, time_scale = self._compute_signals(x)
        has_signal = torch.where(self.persistent, has_predecessor, is_observed)
        has_history = has_signal
        forward_error = signal
        backward_error = signal
        scale = self.scales[0]
        for reflection, stage_scale in zip(self.reflections, self.scales[1:], strict=True):
            has_history = has_history * lag_one_step(has_history)
            forward_error, backward_error = _apply_lattice_stage(
                forward_error, lag_one_step(backward_error), reflection * has_history
            )
            scale = torch.where(has_history > 0, stage_scale, scale)
        # The forecast variance grows with the time since the preceding step.
        elapsed = x[..., -1:].clamp(min=1)
        scale = scale * (1 + self.memory * (elapsed - 1)).sqrt()
        scale = scale * time_scale.clamp(min=1) / time_scale
        residual = torch.where(has_signal > 0, forward_error / scale, level / self.first)
        scale = torch.where(has_signal > 0, scale * time_scale, self.first) * self.spread
        forecast = self.centre + level * self.spread - residual * scale
        # A counter's only residual is rounding error, which grows with its value.
        residual = torch.where(residual.abs() < self.tolerance, 0, residual)
        residual = residual.clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        return InnovationOutputs(
            residual, forecast, scale, level, signal, is_observed, has_predecessor, has_signal
        )

    def _select_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the modelled columns of `x`, and the mask of their observed values."""
        values = x.index_select(2, self.columns)
        is_observed = (x[..., -1:] >= 0).expand_as(values)
        if self.has_missing_values:
            is_observed = is_observed & ((x @ self.blanks == 0) | (values != 0))
        return values, is_observed.float()

    def _standardize_values(self, values: Tensor, is_observed: Tensor) -> Tensor:
        level = (values - self.centre) / self.spread
        return level.clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE) * is_observed

    def _compute_signals(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        values, is_observed = self._select_values(x)
        level = self._standardize_values(values, is_observed)
        has_predecessor = is_observed * lag_one_step(is_observed)
        # Only in a smooth column, such as a position, is the change proportional to elapsed time.
        time_scale = torch.where(self.smooth, x[..., -1:].clamp(min=0.25), 1.0)
        change = (level - lag_one_step(level)) * has_predecessor / time_scale
        signal = torch.where(self.persistent, change, level)
        return level, signal, is_observed, has_predecessor, time_scale

    def _classify_columns(self, level: Tensor, is_observed: Tensor) -> None:
        def compute_rms_change(lag: int) -> Tensor:
            is_pair_observed = is_observed[:, -1] * is_observed[:, -1 - lag]
            return compute_robust_rms(level[:, -1] - level[:, -1 - lag], is_pair_observed)

        autocorrelation = (1 - compute_rms_change(1).square() / 2).clamp(0, 1)
        variance_ratio = _compute_between_period_ratio(level[:, -1], is_observed[:, -1])
        is_drifting = (variance_ratio > _DRIFT_VARIANCE_RATIO) & (autocorrelation > 0.5)
        is_persistent = is_drifting | (autocorrelation > _PERSISTENT_AUTOCORRELATION)
        is_smooth = is_persistent & (compute_rms_change(2) > 1.7 * compute_rms_change(1))
        self.register_buffer("drifting", is_drifting)
        self.register_buffer("persistent", is_persistent)
        self.register_buffer("smooth", is_smooth)
        self.register_buffer("memory", autocorrelation)
        self.register_buffer("first", torch.where(is_drifting, float(_DRIFT_INITIAL_SCALE), 1.0))

    def _fit_lattice(self, x: Tensor) -> None:
        _, signal, is_observed, has_predecessor, _ = self._compute_signals(x)
        has_history = torch.where(self.persistent, has_predecessor, is_observed)
        scale = compute_robust_rms(signal[:, -1], has_history[:, -1])
        scales = [torch.where(scale > 0, scale, 1)]
        min_scale = _MIN_RELATIVE_SCALE * scales[0]
        reflections: list[Tensor] = []
        forward_error = signal
        backward_error = signal
        for _ in range(x.shape[1] - 2):
            has_history = has_history * lag_one_step(has_history)
            backward_error = lag_one_step(backward_error)
            mask = has_history[:, -1]
            limit = 4 * scales[-1]
            forward = forward_error[:, -1].clamp(-limit, limit) * mask
            backward = backward_error[:, -1].clamp(-limit, limit) * mask
            energy = (forward.square() + backward.square()).sum(0).clamp(min=1e-20)
            reflection = 2 * (forward * backward).sum(0) / energy
            # A lag must be statistically significant, and large enough to justify its cost.
            count = mask.sum(0)
            is_significant = (reflection.abs() > (3 / count.sqrt()).clamp(min=0.05)) & (count >= 10)
            reflections.append(reflection * is_significant)
            forward_error, backward_error = _apply_lattice_stage(
                forward_error, backward_error, reflections[-1] * has_history
            )
            stage_scale = compute_robust_rms(forward_error[:, -1], mask).clamp(min=min_scale)
            scales.append(torch.where(is_significant, stage_scale, scales[-1]))
        order = max((lag for lag, stage in enumerate(reflections, 1) if stage.any()), default=1)
        self.register_buffer("reflections", torch.stack(reflections[:order]))
        self.register_buffer("scales", torch.stack(scales[: order + 1]))
        self.register_buffer("tolerance", torch.where(scales[-1] <= min_scale, 3.0, 0.0))


def _apply_lattice_stage(
    forward_error: Tensor, backward_error: Tensor, reflection: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the next stage's forward and backward errors. `backward_error` is already lagged."""
    return forward_error - reflection * backward_error, backward_error - reflection * forward_error


def _match_missing_indicators(x: Tensor, is_indicator: Tensor, columns: Tensor) -> Tensor:
    """Return a (d + 1, c) matrix that is 1 where an indicator marks a column's missing values.

    A missing value is encoded as zero plus its indicator, and would look like a jump to the median.
    """
    is_set = ((x[:, -1, :-1] == 1) & is_indicator).float()
    is_zero = (x[:, -1, columns] == 0).float()
    joint_counts = is_set.T @ is_zero
    set_counts = is_set.sum(0)[:, None]
    is_significant = is_zero.mean(0) ** set_counts < 0.02
    return functional.pad(((joint_counts == set_counts) & is_significant).float(), (0, 0, 0, 1))


def _compute_between_period_ratio(level: Tensor, is_observed: Tensor) -> Tensor:
    """(n, c) in time order -> (c,): the fraction of the rank variance that lies between periods.

    It is near 1 for a trend or a random walk of any length, and near 0 for a mean-reverting column.
    Ranks prevent one anomaly in the training rows from being classified as drift.
    """
    observed = torch.where(is_observed > 0, level, torch.nan)
    ranks = rankdata(observed.numpy(), axis=0, nan_policy="omit")
    centred = (torch.from_numpy(ranks) - (is_observed.sum(0) + 1) / 2).nan_to_num(0)
    periods = zip(
        centred.tensor_split(_PERIOD_COUNT), is_observed.tensor_split(_PERIOD_COUNT), strict=True
    )
    between = sum(period.sum(0).square() / mask.sum(0).clamp(min=1) for period, mask in periods)
    return between / centred.square().sum(0).clamp(min=1e-12)
