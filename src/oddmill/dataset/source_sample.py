"""Samples a source in one pass, for inferring settings and a contract."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddmill.dataset.column_types import TYPE_INFERENCE_ROWS
from oddmill.dataset.source import Source
from oddmill.dataset.store import SAMPLE_SEED
from oddmill.io.table import Table
from oddmill.progress import track_row_progress

MAX_SAMPLE_CELLS = 4_000_000
_SAMPLE_ROW_BOUNDS = (1_000, 200_000)


@dataclass(frozen=True)
class SourceSample:
    """A sample of each table. For a small source, both lists contain all rows.

    Attributes:
        row_count: The number of rows in the source.
        tables: The uniform sample plus each table's first rows, which show counters and row order.
        uniform_samples: A uniform sample of the source's rows, by table.
    """

    row_count: int
    tables: list[Table]
    uniform_samples: list[Table]


@dataclass(frozen=True)
class _SampledChunk:
    """Rows with their random priorities. `is_head` marks those that stay at any priority."""

    table: Table
    priorities: np.ndarray
    is_head: np.ndarray

    def filter_rows(self, threshold: float) -> _SampledChunk:
        mask = self.is_head | (self.priorities <= threshold)
        if mask.all():
            return self
        return _SampledChunk(self.table.take(mask), self.priorities[mask], self.is_head[mask])


def sample_source(source: Source, table_names: Sequence[str]) -> SourceSample:
    """Sample the tables `table_names` by keeping the rows with the lowest random priorities."""
    rng = np.random.default_rng(SAMPLE_SEED)
    chunks_by_table: dict[str, list[_SampledChunk]] = {name: [] for name in table_names}
    row_count = 0
    sample_size = 0
    threshold = 1.0
    lowest_priorities = np.empty(0)
    for name in table_names:
        table_start = row_count
        for table in track_row_progress(source.iter_chunks(name), lambda table: len(table.frame)):
            chunk_size, column_count = table.frame.shape
            if not sample_size:
                max_rows = MAX_SAMPLE_CELLS // max(column_count, 1)
                sample_size = int(np.clip(max_rows, *_SAMPLE_ROW_BOUNDS))
            head_size = max(TYPE_INFERENCE_ROWS // len(table_names), 100)
            is_head = row_count + np.arange(chunk_size) < max(sample_size, table_start + head_size)
            chunk = _SampledChunk(table, rng.random(chunk_size), is_head).filter_rows(threshold)
            chunks_by_table[name].append(chunk)
            row_count += chunk_size
            new_priorities = chunk.priorities[chunk.priorities <= threshold]
            lowest_priorities = np.append(lowest_priorities, new_priorities)
            if len(lowest_priorities) > 1.5 * sample_size:
                lowest_priorities = np.partition(lowest_priorities, sample_size)[:sample_size]
                threshold = lowest_priorities.max()
                chunks_by_table = {
                    table_name: _compact_chunks(chunks, threshold)
                    for table_name, chunks in chunks_by_table.items()
                }
    if len(lowest_priorities) > sample_size:
        threshold = np.partition(lowest_priorities, sample_size)[:sample_size].max()
    samples = [_compact_chunks(chunks, threshold)[0] for chunks in chunks_by_table.values()]
    return SourceSample(
        row_count,
        [sample.table for sample in samples],
        [sample.table.take(sample.priorities <= threshold) for sample in samples],
    )


def _compact_chunks(chunks: list[_SampledChunk], threshold: float) -> list[_SampledChunk]:
    """Filter `chunks` by `threshold`, and merge them into at most one."""
    chunks = [chunk.filter_rows(threshold) for chunk in chunks]
    if len(chunks) < 2:
        return chunks
    table = Table.concatenate(chunk.table for chunk in chunks)
    priorities = np.concatenate([chunk.priorities for chunk in chunks])
    is_head = np.concatenate([chunk.is_head for chunk in chunks])
    return [_SampledChunk(table, priorities, is_head)]
