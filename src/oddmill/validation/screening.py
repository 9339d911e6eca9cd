"""Screens a new batch for incidents, which must not be learned as normal without approval."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from oddmill.dataset.batch_rows import iter_batch_chunks
from oddmill.dataset.rows import DIGEST, LABEL, hash_with_occurrence, load_feature_batch
from oddmill.dataset.snapshot import AdmittedBatch, AdmittedDataset
from oddmill.dataset.store import SAMPLE_ROWS, PartitionStore
from oddmill.errors import DataError
from oddmill.inference.schema import Schema
from oddmill.inference.scorer import Scorer
from oddmill.modality import get_modality
from oddmill.settings import ValidationSettings
from oddmill.validation.alarm_budget import (
    exceeds_budget,
    is_significant_excess,
    measure_alarm_excess,
)
from oddmill.validation.contract import select_presumed_normal
from oddmill.validation.drift_correction import score_without_drift

_SIGNIFICANCE_LEVEL = 1e-3
_MINORITY_SIGNIFICANCE_LEVEL = 5e-3
_NEIGHBOR_COUNT = 12
_MAX_CLUSTER_TEST_ROWS = 1_000
_MAX_SEQUENCE_ROWS = 100_000
_MAX_ROWS_PER_OLDER_BATCH = 5_000


class ScreeningResult(NamedTuple):
    """`code` identifies the check that holds the batch, and is None if it is admitted."""

    code: str | None
    reason: str


def select_screening_rows(
    store: PartitionStore, batch: AdmittedBatch, schema: Schema
) -> pd.DataFrame:
    """Return the presumed normal rows of `batch` without a recorded label, sampled if many."""
    if schema.traits.is_ordered and AdmittedDataset(batches=[batch]).row_count > SAMPLE_ROWS:
        read_chunks = partial(iter_batch_chunks, store, {0: batch})
        adapter = get_modality(schema.modality).get_data_adapter()
        rows = adapter.sample_segments(read_chunks, schema, _MAX_SEQUENCE_ROWS)
    else:
        rows = store.sample_batch(batch, batch.left_out)
    rows = select_presumed_normal(rows, schema)
    return rows[rows[LABEL].isna()] if LABEL in rows else rows


def sample_reference_rows(
    store: PartitionStore, batches: list[AdmittedBatch], schema: Schema
) -> pd.DataFrame:
    """Sample the presumed normal rows of each of `batches`, with more rows from the last one."""
    samples = [store.sample_batch(batch, batch.left_out) for batch in batches[-1:]]
    for batch in reversed(batches[:-1]):
        rows = store.sample_batch(batch, batch.left_out)
        sample_size = min(len(rows), _MAX_ROWS_PER_OLDER_BATCH)
        samples.insert(0, rows.sample(sample_size, random_state=0).sort_index())
    return select_presumed_normal(pd.concat(samples), schema)


def screen_batch(
    champion: Scorer,
    rows: pd.DataFrame,
    reference_rows: pd.DataFrame,
    policy: ValidationSettings,
    is_sample: bool = False,
) -> ScreeningResult:
    """Decide from the champion's scores whether to hold a batch.

    Args:
        champion: The model that scores the rows.
        rows: The result of `select_screening_rows`.
        reference_rows: Admitted rows, with the newest last.
        policy: The thresholds.
        is_sample: Whether `rows` are a sample of the batch. It affects only the reason.
    """
    schema = champion.manifest.table
    traits = schema.traits
    try:
        values = load_feature_batch(rows, schema)
        if max_rows := traits.max_screening_rows:
            # Training samples in the same order, so it can reuse the features of these files.
            order = hash_with_occurrence(rows[DIGEST].to_numpy()).argsort()
            values = values.take(order[:max_rows])
        scores = champion.score_batch(values)
    except DataError as error:
        return ScreeningResult(None, f"version {champion.version} cannot score it: {error}")
    p_values, flags = champion.apply_threshold(scores)
    incident_rate = policy.incident_rate
    budget = champion.false_alarm_rate
    baseline_rate = max(measure_alarm_excess(champion, scores, budget).baseline_rate, budget)
    max_rate = max(incident_rate, min(5 * baseline_rate, (1 + baseline_rate) / 2))
    is_complete = len(flags) == len(rows) and not is_sample
    scope = f"its {len(rows):,}" if is_complete else f"a sample of {len(flags):,}"
    summary = f"version {champion.version} flags {flags.sum():,} of {scope} {traits.row_noun}"
    if not len(flags) or incident_rate == 1:
        return ScreeningResult(None, summary)

    comparison = f"{summary} ({flags.mean():.1%}), against a baseline of {baseline_rate:.1%}"
    alarm_count = int(flags.sum())
    if is_significant_excess(
        alarm_count, len(flags), max_rate, _SIGNIFICANCE_LEVEL, traits.dependence
    ):
        return ScreeningResult("high_alarm_rate", comparison)
    corrected_scores = score_without_drift(champion, values, scores)
    if exceeds_budget(
        champion, corrected_scores, policy.alarm_factor, _MINORITY_SIGNIFICANCE_LEVEL
    ):
        reason = f"{comparison}, and no shift of all {traits.row_noun} explains it"
        return ScreeningResult("minority_incident", reason)

    if not traits.has_independent_rows:
        return ScreeningResult(None, summary)
    is_novel = _detect_novel_cluster(champion, rows, reference_rows, p_values)
    novel_count = int(is_novel.sum())
    if is_significant_excess(novel_count, len(is_novel), incident_rate, _SIGNIFICANCE_LEVEL):
        reason = f"{is_novel.mean():.0%} of its rows form a cluster where earlier rows were rare"
        return ScreeningResult("novel_cluster", reason)
    return ScreeningResult(None, summary)


def _detect_novel_cluster(
    champion: Scorer, rows: pd.DataFrame, reference_rows: pd.DataFrame, p_values: np.ndarray
) -> np.ndarray:
    """Return a mask over a sample of `rows`: a p-value below 0.5, and only new nearest neighbours.

    An incident can be too mild to raise an alarm on any one row, and still be evident from the
    number of rows. Half of the reference sample is recent, so that gradual drift does not count.
    """
    reference_count = len(reference_rows)
    sample_size = min(len(rows), reference_count, _MAX_CLUSTER_TEST_ROWS)
    has_all_features = champion.manifest.table.features.keys() <= set(reference_rows)
    if sample_size <= 4 * _NEIGHBOR_COUNT or not has_all_features:
        return np.zeros(0, bool)
    rng = np.random.default_rng(0)
    new_indices = rng.permutation(len(rows))[:sample_size]
    recent_count = min(len(rows), reference_count)
    recent_start = reference_count - recent_count
    recent_indices = recent_start + rng.permutation(recent_count)[: sample_size // 2]
    other_indices = rng.permutation(np.setdiff1d(np.arange(reference_count), recent_indices))
    old_indices = np.append(recent_indices, other_indices[: sample_size - len(recent_indices)])

    combined = pd.concat([rows.iloc[new_indices], reference_rows.iloc[old_indices]])
    features = champion.manifest.features.transform(champion.parse_inputs(combined))
    points = np.arcsinh(features, dtype=float)
    # The noise breaks ties between equal rows without bias.
    noise = 1e-6 * rng.random((sample_size, 2 * sample_size))
    distances = np.square(points).sum(axis=1) - 2 * points[:sample_size] @ points.T + noise
    neighbors = distances.argpartition(_NEIGHBOR_COUNT, axis=1)[:, : _NEIGHBOR_COUNT + 1]
    return (neighbors < sample_size).all(axis=1) & (p_values[new_indices] < 0.5)
