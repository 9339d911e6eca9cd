"""Chart geometry, in percent of the plot area, so that one SVG fits every width."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from oddmill.inference.features import SECONDS_PER_DAY
from oddmill.monitoring.rates import AlarmRatePeriod

_BIN_COUNT = 40
_MIN_PERIOD_COUNT = 12
_make_tick_locator = partial(MaxNLocator, steps=[1, 2, 5, 10])


class Axis(NamedTuple):
    """The range of an axis. Each of `ticks` is a position in percent and its label."""

    low: float
    high: float
    ticks: list[tuple[float, str]]

    def to_percent(self, value: float) -> float:
        return round(100 * float(value - self.low) / (self.high - self.low), 2)


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    is_flagged: bool
    title: str


class BarChart(NamedTuple):
    x_axis: Axis
    y_axis: Axis
    bars: list[Bar]


def make_axis(values: Iterable[float], label_format: str = "{:g}", max_intervals: int = 4) -> Axis:
    """Return an axis with round limits that contains all `values`."""
    values = list(values)
    tick_values = _make_tick_locator(max_intervals).tick_values(min(values), max(values))
    axis = Axis(float(tick_values[0]), float(tick_values[-1]), [])
    ticks = [
        (axis.to_percent(value), label_format.format(value) if value else "0")
        for value in np.round(tick_values, 10)
    ]
    return axis._replace(ticks=ticks)


def format_polyline(xs: Sequence[float], ys: Sequence[float], x_axis: Axis, y_axis: Axis) -> str:
    """Return the `points` attribute of an SVG polyline."""
    return " ".join(
        f"{x_axis.to_percent(x)},{100 - y_axis.to_percent(y):.2f}"
        for x, y in zip(xs, ys, strict=True)
    )


def make_alarm_rate_chart(
    periods: list[AlarmRatePeriod], period_seconds: int, budget: float, alarm_factor: float
) -> BarChart:
    """Return one bar per period, flagged if its rate exceeds `alarm_factor` times `budget`."""
    end = periods[-1].start + period_seconds
    start = min(periods[0].start, end - _MIN_PERIOD_COUNT * period_seconds)
    is_daily = period_seconds == SECONDS_PER_DAY
    tick_format = "%b %d" if is_daily else "%H:%M"
    title_format = "%Y-%m-%d" if is_daily else "%Y-%m-%d %H:%M"
    percentages = [100 * period.alarm_count / period.row_count for period in periods]
    x_axis = Axis(start, end, [])
    y_axis = make_axis([0, 150 * budget, *percentages], "{:g}%")
    period_width = x_axis.to_percent(start + period_seconds)
    bars = [
        Bar(
            x_axis.to_percent(period.start + 0.12 * period_seconds),
            0.76 * period_width,
            max(y_axis.to_percent(percentage), 0.8),
            period.alarm_count > alarm_factor * budget * period.row_count,
            f"{_format_utc_time(period.start, title_format)} UTC: {period.alarm_count:,} of"
            f" {period.row_count:,}, from version {', '.join(map(str, period.versions))}",
        )
        for period, percentage in zip(periods, percentages, strict=True)
    ]
    period_count = math.ceil((end - start) / period_seconds)
    tick_stride = period_seconds * math.ceil(period_count / 4)
    ticks = [
        (x_axis.to_percent(seconds + period_seconds / 2), _format_utc_time(seconds, tick_format))
        for seconds in range(end - period_seconds, start - 1, -tick_stride)
    ]
    return BarChart(x_axis._replace(ticks=ticks), y_axis, bars)


def make_score_histogram(scores: np.ndarray, flags: np.ndarray) -> BarChart:
    """The last bin includes all higher scores. The square root scale keeps the tail visible."""
    normal_scores = scores[~flags] if not flags.all() else scores
    upper_limit = min(scores.max(), normal_scores.max() + 0.5 * (np.ptp(normal_scores) or 1))
    low = float(scores.min())
    high = float(max(upper_limit, scores.min() + 1e-3))
    x_axis = Axis(low, high, [])
    # Adding 0 converts -0.0 to 0.0.
    x_ticks = [
        (x_axis.to_percent(value), f"{value + 0:g}")
        for value in np.round(_make_tick_locator(6).tick_values(low, high), 10)
        if low <= value <= high
    ]
    edges = np.linspace(low, high, _BIN_COUNT + 1)
    counts = np.histogram(scores.clip(low, high), edges)[0]
    alarm_counts = np.histogram(scores[flags].clip(low, high), edges)[0]
    max_count = int(counts.max())
    bars = [
        Bar(
            100 * index / _BIN_COUNT,
            88 / _BIN_COUNT,
            round(100 * (count / max_count) ** 0.5, 2),
            is_flagged,
            f"{count:,} {'flagged from' if is_flagged else 'from'} {edges[index]:.3g}",
        )
        for is_flagged, bin_counts in ((False, counts), (True, alarm_counts))
        for index, count in enumerate(bin_counts.tolist())
        if count
    ]
    y_ticks = [
        (100 * (count / max_count) ** 0.5, f"{count:,}")
        for count in sorted({0, max_count // 4, max_count})
    ]
    return BarChart(x_axis._replace(ticks=x_ticks), Axis(0, max_count, y_ticks), bars)


def format_scatter_paths(points: np.ndarray, masks: dict[str, np.ndarray]) -> dict[str, str]:
    """Return an SVG path per mask: zero-length lines, whose round caps are the markers."""
    low = points.min(axis=0)
    span = np.ptp(points, axis=0)
    positions = np.where(span > 0, 3 + 94 * (points - low) / np.where(span > 0, span, 1), 50)
    return {
        name: "".join(f"M{x:.1f} {100 - y:.1f}h0" for x, y in positions[mask].tolist())
        for name, mask in masks.items()
    }


def _format_utc_time(seconds: int, time_format: str) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(time_format)
