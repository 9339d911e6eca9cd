"""Plots the scores, threshold, events and model uncertainty of one clip."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator

from oddmill.io.files import atomic_write

_BLUE = "#2a6fb0"
_GRAY = "#6b7580"
_RED = "#c0392b"
_PLOT_COLUMNS = 1_000
_TICK_SECONDS = np.array([1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1_800, 3_600, 7_200, 21_600])


def draw_timeline(
    path: Path,
    title: str,
    seconds: np.ndarray,
    scores: np.ndarray,
    threshold: float,
    events: np.ndarray,
    uncertainty: np.ndarray | None = None,
) -> None:
    """Write the plot to `path`, in the format of its extension.

    `seconds`, `scores` and `uncertainty` have one value per frame. `events` (n, 2) holds start and
    end times in seconds.
    """
    heights = [3] if uncertainty is None else [3, 1]
    figure = Figure((11, 1 + 0.8 * sum(heights)))
    figure.subplots_adjust(left=0.07, right=0.96, bottom=0.14, top=0.89, hspace=0.1)
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    score_axes = panels[0]
    duration = max(float(seconds[-1] - seconds[0]), 1.0)

    score_axes.plot(*_compute_envelope(seconds, scores), color=_BLUE, linewidth=0.9, label="score")
    score_axes.axhline(threshold, color=_RED, linewidth=1, linestyle="--", label="threshold")
    # A minimum width keeps short events visible.
    score_axes.broken_barh(
        [(start, max(end - start, 2 * duration / _PLOT_COLUMNS)) for start, end in events],
        (0, 1),
        transform=score_axes.get_xaxis_transform(),
        facecolor=_RED,
        alpha=0.18,
        label="1 event" if len(events) == 1 else f"{len(events):,} events",
    )
    score_axes.set_title(title, loc="left", parse_math=False)
    score_axes.set_ylabel("score")
    score_axes.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.98))
    if uncertainty is not None:
        panels[1].plot(*_compute_envelope(seconds, uncertainty), color=_GRAY, linewidth=0.9)
        panels[1].set_ylabel("uncertainty")

    tick_seconds = _TICK_SECONDS[_TICK_SECONDS[:-1].searchsorted(duration / 12)]
    panels[-1].xaxis.set_major_locator(MultipleLocator(float(tick_seconds)))
    panels[-1].xaxis.set_major_formatter(_format_timestamp)
    panels[-1].set(xlim=(seconds[0], seconds[0] + duration), xlabel="time in the clip")
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)


def _compute_envelope(seconds: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce `values` to the minimum and maximum per pixel column, which preserves peaks."""
    if len(values) <= 2 * _PLOT_COLUMNS:
        return seconds, values
    starts = np.arange(_PLOT_COLUMNS) * len(values) // _PLOT_COLUMNS
    extremes = [extreme.reduceat(values, starts) for extreme in (np.minimum, np.maximum)]
    return seconds[starts].repeat(2), np.column_stack(extremes).ravel()


def _format_timestamp(seconds: float, _: Any) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
