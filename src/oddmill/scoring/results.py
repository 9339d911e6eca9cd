"""The rows that `oddmill score` writes, and their blocks in the prediction log."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

import numpy as np
import orjson
import pandas as pd

from oddmill.errors import IntegrityError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.monitoring.log import LogBlock, PredictionLog
from oddmill.monitoring.media_store import MediaStore
from oddmill.monitoring.prediction_batch import PredictionBatch
from oddmill.project.context import Project
from oddmill.registry.versions import VersionRegistry

_LOG_BLOCK_ROWS = 4_096


@dataclass(frozen=True)
class PredictionLogOptions:
    """How predictions are logged.

    Attributes:
        shadow_scorers: The challenger whose scores are also logged, by champion version.
        digests_only: Whether to log the digests of the inputs instead of their values.
    """

    shadow_scorers: dict[int | None, Scorer]
    digests_only: bool

    @classmethod
    def from_project(cls, project: Project, version: int | None = None) -> PredictionLogOptions:
        """Load the shadow scorer of the champion `version`, or of every champion if it is None."""
        policy = project.settings.predictions
        versions = VersionRegistry(project)
        states = versions.ledger.get_states() if policy.shadow else {}
        shadow_scorers: dict[int | None, Scorer] = {}
        for segment, state in states.items():
            if state.challenger and version in (None, state.champion):
                # A corrupt challenger must not stop the champion. `oddmill verify` reports it.
                with suppress(IntegrityError):
                    challenger = versions.for_segment(segment).load_scorer(state.challenger)
                    shadow_scorers[state.champion] = challenger
        return cls(shadow_scorers, policy.inputs == "digests")


def record_file_predictions(
    scorer: Scorer,
    batch: FeatureBatch,
    outputs: dict[str, np.ndarray],
    invalid_mask: np.ndarray,
    ids: list[str | None] | None,
    log_project: Project | None,
) -> pd.DataFrame:
    """Return the result frame of images or video frames, as `build_result_frame` does.

    If `log_project` is set, the predictions are logged and their files are stored in it.
    """
    log_options = (
        PredictionLogOptions.from_project(log_project, scorer.version) if log_project else None
    )
    frame, blocks = build_result_frame(
        scorer, batch, outputs, invalid_mask, ids, log_options, logged_ids=ids
    )
    if log_project and blocks:
        write_prediction_log(log_project, [scorer], blocks)
        valid_ids = _select_valid_ids(ids, invalid_mask)
        predictions = _build_prediction_batch(scorer, batch, outputs["score"], valid_ids, 0)
        MediaStore(log_project).store_files(predictions)
    return frame


def build_result_frame(
    scorer: Scorer,
    batch: FeatureBatch,
    outputs: dict[str, np.ndarray],
    invalid_mask: np.ndarray,
    ids: list[str | None] | None,
    log_options: PredictionLogOptions | None,
    row_offset: int = 0,
    logged_ids: list[str | None] | None = None,
) -> tuple[pd.DataFrame, list[LogBlock]]:
    """Return one output row per input row, and the blocks for the prediction log.

    Args:
        scorer: Provides the threshold and the version.
        batch: The features of the valid rows.
        outputs: The scorer's outputs for the valid rows.
        invalid_mask: True for each input row that could not be parsed. Its outputs are missing.
        ids: The id of each input row. If None, rows are numbered from `row_offset + 1`.
        log_options: If None, there are no blocks and no `prediction_id` column.
        row_offset: The number of preceding rows in the file.
        logged_ids: The id of each input row in the log.
    """
    scores = outputs["score"]
    valid_indices = np.flatnonzero(~invalid_mask)
    p_values, is_anomaly = scorer.apply_threshold(scores)
    columns = {
        "score": scores.round(6),
        "p_value": p_values,
        "is_anomaly": pd.array(is_anomaly, "boolean"),
    }
    frame = pd.DataFrame(columns, valid_indices).reindex(range(len(invalid_mask)))
    frame["model_version"] = scorer.version
    for name in sorted(outputs.keys() - {"score"}):
        frame[name] = pd.Series(outputs[name].round(6), valid_indices)
    id_column = (scorer.manifest.table.id if ids is not None else None) or "row"
    id_values = np.arange(len(frame)) + row_offset + 1 if ids is None else pd.array(ids, "str")
    frame.insert(0, f"{id_column}_id" if id_column in frame else id_column, id_values)
    if log_options is None:
        return frame, []

    valid_ids = _select_valid_ids(logged_ids, invalid_mask)
    predictions = _build_prediction_batch(
        scorer, batch, scores, valid_ids, row_offset, (p_values, is_anomaly)
    )
    sequence_numbers = pd.Series(range(len(valid_indices)), valid_indices).astype("str")
    frame["prediction_id"] = f"{predictions.writer_id}-" + sequence_numbers
    shadow_scorer = log_options.shadow_scorers.get(scorer.version)
    blocks = []
    for start in range(0, len(predictions), _LOG_BLOCK_ROWS):
        rows = predictions.slice_rows(start, start + _LOG_BLOCK_ROWS)
        prepared = rows.prepare_for_log(shadow_scorer, log_options.digests_only)
        blocks.append(LogBlock.from_prediction_batch(prepared))
    return frame, blocks


def write_prediction_log(project: Project, scorers: list[Scorer], blocks: list[LogBlock]) -> None:
    """Append `blocks` to the prediction log, with the schemas of the `scorers` that made them."""
    if blocks:
        schemas = {scorer.version or 0: scorer.manifest.table for scorer in scorers}
        PredictionLog(project).write_blocks(blocks, schemas, project.settings.predictions.keep_days)


def _select_valid_ids(ids: list[str | None] | None, invalid_mask: np.ndarray) -> list[str | None]:
    return list(compress(ids or [None] * len(invalid_mask), (~invalid_mask).tolist()))


def _build_prediction_batch(
    scorer: Scorer,
    batch: FeatureBatch,
    scores: np.ndarray,
    ids: list[str | None],
    row_offset: int,
    threshold_result: tuple[np.ndarray, np.ndarray] | None = None,
) -> PredictionBatch:
    """The same rows and version get the same prediction ids, so that none is logged twice."""
    prefix = f"{scorer.version} {scorer.digest}"
    if row_offset:
        prefix += f" {row_offset}"
    digest = hashlib.sha256(prefix.encode() + orjson.dumps(ids))
    for column in batch.get_columns().values():
        digest.update(orjson.dumps(column.tolist()) if column.dtype == object else column.tobytes())
    timestamps = np.full(len(scores), time.time())
    p_values, is_anomaly = threshold_result or scorer.apply_threshold(scores)
    outputs = np.column_stack([timestamps, scores, p_values, is_anomaly])
    return PredictionBatch(digest.hexdigest()[:12], 0, scorer.version or 0, outputs, ids, batch)
