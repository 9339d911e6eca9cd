"""The view of one logged prediction: its inputs, attributions and media preview."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import orjson

from oddmill.console.request_context import RequestContext
from oddmill.errors import OddmillError, StateError
from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import SHA256_COLUMN
from oddmill.inference.windows import WINDOW_LENGTH
from oddmill.modalities.presenter import MediaPreview
from oddmill.modality import get_modality
from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.media_store import MediaStore
from oddmill.monitoring.prediction_batch import PredictionBatch
from oddmill.registry.ledger.store import format_timestamp

_MIN_CONTRIBUTION = 0.05
_SCORE_TOLERANCE = 0.01
_MAX_INTERLEAVED_SERIES = 128
_MAX_HISTORY_BATCHES = 200


@dataclass(frozen=True)
class PredictionView:
    """What the review and lineage pages show of a prediction.

    Attributes:
        name: The display name, derived from the row's id.
        warning: Why the inputs, attributions or media are unavailable, if they are.
    """

    prediction_id: str
    version: int
    name: str | None
    timestamp: str
    score: float
    p_value: float
    is_anomaly: bool
    row_noun: str = "row"
    values: dict[str, Any] = field(default_factory=dict)
    attributions: list[FeatureAttribution] = field(default_factory=list)
    media: MediaPreview | None = None
    warning: str | None = None


def build_prediction_view(context: RequestContext, prediction_id: str) -> PredictionView:
    """Explain a prediction with the version that scored it. Raises OddmillError if not logged."""
    prediction_log = PredictionLog(context.project)
    [(batch, row_index)] = prediction_log.find_predictions([prediction_id])
    seconds, score, p_value, flag = batch.results[row_index].tolist()
    timestamp = format_timestamp(datetime.fromtimestamp(seconds, UTC))
    [name] = batch.slice_rows(row_index, row_index + 1).get_display_names()
    view = PredictionView(prediction_id, batch.version, name, timestamp, score, p_value, flag > 0)
    if batch.inputs is None:
        return replace(view, warning="only a digest of its inputs was logged")
    values = batch.inputs.take(slice(row_index, row_index + 1))
    traits = values.schema.traits
    view = replace(view, row_noun=traits.row_noun[:-1])
    path = None
    if traits.is_file_backed:
        path = MediaStore(context.project).find_path(values.non_numeric_columns[SHA256_COLUMN][0])
        if path is None:
            return replace(view, warning="its file was not retained; see `predictions.files_mb`")
    else:
        text = values.to_frame().to_json(orient="records", date_format="iso", double_precision=15)
        view = replace(view, values=orjson.loads(text)[0])
    presenter = get_modality(values.schema.modality).get_presenter()
    try:
        scorer = context.console.get_scorer(context.versions.get_version(batch.version))
        index = 0
        if traits.is_ordered:
            values, index = _load_stream_history(prediction_log, batch, row_index)
        rendered = presenter.render_prediction(scorer, values, index, path)
    except OddmillError as error:
        return replace(view, warning=f"it cannot be explained: {error}")
    view = replace(view, media=rendered.preview)
    if rendered.score is not None and abs(rendered.score - view.score) > _SCORE_TOLERANCE:
        return replace(view, warning="it cannot be explained: the log lacks some preceding rows")
    attributions = [
        attribution
        for attribution in rendered.attributions
        if attribution.contribution >= _MIN_CONTRIBUTION
    ]
    return replace(view, attributions=attributions)


def _load_stream_history(
    prediction_log: PredictionLog, batch: PredictionBatch, row_index: int
) -> tuple[FeatureBatch, int]:
    """Prepend the preceding batches of the same writer, and return the inputs and the new index."""
    batches = [batch]
    history_rows = WINDOW_LENGTH * _MAX_INTERLEAVED_SERIES
    with suppress(StateError):
        while (
            row_index < history_rows
            and batches[0].first_index
            and len(batches) < _MAX_HISTORY_BATCHES
        ):
            previous_id = f"{batch.writer_id}-{batches[0].first_index - 1}"
            [(previous_batch, _)] = prediction_log.find_predictions([previous_id])
            if previous_batch.version != batch.version:
                break
            batches.insert(0, previous_batch)
            row_index += len(previous_batch)
    inputs = [logged.inputs for logged in batches if logged.inputs is not None]
    return FeatureBatch.concatenate(inputs), row_index
