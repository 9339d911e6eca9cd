"""Streaming decoder for a clip: a video file, its bytes, or a directory of frames."""

import hashlib
import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ChromaLocation, Interpolation, VideoReformatter

from oddmill.errors import DataError, SourceError
from oddmill.inference.blob import Blob
from oddmill.inference.schema import ImageOptions
from oddmill.io.directories import SampleFile
from oddmill.modalities.image.decoding import decode_image
from oddmill.modalities.video.decoding.container_check import count_missing_bytes
from oddmill.modalities.video.decoding.frame_directories import (
    FrameSequence,
    build_frame_archive,
    list_directory_frames,
    open_frame_archive,
)
from oddmill.modalities.video.files import VIDEO_SUFFIXES

MAX_PIXELS = 8_192 * 4_320

# A playlist makes FFmpeg open the files and URLs that it lists, so all protocols are disabled.
_CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts",
    "protocol_whitelist": "none",
}
# The margin allows for padding, and leaves frames just over the limit to `_check_frame_size`, whose
# error states the size.
_DECODER_OPTIONS = {"max_pixels": str(2 * MAX_PIXELS)}
_ONE_FRAME_PER_PACKET_CODECS = ("h264", "hevc", "vp9", "av1")
_MIN_THREADED_PIXELS = 640 * 360
_DEFAULT_FRAME_RATE = 25.0

type DecodedFrame = tuple[int, float, av.VideoFrame]


@dataclass(frozen=True)
class ClipMetadata:
    """The size is that of the first frame after rotation, and `frame_rate` is the mean rate."""

    width: int
    height: int
    frame_count: int
    duration_seconds: float
    frame_rate: float


