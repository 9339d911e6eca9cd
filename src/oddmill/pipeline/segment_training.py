"""Trains one model for each segment (a value of the `data.per` column) that has enough rows."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from oddmill.dataset.rows import DIGEST, SPLIT
from oddmill.errors import DataError, TrainingError
from oddmill.executor import TaskFailure
from oddmill.inference.scorer import Scorer
from oddmill.io.files import hash_bytes, hash_json, read_json, recreate_directory, write_json
from oddmill.pipeline.artifacts import (
    SEGMENT_INDEX_FILE,
    get_segment_directory,
    save_model_artifact,
)
from oddmill.pipeline.tasks import ParamsAndMetrics, TrackedTasks
from oddmill.progress import track_progress
from oddmill.project.context import Project
from oddmill.project.paths import PARAMS_FILE, SEGMENTS_DIRECTORY
from oddmill.registry.batches import read_admitted_data
from oddmill.settings import Settings
from oddmill.training.finalization import train_scorer
from oddmill.training.model_search import ModelSearch
from oddmill.training.report import Evaluation
from oddmill.training.sampling import count_rows_by_segment, load_training_rows_by_segment

logger = logging.getLogger("oddmill")

_INPUT_DIGESTS_FILE = "about.json"

type _InputDigests = dict[str, str]
"""The digests of a segment's rows (`data`) and of the stage parameters (`rules`)."""


def train_segment_models(project: Project, tasks: TrackedTasks) -> None:
    """Retrain the segments whose rows or parameters changed, and delete outdated artifacts.

    A segment that fails to train does not stop the others.

    Raises:
        DataError: A series name occurs in more than one segment.
    """
    input_digests = (
        _train_stale_segments(project, tasks) if project.settings.data_schema.per else {}
    )
    data_digests = {
        segment: digests["data"]
        for segment, digests in input_digests.items()
        if _read_input_digests(project, segment) == digests
    }
    current_directories = {get_segment_directory(project, segment) for segment in data_digests}
    for directory in list((project.root / SEGMENTS_DIRECTORY).glob("*")):
        if directory.is_dir() and directory not in current_directories:
            shutil.rmtree(directory)
    write_json(project.root / SEGMENT_INDEX_FILE, data_digests)


def _train_stale_segments(project: Project, tasks: TrackedTasks) -> dict[str, _InputDigests]:
    """Return the current input digests of every selected segment, retrained or not."""
    settings = project.settings
    store = project.partition_store
    dataset = read_admitted_data(project)
    row_counts = count_rows_by_segment(store, dataset, settings)
    row_counts.pop("", None)
    eligible = [segment for segment, count in row_counts.items() if count >= settings.per.min_rows]
    largest_first = sorted(eligible, key=lambda segment: -row_counts[segment])
    selected = sorted(largest_first[: settings.per.max_models])
    params_digest = hash_json(read_json(project.root / PARAMS_FILE)["evaluate"] | {"per": None})
    input_digests: dict[str, _InputDigests] = {}

    def iter_stale_segments() -> Iterator[tuple[str, pd.DataFrame]]:
        segment_by_series: dict[str, str] = {}
        samples = load_training_rows_by_segment(
            store, dataset, settings, {segment: row_counts[segment] for segment in selected}
        )
        for _, (segment, rows) in zip(track_progress(selected, "detector"), samples, strict=True):
            _check_series_names(rows, segment, segment_by_series, settings)
            input_digests[segment] = {"data": _hash_rows(rows), "rules": params_digest}
            if _read_input_digests(project, segment) != input_digests[segment]:
                yield segment, rows

    trained_count = 0
    for result in tasks.train_all(
        "site", _train_segment, (settings, project.root), iter_stale_segments(), _describe_model
    ):
        if not isinstance(result, TaskFailure):
            directory = recreate_directory(get_segment_directory(project, result.name))
            save_model_artifact(directory, *result.value)
            write_json(directory / _INPUT_DIGESTS_FILE, input_digests[result.name])
            trained_count += 1

    schema = settings.data_schema
    summary = f"  per {schema.per}: {trained_count:,} of {len(selected):,} detectors trained"
    if small_count := len(row_counts) - len(eligible):
        min_size = f"{settings.per.min_rows:,} {schema.traits.row_noun}"
        summary += f"; {small_count:,} skipped with fewer than {min_size}"
    if excess_count := len(eligible) - len(selected):
        summary += f"; the {excess_count:,} smallest exceed per.max_models"
    logger.info(summary)
    return input_digests


def _train_segment(shared: tuple[Settings, Path], rows: pd.DataFrame) -> tuple[Scorer, Evaluation]:
    try:
        return train_scorer(ModelSearch(rows, *shared))
    except DataError as error:
        raise TrainingError(str(error), code=error.code) from error


def _describe_model(segment: str, output: tuple[Scorer, Evaluation]) -> ParamsAndMetrics:
    _, evaluation = output
    leaderboard = evaluation.leaderboard
    winner = next(result for result in leaderboard.standings if result.name == leaderboard.winner)
    params = {"site": segment, "winner": winner.name, "trained_rows": evaluation.trained_rows}
    return params, [(name, value, 0) for name, value in winner.get_metrics().items()]


def _check_series_names(
    rows: pd.DataFrame, segment: str, segment_by_series: dict[str, str], settings: Settings
) -> None:
    """The pooled model would merge equally named series of two segments into one stream."""
    schema = settings.data_schema
    if not schema.series or schema.series not in rows:
        return
    for name in rows[schema.series].dropna().unique():
        if segment_by_series.setdefault(name, segment) != segment:
            raise DataError(
                f"{schema.series} {name!r} occurs with both {schema.per}"
                f" {segment_by_series[name]!r} and {segment!r}; give each series a unique name",
                code="duplicate_series",
            )


def _hash_rows(rows: pd.DataFrame) -> str:
    """Return an order-independent digest of the rows and their splits."""
    return hash_bytes(np.sort(rows[DIGEST].to_numpy() + rows[SPLIT].to_numpy(np.uint64)).tobytes())


def _read_input_digests(project: Project, segment: str) -> _InputDigests | None:
    path = get_segment_directory(project, segment) / _INPUT_DIGESTS_FILE
    return read_json(path) if path.exists() else None
