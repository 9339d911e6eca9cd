"""The interface between a modality and ingestion, validation and sampling."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from oddmill.inference.feature_batch import FeatureBatch, parse_frame
from oddmill.inference.schema import Schema

if TYPE_CHECKING:
    from oddmill.dataset.batch_rows import ChunkReader
    from oddmill.dataset.row_matcher import RowMatcher
    from oddmill.dataset.staging import StagingArea
    from oddmill.validation.contract import Expectation


class TimePositions(NamedTuple):
    """The time and series of each row, and the duration of a block that shares one split key."""

    times: np.ndarray | pd.Series
    series: pd.Series | str
    block_duration: float


class DataAdapter(ABC):
    """The defaults suit rows that are independent of each other."""

    @abstractmethod
    def build_expectations(self, rows: pd.DataFrame, schema: Schema) -> list[Expectation]:
        """Return the expectations on columns that these presumed normal `rows` satisfy."""

    def load_features(
        self, rows: pd.DataFrame, schema: Schema, context_rows: pd.DataFrame | None = None
    ) -> FeatureBatch:
        """Return the features of stored `rows`, with the context that a scorer needs.

        Args:
            rows: Typed rows.
            schema: Their schema.
            context_rows: The frame from which `rows` were selected, with the same index.
        """
        return parse_frame(rows, schema).require_valid(rows.index)

    def get_key_column(self, schema: Schema) -> str | None:
        """Return the column whose value decides the split of a row that has no group."""
        return None

    def merge_split_keys(
        self, staged: StagingArea, matcher: RowMatcher, is_new: np.ndarray, keys: np.ndarray
    ) -> np.ndarray:
        """Return `keys`, changed so that new rows share the split of their near-duplicates."""
        return keys

    def select_time_columns(
        self, rows: pd.DataFrame, schema: Schema, table_index: int
    ) -> pd.DataFrame:
        """Return the columns that `locate_rows` needs. Called if `traits.dependence` exceeds 1."""
        raise NotImplementedError

    def locate_rows(
        self, time_columns: pd.DataFrame, schema: Schema, block_duration: float | None
    ) -> TimePositions:
        """Locate rows in time. `block_duration` is that of the stored rows, if there are any."""
        raise NotImplementedError

    def find_adjacent_rows(self, values: FeatureBatch, indices: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that are correlated with those at `indices` by proximity."""
        return np.zeros(len(values), bool)

    def sample_segments(self, chunks: ChunkReader, schema: Schema, max_rows: int) -> pd.DataFrame:
        """Return about `max_rows` rows that keep their context, or all rows if they are small."""
        return pd.concat(chunks(None), ignore_index=True)
