"""Samples the rows for training and for the gate from the stored batches."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import pandas as pd

from oddmill.dataset.batch_rows import ChunkReader, add_batch_index, iter_batch_chunks
from oddmill.dataset.rows import BATCH_INDEX
from oddmill.dataset.snapshot import AdmittedDataset
from oddmill.dataset.store import SAMPLE_ROWS, PartitionStore
from oddmill.errors import DataError
from oddmill.io.files import hash_file, hash_json
from oddmill.io.spool import Spool
from oddmill.progress import track_row_progress
from oddmill.settings import Settings
from oddmill.training import reservoir
from oddmill.training.reservoir import sample_reservoir

# The maximum number of cells in a bucket of segments that is loaded at once.
_MAX_BUCKET_CELLS = 16_000_000


def load_training_rows(
    store: PartitionStore, admitted: AdmittedDataset, settings: Settings
) -> pd.DataFrame:
    """Return all `admitted` rows of a small table, or a deterministic sample of a large one.

    Raises:
        DataError: No row is admitted.
    """
    if not admitted.row_count:
        raise DataError(
            "no rows are available for training: every row is quarantined",
            code="all_rows_quarantined",
        )
    chunks = partial(iter_batch_chunks, store, dict(enumerate(admitted.batches)))
    if not admitted.drawn:
        return pd.concat(chunks(None), ignore_index=True)
    if settings.data_schema.traits.has_independent_rows and admitted.row_count > SAMPLE_ROWS:
        return _update_cached_sample(store, admitted, settings)
    return _sample_chunks(chunks, admitted.row_count, settings)


def sample_training_rows(rows: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """Return what `load_training_rows` would if `rows` were stored as one batch."""
    return _sample_frame(add_batch_index(rows, 0), settings)


def group_by_batch(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Split sampled `rows` by batch, in order of arrival."""
    return [batch_rows for _, batch_rows in rows.groupby(BATCH_INDEX)]


def count_rows_by_segment(
    store: PartitionStore, admitted: AdmittedDataset, settings: Settings
) -> dict[str, int]:
    """Return the row count of each value of the `per` column. A missing value counts as ''."""
    counts: Counter[str] = Counter()
    segment_column = settings.data_schema.per or ""
    for rows in iter_batch_chunks(store, dict(enumerate(admitted.batches)), [segment_column]):
        counts.update(_get_segments(rows, segment_column).value_counts().to_dict())
    return dict(sorted(counts.items()))


