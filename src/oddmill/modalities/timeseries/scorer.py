"""The scorer of time series. A row's score depends on the row and on its preceding window."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from oddmill.errors import DataError
from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.events import make_events_frame
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.manifest import SequenceMetadata
from oddmill.inference.onnx_session import OnnxSession, get_chunk_row_count
from oddmill.inference.streams import Stream, StreamIndex, compute_series_ids, get_times
from oddmill.inference.windows import MAX_GAP_STEPS, PADDING_VALUE
from oddmill.modalities.tabular.scorer import TabularScorer
from oddmill.modalities.timeseries.inputs import WindowInputBuilder
from oddmill.modalities.timeseries.stream_state import (
    StreamState,
    deserialize_state,
    serialize_state,
)
from oddmill.parallel import run_parallel

if TYPE_CHECKING:
    import pandas as pd

_BLOCK_ROWS = 512
# The forecast error, in standard deviations, above which a change counts as abrupt.
_ABRUPT_CHANGE_DEVIATIONS = 3
EVENT_GAP_STEPS = 5


class TimeSeriesScorer(TabularScorer):
    """Takes a DataFrame with one or more series, whose rows may be in any order.

    `score` adds the column `uncertainty`: the entropy of the SRNN's prior before each row.
    """

    @cached_property
    def input_builder(self) -> WindowInputBuilder:
        return WindowInputBuilder(self.manifest.features, self._sequence.step)

    def score(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self._make_results_frame(self.parse_inputs(frame), frame.index)

    def score_stream(
        self, frame: pd.DataFrame, state: StreamState | None = None
    ) -> tuple[pd.DataFrame, StreamState]:
        """Score the next chunk of a stream, with the same result as scoring the whole stream.

        Args:
            frame: The new rows.
            state: The state that the previous call returned, or None for the first chunk.

        Returns:
            The scores, and the new state, which is JSON-serialisable.

        Raises:
            StaleStateError: Another scorer created `state`.
            DataError: `state` is malformed, or a row precedes the end of its series in `state`.
        """
        values = self.continue_stream(super().parse_inputs(frame), state)
        return self._make_results_frame(values, frame.index), self.get_final_state(values)

    def events(self, frame: pd.DataFrame, gap: float = EVENT_GAP_STEPS) -> pd.DataFrame:
        """Return one row per event: a series' alarms, consecutive or at most `gap` steps apart."""
        values = self.parse_inputs(frame)
        return self.build_events(values, self._make_results_frame(values, frame.index), gap)

    def build_events(
        self, values: FeatureBatch, scores: pd.DataFrame, gap: float = EVENT_GAP_STEPS
    ) -> pd.DataFrame:
        """Like `events`, for `values` whose `scores` are already computed."""
        import pandas as pd

        schema = values.schema
        step = self._sequence.step
        rows = values.to_frame()
        series = rows[schema.series] if schema.series else pd.Series(0, rows.index, name="series")
        events = make_events_frame(
            series, get_times(values), scores, gap * step, MAX_GAP_STEPS * step
        )
        for time_column, index_column in (("start", "first"), ("end", "last"), ("peak", "peak")):
            events[time_column] = rows[schema.time].array[events[index_column]]
        return events.drop(columns=["first", "last", *(() if schema.series else ["series"])])

    def forecast(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the SRNN's one-step forecast of each row of `frame`.

        Each numeric column NAME gives `NAME_expected`, and the 90% interval `NAME_low` to
        `NAME_high`. `log_likelihood` is the log density of the observed values.
        """
        import pandas as pd

        values = self.parse_inputs(frame)
        scalings = self.manifest.features.scalings
        outputs = self._run_session(self._forecast_session, values)
        mean, _, low, high = np.split(outputs["forecast"][:, 1:].astype(float), 4, axis=1)
        margin = (self._sequence.interval_scale - 1) * (high - low) / 2
        statistics = {"expected": mean, "low": low - margin, "high": high + margin}
        log_likelihood = outputs["log_likelihood"].astype(float)
        columns: dict[str, np.ndarray] = {}
        for index, name in enumerate(values.schema.model_input_schema.numeric_columns):
            scaling = scalings[name]
            for suffix, statistic in statistics.items():
                columns[f"{name}_{suffix}"] = scaling.centre + scaling.scale * statistic[:, index]
            if index in self._sequence.forecast_columns:
                log_likelihood -= np.log(scaling.scale) * ~np.isnan(values.numeric_values[:, index])
        return pd.DataFrame(columns | {"log_likelihood": log_likelihood}, frame.index)

    def parse_inputs(self, frame: pd.DataFrame) -> FeatureBatch:
        return self.continue_stream(super().parse_inputs(frame), None)

    def continue_stream(
        self, values: FeatureBatch, state: StreamState | None, allow_restart: bool = False
    ) -> FeatureBatch:
        """Return `values` as rows of a stream that begins with the rows of `state`.

        With `allow_restart`, a series that goes back in time discards its rows in `state`.

        Raises:
            DataError: A series goes back in time, and `allow_restart` is false.
        """
        previous = values.take(slice(0)) if state is None else deserialize_state(state, self)
        start = len(previous)
        combined = FeatureBatch.concatenate([previous, values])
        stream = Stream(combined, compute_series_ids(combined))
        last_times = np.full(len(combined), -np.inf)
        np.maximum.at(last_times, stream.series_ids[:start], stream.times[:start])
        out_of_order = np.flatnonzero(stream.times[start:] < last_times[stream.series_ids[start:]])
        if not len(out_of_order):
            return stream.take_rows(np.arange(start, len(combined)))
        if not allow_restart:
            raise DataError(
                f"the row at position {out_of_order[0]} precedes the last row of its series in the"
                " stream state; send the chunks of a stream in time order",
                code="rows_out_of_order",
            )
        is_stale = np.isin(stream.series_ids[:start], stream.series_ids[start + out_of_order])
        return self.continue_stream(values, serialize_state(previous.take(~is_stale), self))

    def get_final_state(self, values: FeatureBatch) -> StreamState:
        """Return the state after the last row of the stream that `values` belong to."""
        stream = values.source_refs.stream
        indices = stream.get_windows(self._sequence.step).get_state_rows()
        return serialize_state(stream.values.take(indices), self)

    def conform_to_schema(self, values: FeatureBatch) -> FeatureBatch:
        if values.schema == self.manifest.table or not isinstance(values.source_refs, StreamIndex):
            return super().conform_to_schema(values)
        stream = values.source_refs.stream
        conformed = super().conform_to_schema(stream.values)
        return Stream(conformed, stream.series_ids).take_rows(values.source_refs.positions)

    def compute_outputs(self, values: FeatureBatch) -> dict[str, np.ndarray]:
        outputs = self._run_session(self._score_session, values)
        return {name: output.astype(float) for name, output in outputs.items()}

    def score_batch(self, values: FeatureBatch) -> np.ndarray:
        return self.compute_outputs(values)["score"]

    def explain_batch(self, values: FeatureBatch, top: int = 3) -> list[FeatureAttribution]:
        """Attribute each score to at most `top` columns, by ablation.

        A column's contribution is the decrease in the score when its part of the window is replaced
        by the baseline window. After an abrupt change its expected value is the forecast, and
        otherwise its typical value.
        """
        names = list(values.schema.model_input_schema.features)
        source_columns = [*self.manifest.features.source_columns, None]
        feature_masks = np.array([[source == name for source in source_columns] for name in names])
        baseline = np.array(self._sequence.baseline_window, np.float32)
        columns = values.get_columns()
        attributions: list[FeatureAttribution] = []
        for row in range(len(values)):
            x = self.input_builder(values.take(slice(row, row + 1)), "x")
            ablated = np.where(feature_masks[:, None] & (x[..., -1:] != PADDING_VALUE), baseline, x)
            scores = self._score_session(np.concatenate([x, ablated]))
            contributions = scores[0] - scores[1:]
            min_contribution = max(0.1 * contributions.max(), 0.05)
            mean, variance = np.split(self._forecast_session(x)[0, 1:], 4)[:2]
            is_abrupt = np.abs(x[0, -1, :-1] - mean) > _ABRUPT_CHANGE_DEVIATIONS * np.sqrt(variance)
            for rank, column in enumerate(np.argsort(-contributions)[:top]):
                if rank == 0 or contributions[column] > min_contribution:
                    name = names[column]
                    feature = feature_masks[column].argmax()
                    observed = _convert_cell(columns[name][row])
                    expected = self._unscale_value(name, mean[feature] if is_abrupt[feature] else 0)
                    contribution = float(contributions[column])
                    attributions.append(
                        FeatureAttribution(row, name, observed, expected, contribution)
                    )
        return attributions

    def compute_embeddings(self, values: FeatureBatch) -> np.ndarray:
        return self.manifest.features.transform(values.drop_ordering_columns())

    def make_example_batch(self) -> FeatureBatch:
        return self.continue_stream(super().make_example_batch(), None)

    @cached_property
    def _sequence(self) -> SequenceMetadata:
        assert self.manifest.sequence is not None
        return self.manifest.sequence

    @cached_property
    def _forecast_session(self) -> OnnxSession:
        return OnnxSession(self._graphs["forecast"])

    def _unscale_value(self, name: str, scaled: float) -> Any:
        """Return `scaled` in the units of column `name`, or a categorical one's first level."""
        features = self.manifest.features
        if name in features.scalings:
            return float(features.scalings[name].centre + features.scalings[name].scale * scaled)
        levels = features.categories.get(name)
        return levels.names[0] if levels and levels.names else None

    def _make_results_frame(self, values: FeatureBatch, index: pd.Index) -> pd.DataFrame:
        from oddmill.inference.result_frames import make_results_frame

        outputs = self.compute_outputs(values)
        frame = make_results_frame(outputs["score"], *self.apply_threshold(outputs["score"]), index)
        return frame.assign(uncertainty=outputs["uncertainty"])

    def _run_session(self, session: OnnxSession, values: FeatureBatch) -> dict[str, np.ndarray]:
        def run_block(block: slice) -> list[dict[str, np.ndarray]]:
            x = self.input_builder(rows.take(block), "x")
            size = 2 * get_chunk_row_count(x.shape)
            return [session.run({"x": x[i : i + size]}) for i in range(0, len(x), size)]

        # An empty batch still needs outputs of the right shapes.
        rows = values if len(values) else self.make_example_batch()
        # Fill the stream's cache of windows before the threads share it.
        rows.source_refs.stream.get_windows(self._sequence.step)
        blocks = [slice(i, i + _BLOCK_ROWS) for i in range(0, len(rows), _BLOCK_ROWS)]
        chunks = [chunk for outputs in run_parallel(run_block, blocks) for chunk in outputs]
        return {
            name: np.concatenate([chunk[name] for chunk in chunks])[: len(values)]
            for name in chunks[0]
        }


def _convert_cell(cell: Any) -> Any:
    """Return None for NaN, a Python float for a NumPy float, and any other value unchanged."""
    if cell != cell:
        return None
    return float(cell) if isinstance(cell, float) else cell
