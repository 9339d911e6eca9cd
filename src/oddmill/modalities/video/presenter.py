"""Requests, batch scoring and previews for video."""

import tempfile
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from oddmill.inference.blob import Blob
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.json_schema import make_array_schema
from oddmill.inference.requests import RequestBatch
from oddmill.inference.scorer import Scorer
from oddmill.io.http import MAX_DECODED_PIXELS, MAX_ROWS, HTTPError
from oddmill.modalities.batch import ScoringResult
from oddmill.modalities.files.presenter import FilePresenter
from oddmill.modalities.presenter import MediaPreview, RenderedPrediction, RequestScoringResult

if TYPE_CHECKING:
    from oddmill.modalities.files.batch_scoring import FileScoringJob
    from oddmill.modalities.video.scorer import VideoScorer


_EXCERPT_MARGIN_SECONDS = 2


class VideoPresenter(FilePresenter):
    request_description = (
        f"{FilePresenter.request_description} A clip has a result for each frame, and its alarms"
        " are grouped into events."
    )
    response_fields = {"events": make_array_schema({"type": "object"})}
    output_options = ("events", "timeline", "overlay")

    def score_request(self, scorer: Scorer, rows: RequestBatch) -> RequestScoringResult:
        from oddmill.modalities.video.decoding.clip import Clip

        scorer = cast("VideoScorer", scorer)
        clip_metadata = [Clip(blob).metadata for blob in rows.values.source_refs]
        pixel_count = sum(clip.frame_count * clip.width * clip.height for clip in clip_metadata)
        if (
            sum(clip.frame_count for clip in clip_metadata) > MAX_ROWS
            or pixel_count > MAX_DECODED_PIXELS
        ):
            raise HTTPError(
                413,
                f"a request is limited to {MAX_ROWS:,} frames and {MAX_DECODED_PIXELS:,} pixels",
                code="limit_exceeded",
            )
        clip_scores = [scorer.score_clip(blob) for blob in rows.values.source_refs]
        ids = [
            name
            for name, frame_scores in zip(rows.ids, clip_scores, strict=True)
            for _ in frame_scores.scores
        ]
        values = FeatureBatch.concatenate(
            [frame_scores.values for frame_scores in clip_scores]
            or [scorer.make_example_batch().take(slice(0))]
        )
        columns = {
            "frame": values.numeric_values[:, 0].astype(int).tolist(),
            "seconds": [
                seconds
                for frame_scores in clip_scores
                for seconds in frame_scores.seconds.round(4).tolist()
            ],
        }
        events = [
            {"id": name} | event
            for name, frame_scores in zip(rows.ids, clip_scores, strict=True)
            for event in scorer.events(scorer.build_result_frame(frame_scores))
            .drop(columns="path")
            .to_dict("records")
        ]
        scores = np.concatenate([[], *(frame_scores.scores for frame_scores in clip_scores)])
        return RequestScoringResult(RequestBatch(values, ids), scores, columns, {"events": events})

    def score_files(self, scorer: Scorer, job: FileScoringJob) -> ScoringResult:
        from oddmill.modalities.video.batch_scoring import score_clips

        return score_clips(cast("VideoScorer", scorer), job)

    def get_row_names(self, values: FeatureBatch, ids: list[str | None]) -> list[str | None]:
        frames = zip(ids, values.numeric_values[:, 0].tolist(), strict=True)
        return [f"{name or 'A clip'}, frame {frame:,.0f}" for name, frame in frames]

    def render_prediction(
        self, scorer: Scorer, values: FeatureBatch, index: int, path: Path | None
    ) -> RenderedPrediction:
        assert path is not None
        frame_number = int(values.numeric_values[index, 0])
        return RenderedPrediction(
            [], render_excerpt(cast("VideoScorer", scorer), path, frame_number)
        )


@lru_cache(maxsize=8)
def render_excerpt(scorer: VideoScorer, path: Path, frame_number: int) -> MediaPreview:
    """Render the overlay of the clip at `path`, for a few seconds around `frame_number`."""
    from oddmill.modalities.video.decoding.clip import Clip
    from oddmill.modalities.video.overlay import write_overlay

    blob = Blob.from_path("the clip", path, path.name)
    clip = Clip(blob)
    margin_frames = round(_EXCERPT_MARGIN_SECONDS * clip.metadata.frame_rate)
    frames = range(
        max(frame_number - margin_frames, 0),
        min(frame_number + margin_frames + 1, clip.metadata.frame_count),
    )
    results = ((maps.heat, maps.score) for maps in scorer.maps(blob, frames))
    with tempfile.TemporaryDirectory() as directory:
        write_overlay(Path(directory, "excerpt.mp4"), clip, results, scorer.threshold, frames)
        video_bytes = Path(directory, "excerpt.mp4").read_bytes()
    return MediaPreview(
        video_bytes, "video/mp4", f"Around frame {frame_number:,}, with anomalous regions tinted."
    )
