"""The training sample of a clip's frames, and random access to the window of any frame."""

import av
import numpy as np

from oddmill.errors import DataError
from oddmill.inference.blob import Blob
from oddmill.io.source_digest import get_cache_version
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.decoding.windows import LAG_SECONDS, WINDOW_SHAPE, read_windows

_DECODER_MODULES = ("oddmill.modalities.video.decoding", "oddmill.modalities.image.decoding")
_MAX_FRAMES_PER_CLIP = 3_600
_MIN_SEEK_DISTANCE = 500
_RECORD_DTYPE = np.dtype(
    [("frame", np.int64), ("seconds", float), ("window", np.uint8, WINDOW_SHAPE)]
)


def load_frame_sample(blob: Blob) -> np.ndarray:
    """Return `frame`, `seconds` and `window` records: five per second, or fewer in a long clip."""

    def decode_sample() -> np.ndarray:
        clip = Clip(blob)
        interval = max(LAG_SECONDS[-2], clip.metadata.duration_seconds / _MAX_FRAMES_PER_CLIP)
        sample = np.zeros(_MAX_FRAMES_PER_CLIP + 2, _RECORD_DTYPE)
        count = 0
        for block in read_windows(clip, interval):
            part = sample[count:][: len(block.frame_numbers)]
            part["frame"], part["seconds"], part["window"] = (field[: len(part)] for field in block)
            count += len(part)
        return sample[:count]

    return blob.get_or_compute(
        f"frames-{get_cache_version(*_DECODER_MODULES)}-{av.__version__}", decode_sample
    )


def read_frame_records(blob: Blob, frame_numbers: np.ndarray) -> np.ndarray:
    """Return the records of `frame_numbers`, from the cached sample or else by decoding.

    Raises:
        DataError: A frame number is beyond the end of the clip.
    """
    records = np.empty(len(frame_numbers), _RECORD_DTYPE)
    is_missing = np.ones(len(frame_numbers), bool)

    def fill_records(
        available_numbers: np.ndarray, seconds: np.ndarray, windows: np.ndarray
    ) -> None:
        indices = available_numbers.searchsorted(frame_numbers).clip(max=len(available_numbers) - 1)
        is_available = available_numbers[indices] == frame_numbers
        records["seconds"][is_available] = seconds[indices[is_available]]
        records["window"][is_available] = windows[indices[is_available]]
        is_missing[is_available] = False

    records["frame"] = frame_numbers
    if blob.cache:
        sample = load_frame_sample(blob)
        fill_records(np.array(sample["frame"]), sample["seconds"], sample["window"])
    missing_numbers = np.unique(frame_numbers[is_missing])
    for run in np.split(
        missing_numbers, np.flatnonzero(np.diff(missing_numbers) > _MIN_SEEK_DISTANCE) + 1
    ):
        if len(run):
            for block in read_windows(Clip(blob), frames=range(run[0], run[-1] + 1)):
                fill_records(*block)
    if is_missing.any():
        raise DataError(
            f"{blob.name} has no frame {frame_numbers[is_missing][0]}", code="unknown_frame"
        )
    return records
