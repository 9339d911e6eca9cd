"""Matches the current rows of a source against the stored rows, and stores the new ones.

A stored row stays in its partition. A row that differs only in its label, or in columns that were
added or removed, is stored again with its original batch and split. So a schema change can neither
release a held batch nor move a training row into the gate. All other rows form new batches.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from oddmill.dataset.ranges import mask_to_ranges, ranges_to_mask
from oddmill.dataset.row_matcher import NO_SPLIT, RowMatcher
from oddmill.dataset.rows import (
    DIGEST,
    FEATURE_HASH,
    FILE,
    PARSE_ERROR,
    SPLIT,
    SPLIT_KEY,
    assign_splits,
    compute_default_splits,
    parse_typed_rows,
)
from oddmill.dataset.snapshot import (
    Batch,
    Partition,
    PartitionRanges,
    PartitionSlice,
    merge_partition_ranges,
    read_partition_index,
    write_partition_index,
)
from oddmill.dataset.staging import StagedTable, StagingArea
from oddmill.dataset.store import PartitionStore
from oddmill.errors import DataError
from oddmill.inference.schema import Schema
from oddmill.io.table import Table
from oddmill.progress import track_row_progress

PARTITION_CELLS = 8_000_000
_PARTITION_ROW_BOUNDS = (1_000, 500_000)
_NEW_BATCH = -1


def store_new_rows(
    store: PartitionStore,
    staged: StagingArea,
    previous_batches: list[Batch],
    unchanged_ranges: Mapping[str, PartitionRanges] | None = None,
) -> tuple[list[Batch], dict[str, PartitionRanges]]:
    """Store those `staged` rows that are not in `store` yet.

    Args:
        store: The stored partitions.
        staged: The rows of the tables that were read.
        previous_batches: The batches of the last snapshot.
        unchanged_ranges: The stored rows of each table that is unchanged, and so was not read.

    Returns:
        The batches that now make up the source, and the stored rows of each table, by its name.
    """
    partitions = read_partition_index(store.directory)
    table_indices = staged.get_table_indices()
    matcher = RowMatcher(store, list(partitions), (unchanged_ranges or {}).values())
    table_ranges: dict[str, PartitionRanges] = {
        **(unchanged_ranges or {}),
        **{table.name: {} for table in staged.tables},
    }

    def assign_rows_to_tables(
        partition: Partition, stored_indices: np.ndarray, staged_indices: np.ndarray
    ) -> None:
        groups = pd.Series(stored_indices).groupby(table_indices[staged_indices])
        for table_index, indices in groups:
            ranges = table_ranges[staged.tables[table_index].name]
            mask = ranges_to_mask(ranges.get(partition.sha256, []), partition.rows)
            mask[indices] = True
            ranges[partition.sha256] = mask_to_ranges(mask)

    is_new = np.ones(len(staged), bool)
    for partition, stored_indices, staged_indices in matcher.match_identical_rows(
        staged.get_column("digest"), previous_batches
    ):
        is_new[staged_indices] = False
        assign_rows_to_tables(partition, stored_indices, staged_indices)

    stored_batch_ids = list(dict.fromkeys(partition.batch for partition in partitions))
    batch_indices = np.full(len(staged), _NEW_BATCH, np.int32)
    splits = np.full(len(staged), NO_SPLIT, np.int8)
    for partition, stored_indices, staged_indices in matcher.match_modified_rows(staged, is_new):
        batch_indices[staged_indices] = stored_batch_ids.index(partition.batch)
        stored_splits = store.read_partition(partition, [SPLIT])[SPLIT].to_numpy()
        splits[staged_indices] = stored_splits[stored_indices]

    metadata = _compute_metadata_columns(staged, matcher, is_new, splits)
    for tables in _group_tables_into_batches(staged.tables, is_first_ingest=not partitions):
        batch_ids: dict[int, str] = dict(enumerate(stored_batch_ids))
        column_count = tables[0].header.shape[1]
        partition_size = int(np.clip(PARTITION_CELLS // column_count, *_PARTITION_ROW_BOUNDS))
        chunks = (frame.set_axis(indices) for indices, frame in staged.iter_rows(tables, is_new))
        resized_chunks = _resize_chunks(chunks, partition_size)
        for chunk in track_row_progress(resized_chunks, len, int(is_new.sum())):
            chunk_batch_indices = batch_indices[chunk.index]
            for batch_index in pd.unique(chunk_batch_indices).tolist():
                rows = _add_metadata_columns(chunk[chunk_batch_indices == batch_index], metadata)
                staged_indices = rows.index.to_numpy()
                default_splits = compute_default_splits(metadata[SPLIT_KEY][staged_indices])
                has_default_splits = bool((metadata[SPLIT][staged_indices] == default_splits).all())
                partition = store.write_partition(rows, batch_ids.get(batch_index), partitions)
                partitions.append(partition.model_copy(update={"usual_roles": has_default_splits}))
                batch_ids[batch_index] = partition.batch
                assign_rows_to_tables(partition, np.arange(len(rows)), staged_indices)
    partitions = list(dict.fromkeys(partitions))
    write_partition_index(store.directory, partitions)
    current_ranges = merge_partition_ranges(table_ranges.values())
    return _build_batches(store, partitions, current_ranges, previous_batches), table_ranges


def ingest_in_memory(table: Table, schema: Schema, max_unreadable: float) -> pd.DataFrame:
    """Return the readable rows of `table`, with the keys and splits of a first ingest.

    Unreadable rows are dropped with a warning.

    Raises:
        DataError: The fraction of unreadable rows exceeds `max_unreadable`.
    """
    rows = parse_typed_rows(table, schema)
    staged = StagingArea(schema)
    staged.add_table(table.name, [rows])
    matcher = RowMatcher(PartitionStore(Path()), [])
    is_new = np.ones(len(rows), bool)
    splits = np.full(len(rows), NO_SPLIT, np.int8)
    rows = _add_metadata_columns(rows, _compute_metadata_columns(staged, matcher, is_new, splits))
    errors = rows[PARSE_ERROR].dropna()
    if len(errors):
        traits = schema.traits
        location = "" if traits.is_file_backed else f"at position {errors.index[0]}, in column "
        message = (
            f"{len(errors):,} of {len(rows):,} {traits.row_noun} are unreadable; the first is"
            f" {location}{errors.iloc[0]}"
        )
        if len(errors) > max_unreadable * len(rows):
            raise DataError(message, code="unreadable_rows")
        warnings.warn(f"{message}. They are left out.", stacklevel=3)
    return rows.drop(errors.index)


def _compute_metadata_columns(
    staged: StagingArea, matcher: RowMatcher, is_new: np.ndarray, splits: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the internal columns to store with the new rows, each with a value per staged row.

    `splits` holds the splits that modified rows inherit, and is completed in place.
    """
    schema = staged.schema
    keys = staged.compute_split_keys(partial(matcher.count_duplicates, schema=schema))
    keys = staged.adapter.merge_split_keys(staged, matcher, is_new, keys)
    if is_new.any():
        matched_count = matcher.unchanged_row_count + int((~is_new).sum())
        # Even if the source has none of the stored rows any more, this is not a first ingest.
        existing_row_count = matched_count or int(bool(matcher.partitions))
        new_keys = keys if is_new.all() else keys[is_new]
        is_test_set = staged.get_column("is_test_set")[is_new]
        assigned_splits = assign_splits(new_keys, is_test_set, existing_row_count)
        has_default_splits = bool((assigned_splits == compute_default_splits(new_keys)).all())
        stored_splits = matcher.get_stored_splits(new_keys, splits[is_new], has_default_splits)
        splits[is_new] = np.where(stored_splits == NO_SPLIT, assigned_splits, stored_splits)
    metadata = {SPLIT_KEY: keys, DIGEST: staged.get_column("digest"), SPLIT: splits}
    if schema.traits.has_independent_rows and not (schema.id or schema.group):
        metadata[FEATURE_HASH] = staged.feature_hashes
    return metadata