class Clip:
    """A lazily decoded clip. Reading an invalid one raises `DataError`.

    Args:
        source: A video file, a frame directory, or a frame archive.
        name: The name in error messages.
        frame_rate: Required for a frame directory, and ignored otherwise.
    """

    def __init__(
        self, source: Blob | Path | bytes, name: str | None = None, frame_rate: float | None = None
    ) -> None:
        self.source = source
        self.frame_rate = frame_rate
        if isinstance(source, Blob):
            default_name = source.name
        elif isinstance(source, Path):
            default_name = str(source)
        else:
            default_name = "the clip"
        self.name = name or default_name

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and height of the first frame, after rotation."""
        first_frame = next(self.decode_frames())[2]
        return (
            (first_frame.height, first_frame.width)
            if _get_quarter_turns(first_frame) % 2
            else (first_frame.width, first_frame.height)
        )

    @cached_property
    def metadata(self) -> ClipMetadata:
        """The metadata from the packet headers. Corrupt frames are found only by decoding."""
        width, height = self.size
        with self._open_frame_sequence() as sequence:
            if sequence:
                frame_count = len(sequence[0])
                interval = sequence[1]
                return ClipMetadata(
                    width, height, frame_count, frame_count * interval, 1 / interval
                )
        with self._open_container() as (container, stream):
            timestamps = _read_timestamps(container, stream)
            interval = _get_frame_interval(stream)
            duration = len(timestamps) * interval
            if len(timestamps) > 1 and (np.diff(timestamps) > 0).all():
                span = float(timestamps[-1] - timestamps[0]) * float(stream.time_base or 0)
                duration = span * len(timestamps) / (len(timestamps) - 1) or duration
        return ClipMetadata(width, height, len(timestamps), duration, len(timestamps) / duration)

    def decode_frames(
        self, start: int = 0, lookback_seconds: float = 0.0
    ) -> Iterator[DecodedFrame]:
        """Yield the number, timestamp and image of each frame. Timestamps increase from 0.

        Frames more than `lookback_seconds` before frame `start` may be skipped.
        """
        with self._open_frame_sequence() as sequence:
            if sequence:
                files, interval = sequence
                first_number = max(start - math.ceil(lookback_seconds / interval) - 1, 0)
                for frame_number, (name, opener) in islice(enumerate(files), first_number, None):
                    image = _read_frame_image(f"{self.name}/{name}", opener)
                    yield (
                        frame_number,
                        frame_number * interval,
                        av.VideoFrame.from_ndarray(image, "rgb24"),
                    )
                return
        yield from self._decode_container(start, lookback_seconds)

    @contextmanager
    def _open_frame_sequence(self) -> Iterator[FrameSequence | None]:
        """Yield the frames of a frame directory or archive, or None for a video file."""
        if isinstance(self.source, Path) and self.source.is_dir():
            yield list_directory_frames(self.source, self.name, self.frame_rate)
            return
        with self._open_file() as file:
            if file.read(2) != b"PK":
                yield None
                return
            with open_frame_archive(file, self.name) as frames:
                yield frames

    def _decode_container(self, start: int, lookback_seconds: float) -> Iterator[DecodedFrame]:
        timestamps = self._read_seek_timestamps() if start else None
        with self._open_container() as (container, stream):
            time_base = float(stream.time_base or 0)
            interval = _get_frame_interval(stream)
            frame_number = 0
            seconds = -interval
            origin = None
            seek_timestamp = None
            if timestamps is not None:
                target_timestamp = (
                    timestamps[min(start, len(timestamps) - 1)] - lookback_seconds / time_base
                )
                frame_number = max(int(timestamps.searchsorted(target_timestamp)) - 1, 0)
                origin = int(timestamps[0]) * time_base
                seek_timestamp = int(timestamps[frame_number])
                container.seek(seek_timestamp, stream=stream)
            # AVI stores no presentation timestamps, and FFmpeg's estimates are in decoding order.
            use_dts = container.format.name == "avi"
            for frame in self._decode_packets(container, stream):
                timestamp = frame.dts if use_dts else frame.pts
                if (
                    seek_timestamp is not None
                    and timestamp is not None
                    and timestamp < seek_timestamp
                ):
                    continue
                if timestamp is None:
                    seconds += interval
                elif origin is not None and timestamp * time_base - origin > seconds:
                    seconds = timestamp * time_base - origin
                else:
                    # This is the first frame, or the timestamps jumped backward.
                    seconds += interval
                    origin = timestamp * time_base - seconds
                yield frame_number, seconds, frame
                frame_number += 1
            if not frame_number:
                raise DataError(f"{self.name} contains no decodable frame", code="empty_clip")

    def _decode_packets(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[av.VideoFrame]:
        for packet in _iter_packets(container, stream):
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise DataError(f"{self.name} contains a corrupt frame", code="corrupt_file")
                _check_frame_size(frame.width, frame.height, self.name)
                yield frame

    def _read_seek_timestamps(self) -> np.ndarray | None:
        """Return the timestamp of each frame, or None if they are unreliable for seeking."""
        with self._open_container() as (container, stream):
            has_index = container.format.name.startswith(("mov", "matroska"))
            if (
                not has_index
                or stream.codec_context.codec.canonical_name not in _ONE_FRAME_PER_PACKET_CODECS
            ):
                return None
            timestamps = _read_timestamps(container, stream)
        return timestamps if len(timestamps) > 1 and (np.diff(timestamps) > 0).all() else None

    @contextmanager
    def _open_container(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with self._open_file() as file:
            if missing_bytes := count_missing_bytes(file):
                raise DataError(
                    f"{self.name} is truncated: at least {missing_bytes:,} bytes are missing",
                    code="truncated_file",
                )
            file.seek(0)
            try:
                container = av.open(
                    file, "r", container_options=_CONTAINER_OPTIONS, options=_DECODER_OPTIONS
                )
            except (av.FFmpegError, OSError, ValueError) as error:
                raise DataError(
                    f"{self.name} is not a complete video in a known format"
                    f" ({', '.join(VIDEO_SUFFIXES)})",
                    code="unsupported_format",
                ) from error
            with container:
                stream = self._select_stream(container)
                try:
                    yield container, stream
                except av.FFmpegError as error:
                    # FFmpeg resets the dimensions when it rejects a frame.
                    size_reason = f"its frames are corrupt, or exceed {MAX_PIXELS:,} pixels"
                    reason = error.strerror if stream.codec_context.width else size_reason
                    raise DataError(
                        f"{self.name} cannot be decoded: {reason}", code="corrupt_file"
                    ) from error

    def _open_file(self) -> Any:
        if isinstance(self.source, bytes):
            return io.BytesIO(self.source)
        try:
            return self.source.open() if isinstance(self.source, Blob) else self.source.open("rb")
        except OSError as error:
            raise SourceError(
                f"{self.name} cannot be read: {error.strerror}", code="unreadable_file"
            ) from error

    def _select_stream(self, container: InputContainer) -> av.VideoStream:
        cover_art = av.stream.Disposition.attached_pic
        streams = [
            stream for stream in container.streams.video if not stream.disposition & cover_art
        ]
        if not streams or streams[0].codec_context is None:
            raise DataError(
                f"{self.name} contains no decodable video stream", code="unsupported_format"
            )
        decoder = streams[0].codec_context
        _check_frame_size(decoder.width, decoder.height, self.name)
        decoder.options = dict(_DECODER_OPTIONS)
        if decoder.width * decoder.height >= _MIN_THREADED_PIXELS:
            decoder.thread_type = "AUTO"
        else:
            decoder.thread_count = 1
        return streams[0]


class FrameScaler:
    """Resizes and rotates frames to uint8 images (h, w), or (h, w, 3) if `color` is true."""

    def __init__(self, width: int, height: int, color: bool = False) -> None:
        self._sizes = ((width, height), (height, width))
        self._format = "rgb24" if color else "gray"
        self._reformat = VideoReformatter().reformat

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        quarter_turns = _get_quarter_turns(frame)
        width, height = self._sizes[quarter_turns % 2]
        if self._format == "gray":
            # FFmpeg converts BT.709 to gray through RGB, and only since PyAV 19 does that use the
            # chroma location. Stored versions must keep getting the pixels they were trained on.
            frame.chroma_location = ChromaLocation.UNSPECIFIED
        image = self._reformat(
            frame, width, height, self._format, interpolation=Interpolation.AREA, threads=1
        ).to_ndarray()
        return np.rot90(image, quarter_turns) if quarter_turns else image


def open_clip_blob(
    file: SampleFile, frame_rate: float | None, digest: str = "", cache: Path | None = None
) -> Blob:
    """Return the content of a video file, or the archive of a frame directory.

    An empty `digest` is computed. `cache` is the directory for decoded samples.
    """
    if not os.path.isdir(file.path):  # noqa: PTH112  (`Path` raises on an overlong name)
        return Blob.from_path(file.name, file.path, digest, cache)
    frames = list_directory_frames(file.path, file.name, frame_rate)
    if not digest:
        with build_frame_archive(frames) as archive:
            digest = hashlib.file_digest(archive, "sha256").hexdigest()  # type: ignore[call-overload]
    return Blob(file.name, digest, partial(build_frame_archive, frames), cache)


def _read_frame_image(name: str, opener: Callable[[], IO[bytes]]) -> np.ndarray:
    """Decode an image file to a uint8 array (height, width, 3)."""
    with Blob(name, "", opener).open_stream() as file:
        image = decode_image(file)
        pixels = image.to_array(ImageOptions(), (image.width, image.height))
    _check_frame_size(image.width, image.height, name)
    return pixels


def _check_frame_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(
            f"{name}: frames are limited to {MAX_PIXELS:,} pixels, got {width} x {height}",
            code="limit_exceeded",
        )


def _iter_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield the packets from the first keyframe on. A recording may start between keyframes."""
    has_keyframe = False
    for packet in container.demux(stream):
        if has_keyframe := has_keyframe or packet.is_keyframe:
            yield packet


def _read_timestamps(container: InputContainer, stream: av.VideoStream) -> np.ndarray:
    packets = (
        packet
        for packet in _iter_packets(container, stream)
        if packet.size and not packet.is_discard
    )
    use_dts = container.format.name == "avi"
    return np.sort(
        np.fromiter(((packet.dts if use_dts else packet.pts) or 0 for packet in packets), np.int64)
    )


def _get_frame_interval(stream: av.VideoStream) -> float:
    return 1 / float(stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE)


def _get_quarter_turns(frame: av.VideoFrame) -> int:
    """Return the number of counterclockwise quarter turns that make `frame` upright."""
    return round(frame.rotation / 90) % 4
