"""Ingestion, validation and sampling of time series."""

import numpy as np
import pandas as pd

from oddmill.dataset.adapter import DataAdapter, TimePositions
from oddmill.dataset.batch_rows import ChunkReader
from oddmill.dataset.rows import FILE, add_missing_feature_columns, build_stream
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import Schema
from oddmill.inference.streams import get_block_step_count, get_ordering_schema
from oddmill.inference.windows import WINDOW_LENGTH
from oddmill.modalities.timeseries.segments import sample_contiguous_segments
from oddmill.validation.contract import Expectation, infer_column_expectations


class TimeSeriesAdapter(DataAdapter):
    """Keeps rows in streams, so that each row can be read with its window."""

    def build_expectations(self, rows: pd.DataFrame, schema: Schema) -> list[Expectation]:
        return infer_column_expectations(rows, schema)

    def load_features(
        self, rows: pd.DataFrame, schema: Schema, context_rows: pd.DataFrame | None = None
    ) -> FeatureBatch:
        context_rows = rows if context_rows is None else context_rows
        return build_stream(context_rows, schema).take_rows(
            context_rows.index.get_indexer(rows.index)
        )

    def select_time_columns(
        self, rows: pd.DataFrame, schema: Schema, table_index: int
    ) -> pd.DataFrame:
        names = list(get_ordering_schema(schema).features)
        columns = add_missing_feature_columns(rows, schema)[names]
        return columns.copy().assign(**{FILE: np.int32(table_index)})

    def locate_rows(
        self, time_columns: pd.DataFrame, schema: Schema, block_duration: float | None
    ) -> TimePositions:
        stream = build_stream(time_columns, get_ordering_schema(schema))
        return TimePositions(
            stream.times,
            time_columns[schema.series] if schema.series else "",
            block_duration or get_block_step_count(len(time_columns)) * stream.step,
        )

    def find_adjacent_rows(self, values: FeatureBatch, indices: np.ndarray) -> np.ndarray:
        stream = values.source_refs.stream
        positions = values.source_refs.positions
        max_distance = min(get_block_step_count(len(values)) // 2, WINDOW_LENGTH // 2)
        windows = stream.get_windows(stream.step)
        return windows.get_neighbor_mask(positions[indices], max_distance)[positions]

    def sample_segments(self, chunks: ChunkReader, schema: Schema, max_rows: int) -> pd.DataFrame:
        return sample_contiguous_segments(chunks, schema, max_rows)
