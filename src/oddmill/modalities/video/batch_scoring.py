"""Batch scoring of clips."""

from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from oddmill.errors import DataError
from oddmill.inference.blob import Blob
from oddmill.inference.schema import FRAME_COLUMN, PATH_COLUMN
from oddmill.io.directories import escape_filename
from oddmill.modalities.batch import ScoringResult
from oddmill.modalities.files.batch_scoring import FileScoringJob
from oddmill.modalities.image.batch_scoring import build_bounding_box_columns
from oddmill.modalities.video.decoding.clip import Clip, DecodedFrame, open_clip_blob
from oddmill.modalities.video.scorer import FrameScores, VideoScorer
from oddmill.progress import track_progress


def score_clips(scorer: VideoScorer, job: FileScoringJob) -> ScoringResult:
    """Score the files of `job`, and write the timelines and overlays that it requests.

    A clip that cannot be decoded to its end adds an error, and one row with missing values.
    """
    files = job.files
    options = job.options
    schema = scorer.manifest.table
    errors: list[str] = []
    output_chunks: list[pd.DataFrame] = []
    event_chunks: list[pd.DataFrame] = []
    frame_rate = options.parse_options.get("frame_rate", schema.spelling.frame_rate)
    sink = options.sink
    write_rows = sink or output_chunks.append
    timeline_paths = job.resolve_output_paths(options.timeline, (".png", ".svg", ".pdf"))
    overlay_paths = job.resolve_output_paths(options.overlay, (".mp4",))
    empty_rows = pd.DataFrame()
    no_scores = FrameScores(scorer.make_example_batch().take(slice(0)), np.empty(0), np.empty(0))

    def emit_scores(name: str, frame_scores: FrameScores) -> None:
        nonlocal empty_rows
        rows = _build_output_rows(scorer, frame_scores, name, job)
        write_rows(rows)
        event_chunks.append(_select_event_rows(rows))
        empty_rows = rows.iloc[:0]

    for file in track_progress(files, "clip"):
        first_chunk = len(event_chunks)
        on_scores = partial(emit_scores, file.name)
        try:
            blob = open_clip_blob(file, frame_rate)
            if timeline_paths or overlay_paths:
                curves = _score_with_maps(scorer, blob, on_scores, overlay_paths.get(file.name))
            else:
                for frame_scores in scorer.iter_clip_scores(blob):
                    on_scores(frame_scores)
        except DataError as error:
            errors.append(escape_filename(str(error)))
            on_scores(no_scores)
            continue
        if timeline_paths:
            events = scorer.events(pd.concat(event_chunks[first_chunk:]))
            _write_timeline(timeline_paths[file.name], file.name, scorer.threshold, curves, events)
    output = empty_rows if sink else pd.concat(output_chunks, ignore_index=True)
    return ScoringResult(
        output,
        scorer.version,
        errors,
        schema.traits.row_noun,
        scorer.events(pd.concat(event_chunks)),
    )


def _build_output_rows(
    scorer: VideoScorer, frame_scores: FrameScores, name: str, job: FileScoringJob
) -> pd.DataFrame:
    is_unreadable = np.full(len(frame_scores.scores) or 1, not len(frame_scores.scores))
    names: list[str | None] = [escape_filename(name)] * len(is_unreadable)
    options = job.options
    rows = job.record(frame_scores.values, {"score": frame_scores.scores}, is_unreadable, names)
    rows.insert(1, FRAME_COLUMN, pd.Series(frame_scores.values.numeric_values[:, 0], dtype="Int64"))
    rows.insert(2, "seconds", pd.Series(frame_scores.seconds.round(4)))
    if options.log and is_unreadable.all():
        rows["prediction_id"] = pd.Series(dtype="str")
    if options.explain:
        alarm_indices = np.flatnonzero(scorer.apply_threshold(frame_scores.scores)[1])
        rows = rows.join(
            build_bounding_box_columns(
                scorer.explain_batch(frame_scores.values.take(alarm_indices)), alarm_indices
            )
        )
    return rows


def _select_event_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the alarms, and the row before each run of alarms, which separates the runs."""
    is_alarm = rows["is_anomaly"].to_numpy(bool, na_value=False)
    is_required = is_alarm | np.append(is_alarm[1:], True)
    return rows.loc[
        is_required, [PATH_COLUMN, FRAME_COLUMN, "seconds", "score", "p_value", "is_anomaly"]
    ]


def _score_with_maps(
    scorer: VideoScorer,
    blob: Blob,
    on_scores: Callable[[FrameScores], object],
    overlay_path: Path | None,
) -> np.ndarray:
    """Score a clip and write its overlay in one decoding pass.

    Returns:
        The timestamp, score and mean uncertainty of each frame, with shape (3, n).
    """
    from oddmill.modalities.video.overlay import write_decoded_overlay

    curves = array("d")

    def iter_results() -> Iterator[tuple[DecodedFrame, tuple[np.ndarray, float]]]:
        for frame, maps in track_progress(scorer.iter_frames_with_maps(blob, on_scores), "frame"):
            curves.extend((maps.seconds, maps.score, maps.uncertainty.mean()))
            yield frame, (maps.heat, maps.score)

    results = iter_results()
    if overlay_path:
        write_decoded_overlay(overlay_path, Clip(blob), results, scorer.threshold)
    for _ in results:
        pass
    return np.reshape(curves, (-1, 3)).T


def _write_timeline(
    path: Path, name: str, threshold: float, curves: np.ndarray, events: pd.DataFrame
) -> None:
    from oddmill.modalities.video.timeline import draw_timeline

    spans = events[["start", "end"]].to_numpy(float)
    draw_timeline(path, escape_filename(name), curves[0], curves[1], threshold, spans, curves[2])
