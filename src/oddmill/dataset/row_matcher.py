"""Matches staged rows to stored rows, reading only the partitions and columns that it needs."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from oddmill.dataset.ranges import ranges_to_mask
from oddmill.dataset.rows import (
    DIGEST,
    FEATURE_HASH,
    PARSE_ERROR,
    SPLIT,
    SPLIT_KEY,
    hash_features,
    hash_rows,
    match_hashes,
)
from oddmill.dataset.snapshot import Batch, Partition, PartitionRanges, merge_partition_ranges
from oddmill.dataset.staging import StagedTable, StagingArea
from oddmill.dataset.store import PartitionStore
from oddmill.inference.schema import Schema
from oddmill.io.columns import get_user_columns

NO_SPLIT = 127

type RowMatch = tuple[Partition, np.ndarray, np.ndarray]
"""A partition, indices of its rows, and the indices of the staged rows that match them."""


class RowMatcher:
    """Matches each stored row to at most one staged row.

    The rows in `unchanged_ranges` belong to tables that were not read again, and never match.
    """

    def __init__(
        self,
        store: PartitionStore,
        partitions: list[Partition],
        unchanged_ranges: Iterable[PartitionRanges] = (),
    ) -> None:
        self.store = store
        self.partitions = partitions
        self._unchanged_ranges = merge_partition_ranges(unchanged_ranges)
        self.unchanged_row_count = sum(
            stop - start for ranges in self._unchanged_ranges.values() for start, stop in ranges
        )
        self._unmatched_masks: dict[Partition, np.ndarray] = {}
        for partition in partitions:
            mask = ~_get_row_mask(self._unchanged_ranges, partition)
            if mask.any():
                self._unmatched_masks[partition] = mask

    def match_identical_rows(
        self, digests: np.ndarray, previous_batches: list[Batch]
    ) -> Iterator[RowMatch]:
        """Match the staged rows with these `digests` to identical stored rows.

        Among equal stored rows, those in `previous_batches` are matched first.
        """
        previous = {part.sha256: part.kept for batch in previous_batches for part in batch.parts}
        candidates = [
            (partition, is_unmatched & (_get_row_mask(previous, partition) == was_current))
            for was_current in (True, False)
            for partition, is_unmatched in self._unmatched_masks.items()
        ]
        candidates = [(partition, mask) for partition, mask in candidates if mask.any()]
        if candidates and len(digests):
            buffer = bytearray()
            for partition, mask in candidates:
                rows = self.store.read_partition(partition, [DIGEST])
                buffer += rows[DIGEST].to_numpy()[mask].tobytes()
            matches = match_hashes(np.frombuffer(buffer, np.uint64), digests)
            yield from self._record_matches(candidates, matches)

    def match_modified_rows(self, staged: StagingArea, is_new: np.ndarray) -> Iterator[RowMatch]:
        """Match the `is_new` rows of `staged` to stored rows that differ only in their label.

        Columns that either side lacks are not compared. The newest partitions are tried first.
        """
        schema = staged.schema
        is_pending = is_new & staged.get_column("is_readable")
        stored_headers = {
            partition: self.store.read_header(partition)
            for partition, is_unmatched in reversed(self._unmatched_masks.items())
            if is_pending.any() and is_unmatched.any()
        }
        if not stored_headers:
            return
        tables_by_header: dict[tuple[str, ...], list[StagedTable]] = {}
        for table in staged.tables:
            tables_by_header.setdefault(tuple(table.header.columns), []).append(table)
        for tables in tables_by_header.values():
            partitions_by_columns: dict[tuple[str, ...], list[Partition]] = {}
            for partition, header in stored_headers.items():
                columns = _get_common_columns(tables[0].header, header, schema)
                partitions_by_columns.setdefault(columns, []).append(partition)
            for columns, partitions in partitions_by_columns.items():
                if not schema.features.keys() & columns:
                    continue
                hashed_chunks = [
                    (indices, hash_rows(rows, list(columns)))
                    for indices, rows in staged.iter_rows(tables, is_pending)
                ]
                if not hashed_chunks:
                    continue
                staged_indices, hashes = map(np.concatenate, zip(*hashed_chunks, strict=True))
                del hashed_chunks
                for partition, stored_indices, matches in self._match_on_columns(
                    partitions, columns, hashes
                ):
                    is_pending[staged_indices[matches]] = False
                    yield partition, stored_indices, staged_indices[matches]

    def count_duplicates(self, feature_hashes: np.ndarray, schema: Schema) -> np.ndarray | int:
        """Return how many rows of the unchanged tables have each of `feature_hashes`."""
        if not self._unchanged_ranges:
            return 0
        codes, unique_hashes = pd.factorize(feature_hashes)
        hash_index = pd.Index(unique_hashes)
        counts = np.zeros(len(unique_hashes), np.uint64)
        for partition in self.partitions:
            if partition.sha256 not in self._unchanged_ranges:
                continue
            rows = self.store.read_partition(partition, [FEATURE_HASH])
            if FEATURE_HASH in rows:
                hashes = rows[FEATURE_HASH].to_numpy()
            else:
                rows = self.store.read_partition(partition, schema.features)
                hashes = hash_features(rows, schema)
            is_unchanged = _get_row_mask(self._unchanged_ranges, partition)
            indices = hash_index.get_indexer(hashes[is_unchanged])
            np.add.at(counts, indices[indices >= 0], 1)
        return counts[codes]

    def get_stored_splits(
        self, keys: np.ndarray, inherited_splits: np.ndarray, has_default_splits: bool
    ) -> np.ndarray:
        """Return the split that each of `keys` already has, or `NO_SPLIT`.

        Of several splits the lowest wins, so that no training row leaks into the gate.

        Args:
            keys: The split keys of the new rows.
            inherited_splits: The split of each row's unmodified version, or `NO_SPLIT`.
            has_default_splits: Whether new keys get their default splits. Partitions with default
                splits are then read only if another partition, or an inherited split, has a key.
        """
        nondefault = [partition for partition in self.partitions if not partition.usual_roles]
        if not self.partitions or (
            has_default_splits and not nondefault and (inherited_splits == NO_SPLIT).all()
        ):
            return inherited_splits
        default = [partition for partition in self.partitions if partition.usual_roles]
        codes, unique_keys = pd.factorize(keys)
        key_index = pd.Index(unique_keys)
        splits = np.full(len(unique_keys), NO_SPLIT, np.int8)
        np.minimum.at(splits, codes, inherited_splits)
        for partitions in (nondefault, default):
            for partition in partitions:
                rows = self.store.read_partition(partition, [SPLIT_KEY, SPLIT])
                indices = key_index.get_indexer(rows[SPLIT_KEY].to_numpy())
                is_match = indices >= 0
                np.minimum.at(splits, indices[is_match], rows[SPLIT].to_numpy(np.int8)[is_match])
            if has_default_splits and (splits == NO_SPLIT).all():
                break
        return splits[codes]

    def _match_on_columns(
        self, partitions: list[Partition], columns: tuple[str, ...], hashes: np.ndarray
    ) -> Iterator[RowMatch]:
        candidates = []
        stored_hashes = []
        for partition in partitions:
            rows = self.store.read_partition(partition, [*columns, PARSE_ERROR])
            mask = self._unmatched_masks[partition] & rows[PARSE_ERROR].isna().to_numpy()
            candidates.append((partition, mask))
            stored_hashes.append(hash_rows(rows[mask], list(columns)))
        return self._record_matches(candidates, match_hashes(np.concatenate(stored_hashes), hashes))

    def _record_matches(
        self, candidates: list[tuple[Partition, np.ndarray]], matches: np.ndarray
    ) -> Iterator[RowMatch]:
        """Mark and yield the matched rows. `matches` has an index or -1 per row of `candidates`."""
        ends = np.cumsum([mask.sum() for _, mask in candidates])
        partition_matches = np.split(matches, ends[:-1])
        for (partition, mask), indices in zip(candidates, partition_matches, strict=True):
            if len(stored_indices := np.flatnonzero(mask)[indices >= 0]):
                self._unmatched_masks[partition][stored_indices] = False
                yield partition, stored_indices, indices[indices >= 0]


def _get_row_mask(ranges: PartitionRanges, partition: Partition) -> np.ndarray:
    return ranges_to_mask(ranges.get(partition.sha256, []), partition.rows)


def _get_common_columns(
    staged_header: pd.DataFrame, stored_header: pd.DataFrame, schema: Schema
) -> tuple[str, ...]:
    return tuple(
        name
        for name in get_user_columns(staged_header)
        if name != schema.label
        and name in stored_header
        and stored_header[name].dtype == staged_header[name].dtype
    )
