"""Renders a clip with its anomaly maps and scores."""

from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oddmill.modalities.image.heat_maps import blend_heat_map
from oddmill.modalities.video.decoding.clip import Clip, DecodedFrame, FrameScaler
from oddmill.modalities.video.writer import write_video

type FrameResult = tuple[np.ndarray, float]

_ALARM_COLOR = (230, 30, 30)
# One normal frame in ten has a cell at this level, so lower values would flicker.
_MIN_DISPLAYED_HEAT = 1.0


def write_overlay(
    path: Path,
    clip: Clip,
    results: Iterable[FrameResult],
    threshold: float,
    frames: range | None = None,
) -> None:
    """Write an MP4 of `clip`, at its size, to `path`.

    `results` has the anomaly map and score of each frame, or of each of `frames`. A frame whose
    score exceeds `threshold` is marked as an alarm.
    """
    start = frames.start if frames else 0
    decoded_frames: Iterator[DecodedFrame] = dropwhile(
        lambda frame: frame[0] < start, clip.decode_frames(start)
    )
    decoded_frames = islice(decoded_frames, None if frames is None else len(frames))
    write_decoded_overlay(path, clip, zip(decoded_frames, results, strict=False), threshold)


def write_decoded_overlay(
    path: Path,
    clip: Clip,
    frame_results: Iterable[tuple[DecodedFrame, FrameResult]],
    threshold: float,
) -> None:
    """Like `write_overlay`, for frames that are already decoded."""
    write_video(path, _render_frames(clip, frame_results, threshold), clip.metadata.frame_rate)


def _render_frames(
    clip: Clip, frame_results: Iterable[tuple[DecodedFrame, FrameResult]], threshold: float
) -> Iterator[tuple[float, np.ndarray]]:
    size = clip.size
    scaler = FrameScaler(*size, color=True)
    font = ImageFont.load_default(max(min(size) // 20, 9))
    for (_, seconds, frame), (heat, score) in frame_results:
        image = blend_heat_map(
            Image.fromarray(scaler(frame)),
            heat - _MIN_DISPLAYED_HEAT,
            threshold - _MIN_DISPLAYED_HEAT,
        )
        is_anomaly = score > threshold
        draw = ImageDraw.Draw(image)
        border_width = max(min(size) // 60, 2)
        if is_anomaly:
            draw.rectangle((0, 0, size[0] - 1, size[1] - 1), None, _ALARM_COLOR, border_width)
        text = f"{score:.1f} ALARM" if is_anomaly else f"{score:.1f}"
        draw.text(
            (2 * border_width, border_width),
            text,
            "white",
            font,
            stroke_width=1,
            stroke_fill="black",
        )
        yield seconds, np.asarray(image)
