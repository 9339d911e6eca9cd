"""The input of the scene models: small color images at a constant time step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oddmill.modalities.video.decoding.clip import Clip, FrameScaler

WIDTH, HEIGHT = FRAME_SIZE = (128, 80)
DEFAULT_STEP_SECONDS = 0.1


class ResampledFrame(NamedTuple):
    """`image` is uint8 (80, 128, 3), or None if the clip has no frame for this step."""

    frame_number: int
    seconds: float
    image: np.ndarray | None


def resample_frames(clip: Clip, step_seconds: float, start: int = 0) -> Iterator[ResampledFrame]:
    """Yield the frame nearest to each multiple of `step_seconds`, from frame `start` on."""
    scaler = FrameScaler(WIDTH, HEIGHT, color=True)
    tolerance = min(1 / clip.metadata.frame_rate, step_seconds) / 2
    previous_tick = None
    for frame_number, seconds, frame in clip.decode_frames(start):
        tick = int((seconds + tolerance) / step_seconds + 1e-6)
        if frame_number < start or tick == previous_tick:
            continue
        # Limit the gap to 100 steps, since no track survives a longer one.
        for missed_tick in range(
            tick if previous_tick is None else max(previous_tick + 1, tick - 100), tick
        ):
            yield ResampledFrame(frame_number - 1, missed_tick * step_seconds, None)
        yield ResampledFrame(frame_number, seconds, np.ascontiguousarray(scaler(frame)))
        previous_tick = tick
