"""Recognizes the rows of a held or excluded batch when they are exported again."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddmill.dataset.observations import match_observations
from oddmill.dataset.ranges import Ranges, mask_to_ranges, ranges_to_mask
from oddmill.dataset.rows import LINE
from oddmill.dataset.snapshot import LABELS_ORIGIN, Batch, Partition, read_partition_index
from oddmill.io.disk_cache import get_or_compute_json
from oddmill.io.files import hash_json
from oddmill.project.context import Project
from oddmill.registry.batches import SEGMENT_SEPARATOR, find_blocking_decisions
from oddmill.registry.ledger.details import BatchStatus
from oddmill.registry.ledger.store import Ledger


@dataclass(frozen=True)
class BlockedBatch:
    """A held or excluded batch, or the rows of one `segment` in it."""

    name: str
    status: BatchStatus
    segment: str | None
    partitions: list[Partition]


class BlockedRowMatcher:
    """Compares each batch with all earlier blocked batches, even if they left the source.

    Two rows match if they have the same id (or, without ids, line number) and the same values up
    to rounding. Images and clips are identified by their digests, and need no comparison.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.schema = project.settings.data_schema
        self.partitions = read_partition_index(project.paths.batches)
        self.batch_ids = list(dict.fromkeys(partition.batch for partition in self.partitions))

    def find_repeated_rows(self, batch: Batch) -> tuple[np.ndarray, BlockedBatch | None]:
        """Return a mask of the rows that repeat blocked rows, and a batch that they repeat."""
        is_repeated = np.zeros(batch.row_count, bool)
        repeated_batch = None
        if self.schema.traits.is_file_backed or batch.origin == LABELS_ORIGIN:
            return is_repeated, repeated_batch
        for blocked in self._blocked_batches:
            blocked_index = self.batch_ids.index(blocked.partitions[0].batch)
            if blocked_index >= self.batch_ids.index(batch.id):
                continue
            if ranges := self._match_rows_cached(batch, blocked):
                is_repeated |= ranges_to_mask(ranges, batch.row_count)
                repeated_batch = blocked
        return is_repeated, repeated_batch

    @cached_property
    def _blocked_batches(self) -> list[BlockedBatch]:
        batches = []
        for name, details in find_blocking_decisions(Ledger(self.project)).items():
            batch_id = name.partition(SEGMENT_SEPARATOR)[0]
            partitions = [partition for partition in self.partitions if partition.batch == batch_id]
            if partitions:
                batches.append(BlockedBatch(name, details.status, details.site, partitions))
        return batches

    def _match_rows_cached(self, batch: Batch, blocked: BlockedBatch) -> Ranges:
        digest = hash_json(
            [
                batch.digest,
                blocked.segment,
                [partition.sha256 for partition in blocked.partitions],
                self.schema.model_dump(),
                self.project.settings.data.unique_ids,
            ]
        )
        path = self.project.paths.state / "checks" / f"{batch.id}.repeats.{blocked.name}.json"
        entry = get_or_compute_json(
            path, digest, lambda: {"ranges": self._match_rows(batch, blocked)}
        )
        return entry["ranges"]

    def _match_rows(self, batch: Batch, blocked: BlockedBatch) -> Ranges:
        store = self.project.partition_store
        columns = [LINE, *self.schema.columns]
        is_repeated = np.zeros(batch.row_count, bool)
        blocked_row_count = 0
        for partition in blocked.partitions:
            blocked_rows = store.read_partition(partition, columns)
            if blocked.segment is not None and self.schema.per in blocked_rows:
                blocked_rows = blocked_rows[blocked_rows[self.schema.per] == blocked.segment]
            blocked_row_count = max(blocked_row_count, len(blocked_rows))
            # An id that many rows share, such as a machine's, does not identify a row.
            id_column = self.schema.id
            has_ids = (
                id_column in blocked_rows
                and blocked_rows[id_column].nunique() > len(blocked_rows) / 2
            )
            key_column = id_column if id_column and has_ids else LINE
            for rows in store.iter_chunks(batch, columns=columns):
                indices = match_observations(rows, blocked_rows, key_column, self.schema.features)[
                    0
                ]
                is_repeated[rows.index[indices]] = True
        # Where ids or lines restart, some rows of discrete values match by chance.
        is_copy = is_repeated.sum() >= min(blocked_row_count, batch.row_count) / 2
        return (
            mask_to_ranges(is_repeated) if is_copy or self.project.settings.data.unique_ids else []
        )
