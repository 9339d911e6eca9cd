"""The plots of a training run: leaderboard, score distributions and loss curves."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from oddmill.training.model_search import Trial
from oddmill.training.report import Leaderboard

_BLUE = "#2a6fb0"
_ORANGE = "#e08a1e"
_GREY = "#9aa3ad"
_RED = "#c0392b"


def draw_plots(
    output_directory: Path,
    leaderboard: Leaderboard,
    trial: Trial,
    is_anomalous: np.ndarray,
    encoder_reports: dict[str, Any],
) -> None:
    """Write the plots to `output_directory` as PNG files.

    Args:
        trial: The trial of the winner.
        is_anomalous: Which of its held-out rows are labelled as anomalies.
        encoder_reports: The pretraining report of each encoder, by name.
    """
    figures = {
        "leaderboard": _plot_leaderboard(leaderboard),
        "scores": _plot_scores(leaderboard.winner, trial, is_anomalous),
    }
    if reports := {name: report for name, report in encoder_reports.items() if "history" in report}:
        figures["losses"] = _plot_losses(reports)
    for name, figure in figures.items():
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(output_directory / f"{name}.png", dpi=100, metadata={"Software": None})


def _plot_leaderboard(leaderboard: Leaderboard) -> Figure:
    results = leaderboard.get_displayed_results()[::-1]
    aurocs = [
        100 * (result.probes if result.labels is None else result.labels) for result in results
    ]
    height = 1.1 + 0.26 * len(results)
    figure = Figure((8, height))
    figure.subplots_adjust(left=0.36, right=0.93, bottom=0.6 / height, top=1 - 0.4 / height)
    axes = figure.subplots()
    colours = [_BLUE if result.name == leaderboard.winner else _GREY for result in results]
    axes.scatter(aurocs, [result.name for result in results], c=colours, zorder=2)
    axes.grid(axis="y", alpha=0.25)
    axes.set(xlabel=f"AUROC on {leaderboard.basis}", title="Candidates (selected in blue)")
    return figure


def _plot_scores(winner: str, trial: Trial, is_anomalous: np.ndarray) -> Figure:
    figure = Figure((8, 3.6))
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.15)
    axes = figure.subplots()
    groups = {
        "held out": (trial.held_out_scores[~is_anomalous], _BLUE),
        "synthetic anomalies": (trial.synthetic_scores, _ORANGE),
        "known anomalies": (trial.held_out_scores[is_anomalous], _RED),
    }
    all_scores = np.concatenate([trial.held_out_scores, trial.synthetic_scores])
    edges = np.linspace(
        all_scores.min(), max(np.quantile(all_scores, 0.98), all_scores.min() + 1e-3), 41
    )
    for label, (scores, colour) in groups.items():
        if len(scores):
            percentages = 100 * np.histogram(scores.clip(max=edges[-1]), edges)[0] / len(scores)
            axes.stairs(
                percentages,
                edges,
                fill=True,
                alpha=0.5,
                color=colour,
                label=f"{label} ({len(scores):,})",
            )
    axes.legend(frameon=False, loc="upper center")
    axes.set(
        xlabel="score (the last bin holds all higher ones)",
        ylabel="% of group",
        title=f"Scores of {winner}",
    )
    return figure


def _plot_losses(reports: dict[str, Any]) -> Figure:
    figure = Figure((4 * len(reports), 3.2))
    figure.subplots_adjust(left=0.17 / len(reports), right=0.98, bottom=0.16, wspace=0.22)
    panels = figure.subplots(1, len(reports), squeeze=False)[0]
    for axes, (name, report) in zip(panels, reports.items(), strict=True):
        history = report["history"]
        axes.plot(history["steps"], history["training"], color=_GREY, label="training rows")
        axes.plot(history["steps"], history["held_out"], color=_BLUE, label="held-out rows")
        axes.set(xlabel="step", title=f"{name} (effective rank {report['effective_rank']:.1f})")
    panels[0].set_ylabel("pretext loss")
    panels[0].legend(frameon=False, loc="upper right")
    return figure
