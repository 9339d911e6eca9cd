"""Evaluate: rank the candidates, and build a calibrated scorer from the winner."""

import logging
import textwrap

from oddmill.io.files import recreate_directory
from oddmill.pipeline.artifacts import save_model_artifact
from oddmill.pipeline.segment_training import train_segment_models
from oddmill.pipeline.stages.fit import read_trials
from oddmill.pipeline.stages.pretrain import restore_encoders
from oddmill.pipeline.tasks import TrackedTasks
from oddmill.project.context import Project
from oddmill.project.paths import SELECTED_MODEL_DIRECTORY
from oddmill.registry.ledger.formatting import PATTERN_HINT, format_pattern
from oddmill.training.finalization import finalize_model
from oddmill.training.leaderboard import add_blended_trials
from oddmill.training.plots import draw_plots
from oddmill.training.search_spec import SearchSpec

logger = logging.getLogger("oddmill")


def evaluate(project: Project, tasks: TrackedTasks, search_spec: SearchSpec) -> None:
    """Write the pooled model with its evaluation and plots, then train the segment models."""
    directory = recreate_directory(project.root / SELECTED_MODEL_DIRECTORY)
    search = search_spec.search
    encoder_report = restore_encoders(project, search)
    trials, failures = read_trials(project)
    scorer, evaluation = finalize_model(search, trials, failures)
    leaderboard = evaluation.leaderboard
    save_model_artifact(directory, scorer, evaluation)

    winning_trial = add_blended_trials(trials)[leaderboard.winner]
    draw_plots(
        recreate_directory(directory / "plots"),
        leaderboard,
        winning_trial,
        search.held_out.is_anomalous,
        encoder_report,
    )
    winner = next(result for result in leaderboard.standings if result.name == leaderboard.winner)
    metrics = [(name, value, 0) for name, value in winner.get_metrics().items()]
    tasks.tracker.log_batch({"winner": winner.name}, metrics)
    tasks.tracker.log_artifacts(directory / "plots", "plots")

    logger.info("evaluate:\n" + textwrap.indent(str(leaderboard), "  "))
    for pattern in evaluation.patterns:
        logger.info(f"  pattern {format_pattern(pattern.model_dump())}")
    if evaluation.patterns:
        logger.info(f"  {PATTERN_HINT}")
    if evaluation.test:
        logger.info(f"  {evaluation.test}")
        tasks.tracker.log_batch(metrics=[("auroc_test", evaluation.test.auroc, 0)])
    if evaluation.hidden_types:
        logger.info(textwrap.indent(evaluation.format_unseen_type_table(), "  "))
    train_segment_models(project, tasks)
