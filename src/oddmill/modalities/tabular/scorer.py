"""The scorer of tables."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from oddmill.errors import DataError
from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.feature_batch import FeatureBatch, parse_cells, parse_frame
from oddmill.inference.onnx_session import OnnxSession
from oddmill.inference.scorer import Scorer
from oddmill.modalities.tabular.explanation import explain_batch
from oddmill.parallel import run_parallel

if TYPE_CHECKING:
    import pandas as pd

_BLOCK_ROWS = 1_024


class TabularScorer(Scorer):
    """Scores a DataFrame. Columns are matched by name, and extra columns are ignored."""

    def parse_inputs(self, frame: pd.DataFrame) -> FeatureBatch:
        """Return the typed values of `frame`, or raise `DataError` if any row is invalid."""
        import pandas as pd

        if not isinstance(frame, pd.DataFrame):
            raise DataError(
                f"rows must be a pandas DataFrame, got {type(frame).__name__}",
                code="invalid_input_type",
            )
        return parse_frame(frame, self.manifest.table).require_valid(frame.index)

    def score_batch(self, batch: FeatureBatch) -> np.ndarray:
        row_count = len(batch)
        if row_count > _BLOCK_ROWS:
            starts = range(0, row_count, _BLOCK_ROWS)
            blocks = [slice(start, start + _BLOCK_ROWS) for start in starts]
            scores = run_parallel(lambda block: self.score_batch(batch.take(block)), blocks)
            return np.concatenate(scores)
        if row_count == 0:
            return np.empty(0)
        return self._score_session(self.manifest.features.transform(batch)).astype(float)

    def explain_batch(self, batch: FeatureBatch, top: int = 3) -> list[FeatureAttribution]:
        return explain_batch(
            batch, self.manifest.features, self._neighbor_session, self.score_batch, top
        )

    def compute_embeddings(self, batch: FeatureBatch) -> np.ndarray:
        """Return the feature matrix (n, p), in which similar rows are close."""
        return self.manifest.features.transform(batch)

    def make_example_batch(self) -> FeatureBatch:
        """Return one row of missing values, for a smoke test of the scorer."""
        table = self.manifest.table
        return parse_cells(table.feature_names, np.full((1, len(table.features)), None), table)

    @cached_property
    def _neighbor_session(self) -> OnnxSession:
        return OnnxSession(self._graphs["peers"])
