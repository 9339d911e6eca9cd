"""Carries the state of a stream from chunk to chunk."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.dataset.source import prefix_errors_with_table
from oddmill.errors import DataError
from oddmill.inference.chunk import Chunk
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.streams import get_ordering_schema
from oddmill.io.files import read_json

if TYPE_CHECKING:
    import pandas as pd

    from oddmill.modalities.timeseries.scorer import TimeSeriesScorer

MAX_MERGED_CHUNK_CELLS = 16_000_000
_MAX_MERGED_CHUNK_ROWS = 1_000_000


class StreamStateTracker:
    """Carries the stream state across chunks, across files and, in `state_file`, across commands.

    Chunks are merged up to `MAX_MERGED_CHUNK_CELLS`. Rows may be in any order within a merged
    chunk, but the merged chunks must be in time order.
    """

    def __init__(self, scorer: TimeSeriesScorer, state_file: Path | None) -> None:
        self.scorer = scorer
        self.state = read_json(state_file) if state_file and state_file.exists() else None
        self._ordering_batches: list[FeatureBatch] = []

    def attach_context(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Merge the `chunks` of one file, and yield them with each row linked to its window."""
        pending: list[Chunk] = []
        for chunk in chunks:
            column_count = len(chunk.values.schema.features)
            max_rows = min(MAX_MERGED_CHUNK_CELLS // column_count, _MAX_MERGED_CHUNK_ROWS)
            if sum(map(len, pending)) >= max_rows:
                merged = Chunk.concatenate(pending)
                pending = []
                yield self._advance_stream(merged)
            pending.append(chunk)
        yield self._advance_stream(Chunk.concatenate(pending))

    def get_events(self, scores: pd.DataFrame) -> pd.DataFrame:
        """Merge alarms into events. `scores` covers every row that `attach_context` yielded."""
        return self.scorer.build_events(FeatureBatch.concatenate(self._ordering_batches), scores)

    def _advance_stream(self, chunk: Chunk) -> Chunk:
        # Files of a directory that overlap in time are separate series.
        allow_restart = bool(self._ordering_batches) and not chunk.start
        with prefix_errors_with_table(chunk.file):
            try:
                values = self.scorer.continue_stream(chunk.values, self.state, allow_restart)
            except DataError as error:
                if not chunk.start:
                    raise
                raise DataError(
                    f"some rows after the first {chunk.start:,} have an earlier time than those"
                    " before them; a file of this length must be sorted by time",
                    code="rows_out_of_order",
                ) from error
        self.state = self.scorer.get_final_state(values)
        self._ordering_batches.append(values.select_columns(get_ordering_schema(values.schema)))
        return replace(chunk, values=values)
