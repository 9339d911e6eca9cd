"""Streams: the rows of a sequence, with access to the rows that precede each."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import Schema
from oddmill.inference.windows import SlidingWindows, compute_median_step

_MAX_BLOCK_STEPS = 64


@dataclass(frozen=True, eq=False)
class Stream:
    """The rows `values` in any order, and the integer id of each row's series."""

    values: FeatureBatch
    series_ids: np.ndarray
    _windows: dict[float, SlidingWindows] = field(default_factory=dict)

    @property
    def times(self) -> np.ndarray:
        return get_times(self.values)

    @cached_property
    def step(self) -> float:
        """The median time between the rows of a series."""
        return compute_median_step(self.times, self.series_ids)

    def get_windows(self, step: float) -> SlidingWindows:
        """Return the windows of the rows for the nominal interval `step`. They are cached."""
        if step not in self._windows:
            self._windows[step] = SlidingWindows(self.times, self.series_ids, step)
        return self._windows[step]

    def take_rows(self, positions: np.ndarray) -> FeatureBatch:
        """Return the rows at `positions`, with a `StreamIndex` as their `source_refs`."""
        return replace(self.values.take(positions), source_refs=StreamIndex(self, positions))


@dataclass(frozen=True)
class StreamIndex:
    """The `positions` of a batch's rows in their `stream`."""

    stream: Stream
    positions: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, positions=self.positions[rows])

    @staticmethod
    def concatenate(parts: list[StreamIndex]) -> StreamIndex:
        """Join `parts`. Series of different parts stay separate, even if their names are equal."""
        starts = np.cumsum([0] + [len(part.stream.series_ids) for part in parts])[:-1]
        series = [part.stream.series_ids + start for part, start in zip(parts, starts, strict=True)]
        positions = [part.positions + start for part, start in zip(parts, starts, strict=True)]
        values = FeatureBatch.concatenate([part.stream.values for part in parts])
        return StreamIndex(Stream(values, np.concatenate(series)), np.concatenate(positions))


def get_ordering_schema(schema: Schema) -> Schema:
    """Return `schema` with only the time and series columns."""
    features = {
        name: column_type
        for name, column_type in schema.features.items()
        if name in (schema.time, schema.series)
    }
    return Schema(
        features=features, time=schema.time, series=schema.series, modality=schema.modality
    )


def get_times(values: FeatureBatch) -> np.ndarray:
    """Return the time column of `values`."""
    return values.get_columns()[values.schema.time or ""]


def compute_series_ids(values: FeatureBatch, file_indices: np.ndarray | None = None) -> np.ndarray:
    """Return an integer id in [0, n) for the series of each of the n rows of `values`.

    `file_indices` is the file of each row. If the files of one series overlap in time, each is a
    separate run that merely has the same name, or none, and gets a separate id.
    """
    series_ids = np.zeros(len(values), np.int64)
    if values.schema.series:
        id_by_name: dict[str | None, int] = {}
        names = values.non_numeric_columns[values.schema.series].tolist()
        series_ids = np.array(
            [id_by_name.setdefault(name, len(id_by_name)) for name in names], np.int64
        )
    if file_indices is None or not len(file_indices) or file_indices.min() == file_indices.max():
        return series_ids
    run_keys, run_indices = np.unique(
        series_ids * (file_indices.max() + 1) + file_indices, return_inverse=True
    )
    run_series = run_keys // (file_indices.max() + 1)
    times = get_times(values)
    start_times = np.full(len(run_keys), np.inf)
    end_times = np.full(len(run_keys), -np.inf)
    np.fmin.at(start_times, run_indices, times)
    np.fmax.at(end_times, run_indices, times)
    order = np.lexsort([start_times, run_series])
    previous = order[:-1]
    following = order[1:]
    overlapping_series = run_series[following][
        (run_series[following] == run_series[previous])
        & (start_times[following] <= end_times[previous])
    ]
    separated_ids = np.where(
        np.isin(series_ids, overlapping_series), series_ids.max() + 1 + run_indices, series_ids
    )
    return np.unique(separated_ids, return_inverse=True)[1]


def get_block_step_count(row_count: int) -> int:
    """Return how many steps stay in one split. A stream of few rows gets shorter blocks."""
    return min(max(row_count // 10, 4), _MAX_BLOCK_STEPS)
