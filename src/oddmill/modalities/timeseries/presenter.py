"""Requests, batch scoring and previews for time series."""

from io import BytesIO
from pathlib import Path
from typing import Any, cast

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.requests import RequestBatch
from oddmill.inference.scorer import Scorer
from oddmill.inference.streams import get_times
from oddmill.modalities.presenter import MediaPreview, RenderedPrediction
from oddmill.modalities.tabular.presenter import TabularPresenter
from oddmill.modalities.timeseries.scorer import TimeSeriesScorer
from oddmill.modalities.timeseries.stream_tracker import StreamStateTracker

_STEPS_BEFORE = 90
_STEPS_AFTER = 30


class TimeSeriesPresenter(TabularPresenter):
    """Adds the stream state to tabular requests and responses."""

    request_description = (
        f"{TabularPresenter.request_description} To continue a stream, send"
        ' {"inputs": [records], "state": STATE} with the state from the last response.'
    )
    response_fields = {"state": {"type": ["object", "null"]}}
    output_options = ("events", "state")

    def decode_request(
        self, body: bytes, content_type: str, header: bytes, scorer: Scorer
    ) -> RequestBatch:
        """The state belongs to the pooled `scorer`, whichever version scores the rows."""
        scorer = cast(TimeSeriesScorer, scorer)
        rows = super().decode_request(body, content_type, header, scorer)
        rows.values = scorer.continue_stream(rows.values, rows.state)
        rows.response_fields = {"state": scorer.get_final_state(rows.values)}
        return rows

    def create_stream_tracker(self, scorer: Scorer, state_file: Path | None) -> StreamStateTracker:
        return StreamStateTracker(cast(TimeSeriesScorer, scorer), state_file)

    def render_prediction(
        self, scorer: Scorer, values: FeatureBatch, index: int, path: Path | None
    ) -> RenderedPrediction:
        scorer = cast(TimeSeriesScorer, scorer)
        stream = scorer.continue_stream(values, None)
        row = stream.take(slice(index, index + 1))
        numeric_columns = stream.schema.model_input_schema.numeric_columns
        attributions = scorer.explain_batch(row)
        columns = [item.column for item in attributions if item.column in numeric_columns]
        columns = columns or list(numeric_columns[:3])
        preview = plot_series_window(stream, index, columns) if columns else None
        return RenderedPrediction(attributions, preview, scorer.score_batch(row)[0])


def plot_series_window(stream: FeatureBatch, row: int, columns: list[str]) -> MediaPreview:
    """Plot the numeric `columns` of the series that contains `row`, with that row marked."""
    from matplotlib.figure import Figure

    series_ids = stream.source_refs.stream.series_ids
    times = get_times(stream)
    series_rows = np.flatnonzero(series_ids == series_ids[row])
    series_rows = series_rows[np.argsort(times[series_rows], kind="stable")]
    position = int(np.flatnonzero(series_rows == row)[0])
    plotted_rows = series_rows[max(position - _STEPS_BEFORE, 0) : position + _STEPS_AFTER]
    offsets = np.arange(len(plotted_rows)) - min(position, _STEPS_BEFORE)

    figure = Figure((8, 0.6 + 1.4 * len(columns)), layout="constrained")
    panels: Any = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    for axes, name in zip(panels, columns, strict=True):
        column = stream.get_columns()[name]
        axes.plot(offsets, column[plotted_rows], color="#2a6fb0", linewidth=1.2)
        axes.plot(0, column[row], "o", color="#c0392b")
        axes.set_title(name[:80], loc="left", fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("row offset")
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return MediaPreview(buffer.getvalue(), "image/png", "The row, in red, within its series.")
