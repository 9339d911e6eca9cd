"""Screens each segment's rows of a batch with that segment's champion.

An incident in one segment is diluted in the whole batch, yet that segment's model would train on
it. Those rows are held as a separate batch, and the remaining rows are admitted.
"""

import pandas as pd

from oddmill.dataset.ranges import mask_to_ranges, ranges_to_mask
from oddmill.dataset.rows import LABEL
from oddmill.dataset.snapshot import AdmittedBatch, AdmittedDataset, BatchCheck
from oddmill.project.context import Project
from oddmill.registry.batches import SEGMENT_SEPARATOR, get_segment_batch_id, record_batch_decision
from oddmill.registry.ledger.details import BatchDetails
from oddmill.registry.versions import VersionRegistry
from oddmill.training.sampling import count_rows_by_segment, load_training_rows_by_segment
from oddmill.validation.contract import select_presumed_normal
from oddmill.validation.screening import screen_batch


def screen_segments(versions: VersionRegistry, batch: AdmittedBatch) -> None:
    """Screen each segment of `batch` that has a champion, and record every hold in the ledger."""
    store = versions.project.partition_store
    settings = versions.project.settings
    dataset = AdmittedDataset(batches=[batch])
    states = versions.get_segment_states()
    row_counts = {
        segment: row_count
        for segment, row_count in count_rows_by_segment(store, dataset, settings).items()
        if segment in states and states[segment].champion
    }
    if not row_counts:
        return
    for segment, rows in load_training_rows_by_segment(store, dataset, settings, row_counts):
        rows = select_presumed_normal(rows, settings.data_schema)
        rows = rows[rows[LABEL].isna()] if LABEL in rows else rows
        champion = versions.for_segment(segment).load_scorer()
        is_sample = len(rows) < row_counts[segment]
        code, reason = screen_batch(champion, rows, pd.DataFrame(), settings.validation, is_sample)
        if code:
            details = BatchDetails(
                origin=f"{batch.origin}, {settings.data_schema.per} {segment}",
                rows=row_counts[segment],
                partitions=[],
                site=segment,
                status="held",
                code=code,
                reason=reason,
            )
            record_batch_decision(versions.ledger, get_segment_batch_id(batch.id, segment), details)


def exclude_held_segments(
    project: Project, batch: AdmittedBatch, decisions: dict[str, BatchDetails]
) -> AdmittedBatch:
    """Return `batch` without the rows of the segments that `decisions` hold or exclude."""
    segment_column = project.settings.data_schema.per
    blocked_segments = [
        decision.site
        for decision in _select_segment_decisions(batch, decisions).values()
        if decision.status != "accepted"
    ]
    if not (blocked_segments and segment_column):
        return batch
    is_excluded = ranges_to_mask(batch.left_out, batch.row_count)
    for rows in project.partition_store.iter_chunks(batch, columns=[segment_column]):
        if segment_column in rows:
            is_excluded[rows.index] |= rows[segment_column].isin(blocked_segments).to_numpy()
    return batch.model_copy(update={"left_out": mask_to_ranges(is_excluded)})


def get_segment_checks(
    batch: AdmittedBatch, decisions: dict[str, BatchDetails]
) -> list[BatchCheck]:
    """Return one check for each of the `decisions` that concerns a segment of `batch`."""
    return [
        BatchCheck(
            id=batch_id,
            origin=decision.origin,
            rows=decision.rows,
            status=decision.status,
            code=decision.code,
            reasons=[decision.reason],
        )
        for batch_id, decision in _select_segment_decisions(batch, decisions).items()
    ]


def _select_segment_decisions(
    batch: AdmittedBatch, decisions: dict[str, BatchDetails]
) -> dict[str, BatchDetails]:
    prefix = batch.id + SEGMENT_SEPARATOR
    return {
        batch_id: decision
        for batch_id, decision in decisions.items()
        if batch_id.startswith(prefix)
    }
