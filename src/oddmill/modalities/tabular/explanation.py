"""Attributes a row's score to the columns whose replacement lowers it most.

A column is replaced by its typical value among the row's neighbours: the training rows that are
nearest in all other columns. This needs only scores, so it works for any detector.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import numpy as np

from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.features import SECONDS_PER_DAY, FeatureTransformer
from oddmill.inference.onnx_session import OnnxSession

_MAX_CANDIDATE_COLUMNS = 10
_BLOCK_ROWS = 256


def encode_columns(batch: FeatureBatch, features: FeatureTransformer) -> np.ndarray:
    """Return the columns of `batch` as float64, with categories as level indices."""
    return np.column_stack(
        [
            features.categories[name].get_level_indices(column)
            if name in features.categories
            else column
            for name, column in batch.get_columns().items()
        ]
    ).astype(float)


def explain_batch(
    batch: FeatureBatch,
    features: FeatureTransformer,
    neighbor_session: OnnxSession,
    score_batch: Callable[[FeatureBatch], np.ndarray],
    top: int,
) -> list[FeatureAttribution]:
    """Return up to `top` attributions per row of `batch`, in row order and then by importance.

    Args:
        features: The transformer of the model.
        neighbor_session: Runs the graph from `export_neighbors_graph`.
        score_batch: Returns the scores of a batch.
    """
    explainer = _Explainer(batch, features, neighbor_session, score_batch)
    attributions: list[FeatureAttribution] = []
    for start in range(0, len(batch), _BLOCK_ROWS):
        block = batch.take(np.arange(start, min(start + _BLOCK_ROWS, len(batch))))
        attributions += [
            attribution._replace(row=start + attribution.row)
            for attribution in explainer.compute_attributions(block, top)
        ]
    return sorted(attributions, key=lambda attribution: attribution.row)


class _Explainer:
    def __init__(
        self,
        example_batch: FeatureBatch,
        features: FeatureTransformer,
        neighbor_session: OnnxSession,
        score_batch: Callable[[FeatureBatch], np.ndarray],
    ) -> None:
        self.features = features
        self.neighbor_session = neighbor_session
        self.score_batch = score_batch
        self.column_types = example_batch.schema.features
        self.names = list(self.column_types)
        # (table columns, matrix columns): which matrix columns derive from each table column.
        self.source_mask = (
            np.array(features.source_columns, object) == np.array(self.names, object)[:, None]
        )

    def compute_attributions(self, batch: FeatureBatch, top: int) -> list[FeatureAttribution]:
        """Greedily replace each row's best column, while that lowers its score enough."""
        row_count = len(batch)
        attributions: list[FeatureAttribution] = []
        candidate_columns = self._select_candidate_columns(batch)
        row_indices = np.repeat(np.arange(row_count), candidate_columns.shape[1])
        scores = self.score_batch(batch)
        first_gain = np.zeros(row_count)
        is_available: np.ndarray = np.ones(candidate_columns.shape, bool)
        for iteration in range(min(top, candidate_columns.shape[1])):
            variants = self._replace_with_typical(
                batch.take(row_indices), candidate_columns.ravel()
            )
            gains = np.where(
                is_available,
                scores[:, None] - self.score_batch(variants).reshape(is_available.shape),
                -np.inf,
            )
            best = gains.argmax(axis=1)
            gain = gains.max(axis=1)
            is_significant = (
                gain > np.maximum(0.1 * first_gain, 0.05) if iteration else np.ones(row_count, bool)
            )
            replaced = variants.take(np.arange(row_count) * is_available.shape[1] + best)
            original_columns = batch.get_columns()
            replaced_columns = replaced.get_columns()
            for row in np.flatnonzero(is_significant):
                name = self.names[candidate_columns[row, best[row]]]
                observed = self._format_value(name, original_columns[name][row])
                expected = self._format_value(name, replaced_columns[name][row])
                attributions.append(
                    FeatureAttribution(int(row), name, observed, expected, float(gain[row]))
                )
            is_available[np.arange(row_count), best] = False
            is_available[~is_significant] = False
            batch = replaced
            scores = np.where(is_significant, scores - gain, scores)
            first_gain = first_gain if iteration else gain
        return attributions

    def _select_candidate_columns(self, batch: FeatureBatch) -> np.ndarray:
        """Return the column indices to try for each row: those farthest from its neighbours."""
        row_count = len(batch)
        if len(self.names) <= _MAX_CANDIDATE_COLUMNS:
            return np.tile(np.arange(len(self.names)), (row_count, 1))
        x = self.features.transform(batch)
        residuals = (
            self._query_neighbors(x, np.ones_like(x), np.zeros(row_count, np.int64))[1]
            @ self.source_mask.T
        )
        for column_index, (name, column) in enumerate(batch.get_columns().items()):
            if name in self.features.scalings and name not in self.features.blanks:
                residuals[np.isnan(column), column_index] = np.inf
        return np.argsort(-residuals, axis=1, kind="stable")[:, :_MAX_CANDIDATE_COLUMNS]

    def _query_neighbors(
        self, x: np.ndarray, column_mask: np.ndarray, column: np.ndarray
    ) -> list[np.ndarray]:
        """Return the neighbours' values in `column`, and the squared residual per matrix column."""
        output = self.neighbor_session(x, column_mask.astype(np.float32), column.astype(np.int64))
        return np.split(output, [output.shape[1] - x.shape[1]], axis=1)

    def _replace_with_typical(self, variants: FeatureBatch, columns: np.ndarray) -> FeatureBatch:
        """Replace, in place, the value in each row's entry of `columns` by the typical one."""
        neighbor_values = self._query_neighbors(
            self.features.transform(variants), ~self.source_mask[columns], columns
        )[0]
        cells = variants.get_columns()
        for column_index in np.unique(columns):
            name = self.names[column_index]
            is_selected = columns == column_index
            cells[name][is_selected] = self._compute_typical_values(
                name, neighbor_values[is_selected]
            )
        return variants

    def _compute_typical_values(self, name: str, neighbor_values: np.ndarray) -> np.ndarray:
        """Return the neighbours' most frequent category, or their median value."""
        if name in self.features.categories:
            levels = self.features.categories[name].names
            counts = (neighbor_values[:, :, None] == neighbor_values[:, None, :]).sum(axis=2)
            mode_indices = (counts * (neighbor_values < len(levels))).argmax(axis=1)
            modes = np.take_along_axis(neighbor_values, mode_indices[:, None], 1)[:, 0]
            level_names = np.array([level or None for level in levels] + ["(rare)"], object)
            return level_names[modes.astype(int)]
        sort_keys = (
            neighbor_values % SECONDS_PER_DAY
            if self.column_types[name] == "timestamp"
            else neighbor_values
        )
        median_indices = np.argsort(sort_keys, axis=1)[:, neighbor_values.shape[1] // 2]
        return np.take_along_axis(neighbor_values, median_indices[:, None], 1)[:, 0]

    def _format_value(self, name: str, value: Any) -> Any:
        column_type = self.column_types[name]
        if column_type == "category" or np.isnan(value):
            return value if column_type == "category" else None
        if column_type == "timestamp":
            return datetime.fromtimestamp(value, UTC).strftime("%a %H:%M")
        return bool(value) if column_type == "boolean" else float(value)
