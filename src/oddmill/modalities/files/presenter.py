"""The base class for requests and batch scoring of files."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.json_schema import COLUMN_SCHEMAS, make_object_schema
from oddmill.inference.requests import RequestBatch
from oddmill.inference.schema import PATH_COLUMN, Schema
from oddmill.inference.scorer import Scorer
from oddmill.modalities.files.requests import decode_uploads
from oddmill.modalities.presenter import Presenter, RenderedPrediction

if TYPE_CHECKING:
    from oddmill.modalities.batch import ScoringResult
    from oddmill.modalities.files.batch_scoring import FileScoringJob
    from oddmill.modalities.files.scorer import FileScorer


class FilePresenter(Presenter):
    """The defaults suit a `FileScorer`, which gives one score per file."""

    request_description = (
        "Score one file sent as the body, or several in a multipart form or as base64 in a JSON"
        " list of records. With ?explain=true, each result also gets its most anomalous region."
    )

    def decode_request(
        self, body: bytes, content_type: str, header: bytes, scorer: Scorer
    ) -> RequestBatch:
        return decode_uploads(body, content_type, header, scorer.manifest.table)

    def get_request_schema(self, schema: Schema) -> dict[str, Any]:
        field = schema.traits.file_noun
        record = make_object_schema(
            {field: {"type": ["string"], "format": "base64"}},
            {PATH_COLUMN: COLUMN_SCHEMAS["category"]},
        )
        return record | {"examples": [{field: "...", PATH_COLUMN: "name"}]}

    def score_files(self, scorer: Scorer, job: FileScoringJob) -> ScoringResult:
        """Score the files of `oddmill score`. An unreadable file gets a row without a score."""
        from oddmill.modalities.files.batch_scoring import score_each_file

        file_scorer = cast("FileScorer", scorer)
        return score_each_file(
            scorer, job, lambda blob: scorer.score_batch(file_scorer.parse_inputs(blob))[0]
        )

    def get_row_names(self, values: FeatureBatch, ids: list[str | None]) -> list[str | None]:
        return ids

    def render_prediction(
        self, scorer: Scorer, values: FeatureBatch, index: int, path: Path | None
    ) -> RenderedPrediction:
        return RenderedPrediction([])
