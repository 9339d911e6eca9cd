"""Builds the review queue from the newest predictions in the log."""

from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np

from oddmill.errors import DataError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.inference.windows import WINDOW_LENGTH
from oddmill.labeling.annotations import AnnotationStore
from oddmill.labeling.queue import ReviewQueue
from oddmill.monitoring.embedding import compute_embeddings
from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.prediction_batch import PredictionBatch
from oddmill.project.context import Project

_MAX_ROWS = 100_000
_MAX_CELLS = 20_000_000
_MAX_BATCHES = 20_000


def build_review_queue(project: Project, champion: Scorer) -> ReviewQueue | None:
    """Return the queue, with embeddings from `champion`, or None if the log is empty.

    It covers the predictions of every version, since an alarm stays relevant after retraining.
    """
    schema = champion.manifest.table
    batches = _read_newest_batches(PredictionLog(project), len(schema.features))
    if not batches:
        return None
    display_names: dict[str, str | None] = {}
    for batch in batches:
        display_names.update(
            zip(batch.get_prediction_ids(), batch.get_display_names(), strict=True)
        )
    results = np.concatenate([batch.results[:, 1:] for batch in batches])
    annotations = AnnotationStore(project).get_by_prediction_ids(list(display_names))
    spacing = WINDOW_LENGTH if schema.traits.dependence > 1 else 0
    get_embeddings = partial(_embed_rows, champion, batches)
    return ReviewQueue(display_names, results, get_embeddings, annotations, spacing)


def _read_newest_batches(log: PredictionLog, column_count: int) -> list[PredictionBatch]:
    batches: dict[tuple[str, int], PredictionBatch] = {}
    row_count = 0
    for batch in log.iter_newest_batches():
        # A file that is scored again on another day is logged again, with the same ids.
        if batches.setdefault((batch.writer_id, batch.first_index), batch) is batch:
            row_count += len(batch)
        if row_count >= min(_MAX_ROWS, _MAX_CELLS // column_count) or len(batches) >= _MAX_BATCHES:
            break
    return list(batches.values())


def _embed_rows(
    champion: Scorer, batches: list[PredictionBatch], indices: np.ndarray
) -> np.ndarray | None:
    """Embed the rows at `indices`, or return None unless `champion` can read all their inputs."""
    starts = np.cumsum([0, *map(len, batches)])
    batch_indices = starts.searchsorted(indices, "right") - 1
    parts = []
    for batch_index in np.unique(batch_indices):
        batch = batches[batch_index]
        if batch.inputs is None or batch.inputs.schema.traits.is_file_backed:
            return None
        offsets = indices[batch_indices == batch_index] - starts[batch_index]
        parts.append((batch.version, batch.inputs.take(offsets)))
    # Only the inputs of one version are certain to share a schema.
    groups = (
        FeatureBatch.concatenate([inputs for _, inputs in group])
        for _, group in groupby(parts, itemgetter(0))
    )
    try:
        return np.concatenate(
            [compute_embeddings(champion, champion.conform_to_schema(inputs)) for inputs in groups]
        )
    except DataError:
        return None
