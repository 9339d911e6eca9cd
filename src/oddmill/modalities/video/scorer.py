"""Scores, events, maps and explanations for video clips."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oddmill.errors import DataError
from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.blob import Blob, decode_request_blobs
from oddmill.inference.events import make_events_frame
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.onnx_session import OnnxSession
from oddmill.inference.schema import FRAME_COLUMN, PATH_COLUMN
from oddmill.inference.scorer import Scorer
from oddmill.modalities.image.regions import find_top_regions
from oddmill.modalities.video.adaptive import MAX_INTERVAL_SECONDS
from oddmill.modalities.video.decoding.clip import Clip, DecodedFrame, open_clip_blob
from oddmill.modalities.video.decoding.windows import WINDOW_SHAPE, build_windows, read_windows
from oddmill.modalities.video.files import list_clips
from oddmill.modalities.video.inference_session import (
    MAP_OUTPUT_NAMES,
    SessionOutputs,
    VideoInferenceSession,
)
from oddmill.modalities.video.inputs import (
    build_frame_batch,
    group_rows_by_clip,
    load_frame_windows,
)
from oddmill.parallel import map_parallel
from oddmill.progress import track_progress

if TYPE_CHECKING:
    import pandas as pd

EVENT_GAP_SECONDS = 2.0

_BLOCK_FRAMES = 1_024
_BLOCKS_PER_CHUNK = 64
_OVERLAY_BLOCK_FRAMES = 16
_OVERLAY_BLOCKS_PER_CHUNK = 1_024
_SCORE_OUTPUT_NAMES = ("frame", "seconds", "score")


class FrameScores(NamedTuple):
    """The rows, timestamps and scores of consecutive frames of a clip."""

    values: FeatureBatch
    seconds: np.ndarray
    scores: np.ndarray


class FrameMaps(NamedTuple):
    """The score of one frame, and low-resolution maps that cover the whole frame.

    Attributes:
        heat: The anomaly map, on the scale of `score`.
        surprise: The next-frame prediction error per cell, as a negative log likelihood.
        uncertainty: The entropy of that prediction per cell.
    """

    frame: int
    seconds: float
    score: float
    heat: np.ndarray
    surprise: np.ndarray
    uncertainty: np.ndarray


class VideoScorer(Scorer):
    """Scores a video file (path or bytes), a directory of frames or clips, or a list of those."""

    def score(self, clips: Any) -> pd.DataFrame:
        """Return a row per frame: `path`, `frame`, `seconds`, `score`, `p_value`, `is_anomaly`."""
        import pandas as pd

        return pd.concat(
            [self.build_result_frame(self.score_clip(blob)) for blob in self._iter_blobs(clips)],
            ignore_index=True,
        )

    def events(self, scored: pd.DataFrame, gap: float = EVENT_GAP_SECONDS) -> pd.DataFrame:
        """Merge the alarms in the output of `score` into events, across up to `gap` seconds."""
        events = make_events_frame(
            scored[PATH_COLUMN], scored["seconds"].to_numpy(float), scored, gap
        )
        frame_columns = {
            f"{prefix}_frame": scored[FRAME_COLUMN].array[events.pop(prefix)]
            for prefix in ("first", "last", "peak")
        }
        return events.assign(**frame_columns)

    def maps(self, clip: Any, frames: range | None = None) -> Iterator[FrameMaps]:
        """Yield the maps of each frame of one clip, or only those of `frames`."""
        [blob] = self._iter_blobs([clip])
        clip = Clip(blob)
        start = frames.start if frames else 0
        if frames and self.inference_session.policy_session:
            # Include the earlier frame whose score the first requested frame may reuse.
            lookback_frames = math.ceil(MAX_INTERVAL_SECONDS * clip.metadata.frame_rate) + 1
            frames = range(max(start - lookback_frames, 0), frames.stop)
        for outputs in self.inference_session.run_blocks(
            read_windows(clip, frames=frames), with_maps=True
        ):
            yield from (maps for maps in _iter_frame_maps(outputs) if maps.frame >= start)

    def iter_frames_with_maps(
        self, blob: Blob, on_scores: Callable[[FrameScores], object]
    ) -> Iterator[tuple[DecodedFrame, FrameMaps]]:
        """Yield each decoded frame with its maps, and pass chunks of scores to `on_scores`."""
        pending_frames: deque[DecodedFrame] = deque()
        chunk: list[SessionOutputs] = []

        def iter_buffered_frames() -> Iterator[DecodedFrame]:
            for frame in Clip(blob).decode_frames():
                pending_frames.append(frame)
                yield frame

        # Small blocks and no prefetching, because the buffered frames have full resolution.
        blocks = build_windows(iter_buffered_frames(), block_size=_OVERLAY_BLOCK_FRAMES)
        for outputs in self.inference_session.run_blocks(blocks, with_maps=True, ahead=False):
            if len(chunk) == _OVERLAY_BLOCKS_PER_CHUNK:
                on_scores(self._merge_outputs(blob, chunk))
                chunk.clear()
            chunk.append({name: outputs[name] for name in _SCORE_OUTPUT_NAMES})
            yield from ((pending_frames.popleft(), maps) for maps in _iter_frame_maps(outputs))
        on_scores(self._merge_outputs(blob, chunk))

    def explain(self, clip: Any, top: int = 1) -> pd.DataFrame:
        """Return the `top` regions of each alarm frame of a clip, as [left, top, right, bottom]."""
        import pandas as pd

        from oddmill.inference.result_frames import make_attributions_frame

        [blob] = self._iter_blobs([clip])
        frame_scores = self.score_clip(blob)
        alarms = frame_scores.values.take(self.apply_threshold(frame_scores.scores)[1])
        index = pd.Index(alarms.numeric_values[:, 0].astype(int), name=FRAME_COLUMN)
        return make_attributions_frame(self.explain_batch(alarms, top), index)

    def score_clip(self, blob: Blob) -> FrameScores:
        """Return the scores of all frames of the clip `blob`."""
        values, *arrays = zip(*self.iter_clip_scores(blob), strict=True)
        return FrameScores(FeatureBatch.concatenate(list(values)), *map(np.concatenate, arrays))

    def iter_clip_scores(self, blob: Blob) -> Iterator[FrameScores]:
        """Yield the scores of the clip `blob` in chunks. Decoding and scoring run concurrently."""
        blocks = self.inference_session.run_blocks(
            track_progress(read_windows(Clip(blob)), "block")
        )
        while chunk := list(islice(blocks, _BLOCKS_PER_CHUNK)):
            yield self._merge_outputs(blob, chunk)

    def _merge_outputs(self, blob: Blob, chunk: list[SessionOutputs]) -> FrameScores:
        frame_numbers, seconds, scores = (
            np.concatenate([outputs[name] for outputs in chunk]) for name in _SCORE_OUTPUT_NAMES
        )
        return FrameScores(
            build_frame_batch(blob, frame_numbers, self.manifest.table),
            seconds,
            scores.astype(float),
        )

    def parse_inputs(self, inputs: Any, /) -> FeatureBatch:
        return FeatureBatch.concatenate(
            [self.score_clip(blob).values for blob in self._iter_blobs(inputs)]
        )

    def score_request(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self.score(decode_request_blobs(frame, self.manifest.table.traits.file_noun))

    def score_batch(self, values: FeatureBatch) -> np.ndarray:
        return np.concatenate(
            [[], *(outputs["score"] for outputs in self._run_session(self._score_session, values))]
        )

    def explain_batch(self, values: FeatureBatch, top: int = 1) -> list[FeatureAttribution]:
        attributions = []
        for blob, rows in group_rows_by_clip(values):
            size = Clip(blob).size
            blocks = self._run_session(
                self.inference_session.maps_session, values.take(np.array(rows))
            )
            for row, heat in zip(
                rows, (heat_map for outputs in blocks for heat_map in outputs["heat"]), strict=True
            ):
                attributions += find_top_regions(heat, size, top, row)
        return sorted(attributions, key=lambda attribution: attribution.row)

    def compute_embeddings(self, values: FeatureBatch) -> np.ndarray:
        return np.concatenate(
            [
                outputs["embedding"]
                for outputs in self._run_session(self.inference_session.maps_session, values)
            ]
        )

    def make_example_batch(self) -> FeatureBatch:
        values = build_frame_batch(Blob.from_bytes("", b""), np.zeros(1), self.manifest.table)
        return replace(values, source_refs=np.zeros((1, *WINDOW_SHAPE), np.uint8))

    def _iter_blobs(self, clips: Any) -> Iterator[Blob]:
        frame_rate = self.manifest.table.spelling.frame_rate
        is_single_clip = isinstance(clips, str | bytes | os.PathLike | Blob)
        for index, clip in enumerate([clips] if is_single_clip else clips):
            if isinstance(clip, str | os.PathLike):
                yield from (open_clip_blob(file, frame_rate) for file in list_clips(Path(clip)))
            elif isinstance(clip, bytes | Blob):
                yield clip if isinstance(clip, Blob) else Blob.from_bytes(f"clip {index}", clip)
            else:
                raise DataError(
                    f"clip {index} must be a path or bytes, got {type(clip).__name__}",
                    code="invalid_input_type",
                )

    def build_result_frame(self, frame_scores: FrameScores) -> pd.DataFrame:
        """Return the output rows of `score` for one clip."""
        import pandas as pd

        p_values, flags = self.apply_threshold(frame_scores.scores)
        position_columns = {
            PATH_COLUMN: frame_scores.values.source_refs[0].name,
            FRAME_COLUMN: frame_scores.values.numeric_values[:, 0].astype(int),
        }
        score_columns = {"score": frame_scores.scores, "p_value": p_values, "is_anomaly": flags}
        return pd.DataFrame(
            position_columns | {"seconds": frame_scores.seconds.round(4)} | score_columns
        )

    def _run_session(self, session: OnnxSession, values: FeatureBatch) -> Iterator[SessionOutputs]:
        blocks = (
            slice(start, start + _BLOCK_FRAMES) for start in range(0, len(values), _BLOCK_FRAMES)
        )
        return map_parallel(
            lambda rows: self.inference_session.run_windows(
                session, load_frame_windows(values.take(rows))
            ),
            blocks,
        )

    @cached_property
    def inference_session(self) -> VideoInferenceSession:
        return VideoInferenceSession(self._score_session, self._graphs)


def _iter_frame_maps(outputs: SessionOutputs) -> Iterator[FrameMaps]:
    return map(
        FrameMaps,
        *(outputs[name].tolist() for name in _SCORE_OUTPUT_NAMES),
        *map(outputs.__getitem__, MAP_OUTPUT_NAMES),
        strict=False,
    )
