"""Clips that are directories of images, each stored as a zip archive with its frame interval."""

import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from oddmill.errors import DataError
from oddmill.modalities.image.files import IMAGE_SUFFIXES

type FrameSequence = tuple[list[tuple[str, Callable[[], IO[bytes]]]], float]
"""The name and opener of each frame, and the frame interval in seconds."""

_IN_MEMORY_BYTES = 32 << 20


def list_directory_frames(directory: Path, name: str, frame_rate: float | None) -> FrameSequence:
    """List the images in `directory` in natural order, with 2.png before 10.png.

    Raises:
        DataError: `frame_rate` is missing or not positive, or there is no image.
    """

    def get_natural_key(file: Path) -> list[str | int]:
        parts = re.split(r"(\d+)", file.name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    if frame_rate is None or not 0 < frame_rate < math.inf:
        raise DataError(
            f"{name} is a directory of frames, and needs a frame rate above 0."
            " Set data.frame_rate or --frame-rate.",
            code="missing_frame_rate",
        )
    files = (file for file in sorted(directory.iterdir()) if file.suffix.lower() in IMAGE_SUFFIXES)
    frames = sorted(
        (file for file in files if file.is_file() and not file.name.startswith(".")),
        key=get_natural_key,
    )
    if not frames:
        raise DataError(f"{name} contains no frames", code="empty_clip")
    return [(file.name, partial(_open_binary, file)) for file in frames], 1 / frame_rate


def _open_binary(file: Path) -> IO[bytes]:
    return file.open("rb")


def build_frame_archive(frames: FrameSequence) -> IO[bytes]:
    """Return a zip archive of `frames`, positioned at its start. The bytes are deterministic."""
    file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = repr(frames[1]).encode()
        for index, (name, opener) in enumerate(frames[0]):
            entry = zipfile.ZipInfo(f"{index:08}{Path(name).suffix.lower()}")
            with opener() as frame, archive.open(entry, "w") as member:
                shutil.copyfileobj(frame, member)
    file.seek(0)
    return file


@contextmanager
def open_frame_archive(file: IO[bytes], name: str) -> Iterator[FrameSequence]:
    """Yield the frames of an archive from `build_frame_archive`, or raise `DataError`."""
    try:
        archive = zipfile.ZipFile(file)
        interval = float(archive.comment)
        entries = archive.infolist()
        # Reject compressed members, which could expand to any size, and encrypted ones.
        if not (0 < interval < math.inf and entries) or any(
            entry.compress_type or entry.flag_bits & 1 for entry in entries
        ):
            raise ValueError
    except zipfile.BadZipFile, ValueError:
        raise DataError(f"{name} is a zip file, not a video", code="unsupported_format") from None
    try:
        yield [(entry.filename, partial(archive.open, entry)) for entry in entries], interval
    except zipfile.BadZipFile as error:
        raise DataError(f"{name} is corrupt: {error}", code="corrupt_file") from error