def _add_metadata_columns(rows: pd.DataFrame, metadata: dict[str, np.ndarray]) -> pd.DataFrame:
    """Append `metadata` to `rows`, whose index holds their positions among all staged rows."""
    columns = {name: column[rows.index] for name, column in metadata.items()}
    return pd.concat([rows, pd.DataFrame(columns, rows.index)], axis=1)


def _group_tables_into_batches(
    tables: list[StagedTable], is_first_ingest: bool
) -> Iterable[list[StagedTable]]:
    """At the first ingest, tables with equal columns form one batch. Later, each forms one."""
    groups: dict[object, list[StagedTable]] = {}
    for table in tables:
        group_key = frozenset(table.header) if is_first_ingest else table.name
        groups.setdefault(group_key, []).append(table)
    return groups.values()


def _resize_chunks(chunks: Iterable[pd.DataFrame], size: int) -> Iterator[pd.DataFrame]:
    """Yield the rows of `chunks` in chunks of `size` rows. Only the last may be smaller."""
    pending: list[pd.DataFrame] = []
    for chunk in chunks:
        while len(chunk) >= (capacity := size - sum(map(len, pending))):
            yield pd.concat([*pending, chunk.iloc[:capacity]])
            pending = []
            chunk = chunk.iloc[capacity:]
        if len(chunk):
            pending.append(chunk)
    if pending:
        yield pd.concat(pending)


def _build_batches(
    store: PartitionStore,
    partitions: list[Partition],
    current_ranges: PartitionRanges,
    previous_batches: list[Batch],
) -> list[Batch]:
    slices: dict[str, list[PartitionSlice]] = {partition.batch: [] for partition in partitions}
    for partition in partitions:
        if partition.sha256 in current_ranges:
            mask = ranges_to_mask(current_ranges[partition.sha256], partition.rows)
            part = PartitionSlice(**partition.model_dump(), kept=mask_to_ranges(mask))
            slices[partition.batch].append(part)

    def get_digests(parts: list[PartitionSlice]) -> tuple[str, ...]:
        return tuple(part.sha256 for part in parts)

    origins = {get_digests(batch.parts): batch.origin for batch in previous_batches}
    return [
        Batch(
            id=batch_id,
            origin=origins.get(get_digests(parts)) or _describe_origin(store, parts),
            parts=parts,
        )
        for batch_id, parts in slices.items()
        if parts
    ]


def _describe_origin(store: PartitionStore, parts: list[PartitionSlice]) -> str:
    names = (name for part in parts for name in store.read_partition(part, [FILE])[FILE].unique())
    first_name, *other_names = dict.fromkeys(names)
    return f"{first_name} and {len(other_names)} more" if other_names else first_name
