"""Transforms typed values into the feature matrix that all estimators take."""

import math
from collections import Counter
from functools import cached_property
from typing import Self

import numpy as np

from oddmill.base_model import FrozenModel
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.io.strings import normalize_text

SECONDS_PER_HOUR = 3_600
SECONDS_PER_DAY = 86_400
SECONDS_PER_WEEK = 604_800

_MAX_SCALED_VALUE = 1e9
_MIN_COMMON_LEVEL_SHARE = 0.05
_CATEGORY_WEIGHT = 2
_MAX_LEVELS = 50_000
_CODE_FREQUENCIES = np.sqrt([2.0, 3.0, 5.0, 7.0]) * 1000


class ColumnScaler(FrozenModel):
    """A robust centre and scale, applied in float64 so that the cast to float32 loses nothing."""

    centre: float
    scale: float

    @classmethod
    def fit(cls, column: np.ndarray) -> Self:
        """Use the median of `column`, and the median of its non-zero absolute deviations."""
        present_values = column[~np.isnan(column)].clip(-1e300, 1e300)
        centre = float(np.median(present_values)) if len(present_values) else 0.0
        deviations = np.abs(present_values[present_values != centre] - centre)
        return cls(
            centre=centre,
            scale=float(np.median(deviations)) if len(deviations) else abs(centre) or 1.0,
        )


class CategoryEncoder(FrozenModel):
    """The levels of a category that occur at least twice, most frequent first.

    The empty string is the level of missing values.
    """

    names: list[str]
    counts: list[int]

    @classmethod
    def fit(cls, column: np.ndarray) -> Self:
        """Count the levels of `column`, whose cells are text or None."""
        counts = Counter(value or "" for value in column.tolist())
        names = sorted(
            (name for name in counts if counts[name] > 1), key=lambda name: (-counts[name], name)
        )[:_MAX_LEVELS]
        return cls(names=names, counts=[counts[name] for name in names])

    @cached_property
    def _index_by_level(self) -> dict[str | None, int]:
        exact: dict[str | None, int] = {name or None: i for i, name in enumerate(self.names)}
        normalized: dict[str | None, int] = {
            normalize_text(name): i for i, name in reversed(list(enumerate(self.names)))
        }
        return {**normalized, **exact}

    @cached_property
    def level_vectors(self) -> np.ndarray:
        """One row per level, and a last one for any rare or unseen value.

        Common levels are one-hot. If there are many others, they share a few columns that contain
        their rarity and a short code, since each would look like an outlier in a separate column.
        """
        level_count = len(self.names)
        counts = np.array(self.counts)
        common_count = int((counts >= _MIN_COMMON_LEVEL_SHARE * counts.sum()).sum())
        common_count = (
            level_count if level_count - common_count <= len(_CODE_FREQUENCIES) else common_count
        )
        level = np.arange(level_count + 1)
        parts = [level[:, None] == [*range(common_count), level_count]]
        if common_count < level_count:
            is_coded = ((level >= common_count) & (level < level_count))[:, None]
            parts += [
                -np.log([*counts, 1])[:, None],
                np.cos(np.outer(level, _CODE_FREQUENCIES)) * is_coded,
            ]
        return np.hstack(parts, dtype=np.float32)

    def get_level_indices(self, column: np.ndarray) -> np.ndarray:
        """Return the row of `level_vectors` for each cell of `column`."""
        index_by_level = self._index_by_level
        unseen_index = len(self.names)
        return np.array(
            [
                index_by_level[value]
                if value in index_by_level
                else index_by_level.get(value and normalize_text(value), unseen_index)
                for value in column.tolist()
            ],
            np.intp,
        )


