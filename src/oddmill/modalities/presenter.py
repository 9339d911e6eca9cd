"""The interface between a modality and its users: HTTP, batch scoring and the console."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.chunk import Chunk
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.requests import RequestBatch
from oddmill.inference.schema import Schema
from oddmill.inference.scorer import Scorer

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class RequestScoringResult:
    """The scores of one request.

    Attributes:
        rows: The rows that were scored.
        scores: One score per row.
        prediction_fields: Additional fields of the predictions, each with one value per row.
        response_fields: Additional top-level fields of the response.
    """

    rows: RequestBatch
    scores: np.ndarray
    prediction_fields: dict[str, list[Any]] = field(default_factory=dict)
    response_fields: dict[str, Any] = field(default_factory=dict)


class MediaPreview(NamedTuple):
    """An encoded image or short clip, such as image/png or video/mp4, with its caption."""

    content: bytes
    content_type: str
    description: str


class RenderedPrediction(NamedTuple):
    """The console's view of a prediction. `score` is set if it was recomputed."""

    attributions: list[FeatureAttribution]
    preview: MediaPreview | None = None
    score: float | None = None


class StreamTracker(Protocol):
    """Links chunks of ordered rows. `state` is the stream state after the last chunk."""

    state: Any

    def attach_context(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield the chunks of one table, each with the preceding rows that scoring needs."""

    def get_events(self, scores: pd.DataFrame) -> pd.DataFrame:
        """Merge alarms into events. `scores` has one row for each row that was yielded."""


class Presenter(ABC):
    """Converts between a modality's feature batches and its requests, outputs and previews.

    Attributes:
        request_description: The summary of `POST /score` in the OpenAPI document.
        response_fields: The JSON schemas of the response fields other than `predictions`.
        output_options: The options of `oddmill score` that write additional outputs.
    """

    request_description: ClassVar[str]
    response_fields: ClassVar[Mapping[str, Any]] = {}
    output_options: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def decode_request(
        self, body: bytes, content_type: str, header: bytes, scorer: Scorer
    ) -> RequestBatch:
        """Parse the body of a request. `header` is its full Content-Type, with parameters.

        Raises:
            HTTPError: The body is invalid, or exceeds a limit.
        """

    @abstractmethod
    def get_request_schema(self, schema: Schema) -> dict[str, Any]:
        """Return the JSON schema of one record of a request, with `examples`."""

    def score_request(self, scorer: Scorer, rows: RequestBatch) -> RequestScoringResult:
        """Score `rows`. Outputs other than `score` become fields of the predictions."""
        outputs = scorer.compute_outputs(rows.values)
        scores = outputs.pop("score")
        return RequestScoringResult(
            rows, scores, {name: column.tolist() for name, column in outputs.items()}
        )

    def create_stream_tracker(
        self, scorer: Scorer, state_file: Path | None
    ) -> StreamTracker | None:
        """Return the tracker for batch scoring, if rows are ordered."""
        return None

    def get_row_names(self, values: FeatureBatch, ids: list[str | None]) -> list[str | None]:
        """Return a display name for each row that has an id."""
        return [row_id and f"Row {row_id}" for row_id in ids]

    def render_prediction(
        self, scorer: Scorer, values: FeatureBatch, index: int, path: Path | None
    ) -> RenderedPrediction:
        """Explain one logged prediction.

        Args:
            scorer: The scorer of the version that made the prediction.
            values: The logged rows. If rows are ordered, they include the preceding ones.
            index: The position of the prediction in `values`.
            path: The retained copy of its file, if the modality is file-backed.
        """
        return RenderedPrediction(scorer.explain_batch(values.take(slice(index, index + 1))))
