"""The model input for a frame: small grayscale images of it and of three earlier frames."""

from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from oddmill.modalities.video.decoding.clip import Clip, DecodedFrame, FrameScaler

# Lags are in seconds, to be independent of the frame rate. The SRNN needs equal steps.
LAG_SECONDS = (0.6, 0.4, 0.2, 0.0)
# The aspect ratio is between 4:3 and 16:9. Clips are stretched to it, not cropped.
HEIGHT = 40
WIDTH = 64
WINDOW_SHAPE = (len(LAG_SECONDS), HEIGHT, WIDTH)

_BLOCK_FRAMES = 256
_MAX_BUFFERED_FRAMES = 4_096


class WindowBlock(NamedTuple):
    """`frame_numbers` and `seconds` are (n,). `windows` is uint8 (n, 4, 40, 64), newest last."""

    frame_numbers: np.ndarray
    seconds: np.ndarray
    windows: np.ndarray


def read_windows(
    clip: Clip, interval: float | None = None, frames: range | None = None
) -> Iterator[WindowBlock]:
    """Yield the window of each frame, of one frame per `interval` seconds, or of `frames`.

    The window of a frame is the same under every selection.
    """
    stream = clip.decode_frames(frames.start if frames else 0, lookback_seconds=LAG_SECONDS[0])
    if frames is not None:
        stream = takewhile(lambda frame: frame[0] < frames.stop, stream)
    return build_windows(stream, interval, frames.start if frames else 0)


def build_windows(
    stream: Iterable[DecodedFrame],
    interval: float | None = None,
    start: int = 0,
    block_size: int | None = None,
) -> Iterator[WindowBlock]:
    """Yield the windows of decoded frames from frame `start` on, at most `block_size` at a time."""
    scaler = FrameScaler(WIDTH, HEIGHT)
    scaled_frames = ((number, seconds, scaler(frame)) for number, seconds, frame in stream)
    images = np.empty((0, HEIGHT, WIDTH), np.uint8)
    times = np.empty(0)
    while block := list(islice(scaled_frames, block_size or _BLOCK_FRAMES)):
        frame_numbers, seconds, new_images = map(np.array, zip(*block, strict=True))
        indices = len(times) + np.arange(len(frame_numbers))
        images = np.concatenate([images, new_images])
        times = np.concatenate([times, seconds])
        is_selected = frame_numbers >= start
        if interval:
            periods = np.floor(times / interval + 1e-6)
            is_selected &= np.diff(periods, prepend=-1)[indices] > 0
        if is_selected.any():
            yield WindowBlock(
                frame_numbers[is_selected],
                seconds[is_selected],
                images[_find_lagged_indices(times, indices[is_selected])],
            )
        first_required = max(
            _find_lagged_indices(times, indices[-1:])[0, 0], len(times) - _MAX_BUFFERED_FRAMES
        )
        images = images[first_required:]
        times = times[first_required:]


def _find_lagged_indices(times: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the buffer index (n, 4) of the earlier frame nearest to each lag.

    Timestamps jitter, so the last frame before the lag would often be a whole frame too old.
    """
    midpoints = (times[1:] + times[:-1]) / 2
    nearest = midpoints.searchsorted(times[indices, None] - np.array(LAG_SECONDS[:-1]) - 1e-6)
    return np.column_stack([np.minimum(nearest, indices[:, None] - 1).clip(0), indices])