class FeatureTransformer(FrozenModel):
    """Builds the feature matrix.

    Its columns are, in order: scaled numbers and booleans; a missing-value indicator for each
    column that had missing values in training, and one for all other columns; the cycles of
    timestamps; and categories. A timestamp is never encoded as an instant, which would make every
    later row an anomaly.

    Attributes:
        scalings: The scaler of each number and boolean column.
        blanks: The columns that have a missing-value indicator.
        cycles: The periods in seconds that are encoded for each timestamp column.
        categories: The encoder of each category column.
    """

    scalings: dict[str, ColumnScaler]
    blanks: list[str]
    cycles: dict[str, list[int]]
    categories: dict[str, CategoryEncoder]

    @classmethod
    def fit(cls, batch: FeatureBatch) -> Self:
        """Fit the transformer to the training rows in `batch`."""
        columns = batch.get_columns()
        column_types = batch.schema.features
        scaled = [
            *batch.schema.numeric_columns,
            *(name for name in column_types if column_types[name] == "boolean"),
        ]
        return cls(
            scalings={name: ColumnScaler.fit(columns[name]) for name in scaled},
            blanks=[name for name in scaled if np.isnan(columns[name]).any()],
            cycles={
                name: [
                    period
                    for period in (SECONDS_PER_DAY, SECONDS_PER_WEEK)
                    if _detect_cycle(columns[name], period, batch.numeric_values)
                ]
                for name in column_types
                if column_types[name] == "timestamp"
            },
            categories={
                name: CategoryEncoder.fit(columns[name])
                for name in column_types
                if column_types[name] == "category"
            },
        )

    @cached_property
    def source_columns(self) -> list[str | None]:
        """The table column behind each column of the matrix."""
        sources: list[str | None] = [*self.scalings, *self.blanks, None]
        for name, periods in self.cycles.items():
            sources += [name] * (2 * len(periods))
        for name, encoder in self.categories.items():
            sources += [name] * encoder.level_vectors.shape[1]
        return sources

    @cached_property
    def column_weights(self) -> np.ndarray:
        """The weight of each matrix column, so that a category's many columns do not dominate."""
        widths = {name: encoder.level_vectors.shape[1] for name, encoder in self.categories.items()}
        return np.array(
            [
                min(_CATEGORY_WEIGHT / widths.get(name or "", 1), 1) ** 0.5
                for name in self.source_columns
            ]
        )

    @cached_property
    def _scaling_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scalings = self.scalings.values()
        indicator_columns = set(self.blanks)
        return (
            np.array([scaling.centre for scaling in scalings]),
            np.array([scaling.scale for scaling in scalings]),
            np.array([name in indicator_columns for name in self.scalings], bool),
        )

    def transform(self, batch: FeatureBatch) -> np.ndarray:
        """Return the float32 matrix of `batch`, of shape (n, len(source_columns))."""
        centres, scales, has_indicator = self._scaling_arrays
        numbers = batch.numeric_values
        scaled_count = len(centres)
        if numbers.shape[1] < scaled_count:
            booleans = list(self.scalings)[numbers.shape[1] :]
            numbers = np.column_stack(
                [numbers, *(batch.non_numeric_columns[name] for name in booleans)]
            )
        matrix = np.zeros((len(numbers), len(self.source_columns)), np.float32)
        scaled = matrix[:, :scaled_count]
        scaled[:] = np.maximum(
            np.minimum((numbers - centres) / scales, _MAX_SCALED_VALUE), -_MAX_SCALED_VALUE
        )
        start = scaled_count + len(self.blanks) + 1
        is_missing = np.isnan(scaled)
        if is_missing.any():
            scaled[is_missing] = 0
            matrix[:, scaled_count : start - 1] = is_missing[:, has_indicator]
            matrix[:, start - 1] = is_missing[:, ~has_indicator].any(axis=1)
        for name, periods in self.cycles.items():
            for period in periods:
                angle = batch.non_numeric_columns[name] % period * (2 * math.pi / period)
                matrix[:, start : start + 2].T[:] = np.nan_to_num([np.sin(angle), np.cos(angle)])
                start += 2
        for name, encoder in self.categories.items():
            vectors = encoder.level_vectors
            matrix[:, start : start + vectors.shape[1]] = vectors[
                encoder.get_level_indices(batch.non_numeric_columns[name])
            ]
            start += vectors.shape[1]
        return matrix


def _detect_cycle(seconds: np.ndarray, period: int, numbers: np.ndarray) -> bool:
    """Return whether the rows span `period` twice, and their count or their values follow it."""
    import pandas as pd

    is_present = ~np.isnan(seconds)
    seconds = seconds[is_present]
    numbers = numbers[is_present]
    if len(seconds) < 50 or np.ptp(seconds) < 2 * period:
        return False
    bin_seconds = 3 * SECONDS_PER_HOUR if period == SECONDS_PER_DAY else SECONDS_PER_DAY
    bin_count = period // bin_seconds
    bins = (seconds % period // bin_seconds).astype(int)
    # Only a pattern that both halves of the time span show will hold for later rows.
    is_first_half = seconds < seconds.min() + np.ptp(seconds) / 2
    profiles = []
    for mask in (is_first_half, ~is_first_half):
        span = np.arange(seconds[mask].min() // bin_seconds, seconds[mask].max() // bin_seconds + 1)
        exposure = np.bincount(span.astype(int) % bin_count, minlength=bin_count).clip(1)
        rate = np.bincount(bins[mask], minlength=bin_count) / exposure
        ranks = pd.DataFrame(numbers[mask]).rank(pct=True)
        means = ranks.groupby(bins[mask]).mean().reindex(range(bin_count)).fillna(0.5).to_numpy()
        profiles.append(np.column_stack([rate / rate.mean() - 1, (means - 0.5) * 12**0.5]))
    noise_level = 8 * bin_count**0.5 / len(seconds)
    return bool(((profiles[0] * profiles[1]).mean(axis=0) > 0.05 + noise_level).any())
