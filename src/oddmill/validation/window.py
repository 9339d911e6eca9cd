"""The rolling window, which excludes old rows from training. Known anomalies never expire."""

import numpy as np
import pandas as pd

from oddmill.dataset.ranges import mask_to_ranges, ranges_to_mask
from oddmill.dataset.rows import LABEL, get_anomaly_types
from oddmill.dataset.snapshot import LABELS_ORIGIN, AdmittedBatch
from oddmill.dataset.store import PartitionStore
from oddmill.settings import Settings

# The latest of every this many timestamps is ignored as a possible outlier.
_ROWS_PER_OUTLIER = 200


def apply_rolling_window(
    batches: list[AdmittedBatch], store: PartitionStore, settings: Settings
) -> list[AdmittedBatch]:
    """Return `batches` without the rows outside `settings.window`, and without empty batches."""
    window = settings.window
    schema = settings.data_schema
    if not (window.batches or window.days):
        return batches
    source_batch_ids = [batch.id for batch in batches if batch.origin != LABELS_ORIGIN]
    expired_ids = set(source_batch_ids[: -window.batches]) if window.batches else set()
    time_column = schema.time if window.days else None
    if time_column and window.days:
        start = _estimate_end_time(batches, store, time_column) - pd.Timedelta(days=window.days)
    columns = list(filter(None, [time_column, schema.label, LABEL]))
    remaining = []
    for batch in batches:
        is_excluded = ranges_to_mask(batch.left_out, batch.row_count)
        for rows in store.iter_chunks(batch, columns=columns):
            is_expired = np.full(len(rows), batch.id in expired_ids)
            if time_column in rows:
                is_expired |= (rows[time_column] < start).to_numpy()
            is_excluded[rows.index] |= is_expired & ~get_anomaly_types(rows, schema).astype(bool)
        if not is_excluded.all():
            remaining.append(batch.model_copy(update={"left_out": mask_to_ranges(is_excluded)}))
    return remaining


def _estimate_end_time(
    batches: list[AdmittedBatch], store: PartitionStore, time_column: str
) -> pd.Timestamp:
    """Return the 99.5th percentile. With the maximum, one mistyped year would empty the window."""
    buffer_size = sum(batch.row_count for batch in batches) // _ROWS_PER_OUTLIER + 1
    latest_times = np.empty(0, "datetime64[us]")
    time_count = 0
    for batch in batches:
        for rows in store.iter_chunks(batch, columns=[time_column]):
            if time_column in rows:
                times = rows[time_column].dropna().to_numpy()
                latest_times = np.sort(np.append(latest_times, times))[-buffer_size:]
                time_count += len(times)
    rank = time_count // _ROWS_PER_OUTLIER + 1
    return pd.Timestamp(latest_times[-rank] if time_count else "NaT")