def load_training_rows_by_segment(
    store: PartitionStore,
    admitted: AdmittedDataset,
    settings: Settings,
    counts: Mapping[str, int] | None = None,
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each segment, with what `load_training_rows` would return for that segment alone.

    One pass over the store distributes the rows to buckets on disk. A bucket holds either several
    segments that fit in memory together, or a single segment.

    Args:
        counts: The result of `count_rows_by_segment`, or a subset of it. The default is all.
    """
    counts = count_rows_by_segment(store, admitted, settings) if counts is None else counts
    segment_column = settings.data_schema.per or ""
    max_bucket_rows = _MAX_BUCKET_CELLS // (len(settings.data_schema.columns) + 8)
    buckets: list[list[str]] = []
    bucket_row_count = max_bucket_rows
    for segment, count in counts.items():
        if bucket_row_count + count > max_bucket_rows:
            buckets.append([])
            bucket_row_count = 0
        buckets[-1].append(segment)
        bucket_row_count += count
    bucket_index_by_segment = {
        segment: bucket_index
        for bucket_index, segments in enumerate(buckets)
        for segment in segments
    }
    spool = Spool[pd.DataFrame](
        store.cache_directory if sum(counts.values()) > max_bucket_rows else None
    )
    spool_indices_by_bucket: list[list[int]] = [[] for _ in buckets]
    chunks = iter_batch_chunks(store, dict(enumerate(admitted.batches)), None)
    for rows in track_row_progress(chunks, len, admitted.row_count):
        bucket_indices = _get_segments(rows, segment_column).map(bucket_index_by_segment)
        for bucket_index, bucket_rows in rows.groupby(bucket_indices):
            spool_indices_by_bucket[int(bucket_index)].append(spool.append(bucket_rows))

    def read_bucket(spool_indices: list[int], columns: object) -> Iterator[pd.DataFrame]:
        return (spool[index] for index in spool_indices)

    for segments, spool_indices in zip(buckets, spool_indices_by_bucket, strict=True):
        if len(segments) == 1:
            yield (
                segments[0],
                _sample_chunks(partial(read_bucket, spool_indices), counts[segments[0]], settings),
            )
            continue
        rows = pd.concat(read_bucket(spool_indices, None), ignore_index=True)
        indices_by_segment = rows.groupby(_get_segments(rows, segment_column)).indices
        for segment in segments:
            yield segment, _sample_frame(rows.iloc[indices_by_segment[segment]], settings)


def _get_segments(rows: pd.DataFrame, segment_column: str) -> pd.Series:
    return (
        rows[segment_column].fillna("")
        if segment_column in rows
        else pd.Series("", rows.index, "str")
    )


def _sample_frame(rows: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    return _sample_chunks(lambda _: iter([rows]), len(rows), settings)


def _sample_chunks(chunks: ChunkReader, row_count: int, settings: Settings) -> pd.DataFrame:
    schema = settings.data_schema
    max_rows = 4 * max(settings.training.max_rows, schema.traits.max_calibration_rows)
    if schema.traits.has_independent_rows and row_count > SAMPLE_ROWS:
        return sample_reservoir(chunks(None), settings)
    if row_count > max_rows:
        return settings.modality.get_data_adapter().sample_segments(chunks, schema, max_rows)
    return pd.concat(chunks(None), ignore_index=True)


def _update_cached_sample(
    store: PartitionStore, admitted: AdmittedDataset, settings: Settings
) -> pd.DataFrame:
    """Extend the cached sample with the new batches, or resample if a batch was withdrawn."""
    schema = settings.data_schema
    digests = [batch.digest for batch in admitted.batches]
    sampling_settings = [schema.label, schema.normal, settings.training.max_rows]
    cache_key = "draw-" + hash_json([*sampling_settings, hash_file(Path(reservoir.__file__))])[:24]
    sample = store.sample_cache.get(cache_key)
    sampled_digests = [] if sample is None else sample.attrs["batches"]
    if (
        sample is None
        or [digest for digest in digests if digest in sampled_digests] != sampled_digests
    ):
        sample = None
        sampled_digests = []
    else:
        sample.attrs = {}
        sample[BATCH_INDEX] = sample[BATCH_INDEX].map(
            dict(enumerate(map(digests.index, sampled_digests)))
        )
    new_batches = {
        index: batch
        for index, batch in enumerate(admitted.batches)
        if digests[index] not in sampled_digests
    }
    if sample is None or new_batches:
        row_count = AdmittedDataset(batches=list(new_batches.values())).row_count
        sample = sample_reservoir(
            track_row_progress(iter_batch_chunks(store, new_batches, None), len, row_count),
            settings,
            sample,
        )
        cache_entry = sample.copy(deep=False)
        cache_entry.attrs = {"batches": digests}
        store.sample_cache.put(cache_key, cache_entry)
    return sample


def load_segment_training_rows(
    store: PartitionStore, admitted: AdmittedDataset, settings: Settings, segment: str
) -> pd.DataFrame:
    """Return the training rows of `segment`, or of all data if `segment` is ''.

    Raises:
        DataError: There are no such rows.
    """
    if not segment:
        return load_training_rows(store, admitted, settings)
    if not (count := count_rows_by_segment(store, admitted, settings).get(segment)):
        raise DataError(
            f"the data no longer contains rows of site {segment!r}", code="empty_segment"
        )
    return next(load_training_rows_by_segment(store, admitted, settings, {segment: count}))[1]
