"""The rows that an ingest has read: spooled to disk, with their hashes in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from oddmill.dataset.rows import (
    IS_MODEL_SELECTED,
    IS_TEST_SET,
    LABEL,
    PARSE_ERROR,
    RAW,
    get_flag_mask,
    hash_features,
    hash_rows,
    hash_with_occurrence,
)
from oddmill.errors import DataError
from oddmill.inference.schema import Schema
from oddmill.io.columns import get_user_columns
from oddmill.io.spool import Spool
from oddmill.modality import get_modality

_NO_KEY = np.uint64(0)
_COLUMN_DTYPES = {
    "digest": np.uint64,
    "key": np.uint64,
    "is_test_set": np.bool_,
    "is_readable": np.bool_,
}


@dataclass(frozen=True)
class StagedTable:
    """`chunk_slices` maps each chunk's index in the spool to its slice of all staged rows."""

    name: str
    header: pd.DataFrame
    chunk_slices: dict[int, slice]


class StagingArea:
    """The typed rows of several tables, indexed consecutively.

    Args:
        schema: The schema of the rows.
        spool_directory: Where the rows are spooled. With None they stay in memory.
        block_duration: For a sequence, the duration of the stored rows' blocks, if there are any.
    """

    def __init__(
        self,
        schema: Schema,
        spool_directory: Path | None = None,
        block_duration: float | None = None,
    ) -> None:
        self.schema = schema
        self.block_duration = block_duration
        self.tables: list[StagedTable] = []
        self.adapter = get_modality(schema.modality).get_data_adapter()
        self._row_count = 0
        # The rows of images and clips are few, and refer to open files.
        self._spool: Spool[pd.DataFrame] = Spool(
            None if schema.traits.is_file_backed else spool_directory
        )
        # These grow in place. Concatenating a list of arrays would take twice the memory.
        self._column_buffers = {name: bytearray() for name in _COLUMN_DTYPES}
        self._time_columns: list[pd.DataFrame] = []

    def __len__(self) -> int:
        return self._row_count

    def add_table(self, name: str, chunks: Iterable[pd.DataFrame]) -> None:
        """Add the typed rows of the table `name`. If `chunks` raises `DataError`, none is added."""
        row_count = self._row_count
        chunk_slices = {}
        time_columns = []
        try:
            for rows in filter(len, chunks):
                chunk_slices[self._spool.append(rows)] = slice(row_count, row_count + len(rows))
                row_count += len(rows)
                header = rows.iloc[[]]
                for column_name, column in self._compute_columns(rows).items():
                    self._column_buffers[column_name] += column.tobytes()
                if self.schema.traits.dependence > 1:
                    time_columns.append(
                        self.adapter.select_time_columns(rows, self.schema, len(self.tables))
                    )
        except DataError:
            for column_name, dtype in _COLUMN_DTYPES.items():
                del self._column_buffers[column_name][self._row_count * np.dtype(dtype).itemsize :]
            raise
        if chunk_slices:
            self._row_count = row_count
            self._time_columns += time_columns
            self.tables.append(StagedTable(name, header, chunk_slices))

    def iter_rows(
        self, tables: Iterable[StagedTable], mask: np.ndarray
    ) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
        """Yield the indices and the rows of `tables` that `mask` selects among all staged rows."""
        for table in tables:
            for chunk_index, span in table.chunk_slices.items():
                if len(indices := np.flatnonzero(mask[span])):
                    rows = self._spool[chunk_index]
                    yield span.start + indices, rows if mask[span].all() else rows.iloc[indices]

    def get_column(self, name: str) -> np.ndarray:
        """Return every row's `digest`, explicit `key`, `is_test_set` or `is_readable`."""
        return np.frombuffer(self._column_buffers[name], _COLUMN_DTYPES[name])

    @cached_property
    def feature_hashes(self) -> np.ndarray:
        """The hash of each row's features. It is lazy, since a table with ids does not need it."""
        hashes = np.empty(len(self), np.uint64)
        for indices, rows in self.iter_rows(self.tables, np.ones(len(self), bool)):
            hashes[indices] = hash_features(rows, self.schema)
        return hashes

    def get_table_indices(self) -> np.ndarray:
        """Return the index in `tables` of each row's table."""
        row_counts = [
            sum(span.stop - span.start for span in table.chunk_slices.values())
            for table in self.tables
        ]
        return np.repeat(np.arange(len(row_counts), dtype=np.int32), row_counts)

    def compute_split_keys(
        self, count_duplicates: Callable[[np.ndarray], np.ndarray | int]
    ) -> np.ndarray:
        """Return a hash of each row's group, or its id, or else its features and occurrence index.

        The key of an image comes from its content and not its name. That of a time step or a frame
        comes from its block of time. `count_duplicates` counts each feature hash among the rows
        that were not read again.
        """
        explicit_keys = self.get_column("key")
        if not (explicit_keys == _NO_KEY).any():
            return explicit_keys
        if self._time_columns:
            derived_keys = self._compute_block_keys()
        else:
            hashes = self.feature_hashes
            derived_keys = hash_with_occurrence(hashes, count_duplicates(hashes))
        return np.where(explicit_keys == _NO_KEY, derived_keys, explicit_keys)

    def _compute_block_keys(self) -> np.ndarray:
        rows = pd.concat(self._time_columns, ignore_index=True)
        times, series, duration = self.adapter.locate_rows(rows, self.schema, self.block_duration)
        # A power of two, so that a little more data leaves the blocks unchanged.
        self.block_duration = float(2.0 ** np.round(np.log2(duration)))
        # These column names are part of the hash.
        blocks = pd.DataFrame(
            {"block": times // self.block_duration, "length": self.block_duration, "series": series}
        )
        return hash_rows(blocks, list(blocks))

    def _compute_columns(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        keys = np.full(len(rows), _NO_KEY)
        for name in (self.adapter.get_key_column(self.schema), self.schema.group):
            if name and name in rows:
                keys = np.where(rows[name].notna(), hash_rows(rows, [name]), keys)
        return {
            "digest": compute_row_digests(rows, self.schema),
            "key": keys,
            "is_test_set": get_flag_mask(rows, IS_TEST_SET),
            "is_readable": rows[PARSE_ERROR].isna().to_numpy(),
        }


def compute_row_digests(rows: pd.DataFrame, schema: Schema) -> np.ndarray:
    """Return a hash of each row's whole content, which identifies it in later ingests."""
    digests = hash_rows(rows, [*get_user_columns(rows), RAW, PARSE_ERROR])
    # A table that becomes a sequence needs new keys, so its rows must not match stored ones.
    digests = digests + np.uint64(schema.traits.is_ordered)
    if LABEL not in rows:
        return digests
    return np.where(
        rows[LABEL].notna(), digests + hash_rows(rows, [LABEL, IS_MODEL_SELECTED]), digests
    )
