"""Writes browser-compatible H.264 MP4 files frame by frame, and short GIF files."""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from oddmill.errors import DataError
from oddmill.io.files import atomic_write

ANIMATION_SUFFIXES = (".gif", ".mp4")

_TICKS_PER_SECOND = 90_000
# The first and last frames are held this long, to mark where the loop restarts.
_GIF_PAUSE_MILLISECONDS = 700


def write_animation(path: Path, images: Iterable[np.ndarray], step_seconds: float) -> None:
    """Write RGB `images` as an MP4 or a looping GIF, depending on the extension of `path`.

    A GIF is built in memory.
    """
    if path.suffix.lower() == ".mp4":
        write_video(
            path,
            ((index * step_seconds, image) for index, image in enumerate(images)),
            1 / step_seconds,
        )
        return
    all_images = list(images)
    # A shared palette prevents flicker, and lets the encoder store only changed pixels.
    palette_sample = np.vstack(
        [image[::2, ::2] for image in all_images[:: math.ceil(len(all_images) / 8)]]
    )
    palette = Image.fromarray(palette_sample).quantize(255, Image.Quantize.FASTOCTREE)
    first_image, *other_images = (
        Image.fromarray(image).quantize(palette=palette, dither=Image.Dither.NONE)
        for image in all_images
    )
    durations = [
        _GIF_PAUSE_MILLISECONDS,
        *[round(1_000 * step_seconds)] * (len(other_images) - 1),
        _GIF_PAUSE_MILLISECONDS,
    ]
    with atomic_write(path) as temporary_path:
        first_image.save(
            temporary_path,
            "gif",
            save_all=True,
            append_images=other_images,
            duration=durations,
            loop=0,
        )


def write_video(
    path: Path, images: Iterable[tuple[float, np.ndarray]], frame_rate: float, quality: int = 23
) -> None:
    """Write an MP4 to `path`. Odd dimensions are stretched by a pixel, as H.264 requires.

    Args:
        path: The output file.
        images: Pairs of a timestamp in seconds and a uint8 RGB image (h, w, 3), all of one size.
        frame_rate: The nominal frames per second.
        quality: The constant rate factor of x264.

    Raises:
        DataError: `images` is empty.
    """
    remaining = iter(images)
    if (first := next(remaining, None)) is None:
        raise DataError(f"{path}: there are no frames to write", code="empty_clip")
    height, width = (side + side % 2 for side in first[1].shape[:2])
    reformatter = VideoReformatter()
    time_base = Fraction(1, _TICKS_PER_SECOND)
    timestamp = -1
    with (
        atomic_write(path) as temporary_path,
        av.open(f"file:{temporary_path}", "w", "mp4", {"movflags": "+faststart"}) as container,
    ):
        video_stream = container.add_stream(
            "libx264",
            Fraction(frame_rate).limit_denominator(1_001),
            # With the macroblock tree, x264 is nondeterministic on some processors.
            {"crf": str(quality), "preset": "veryfast", "mbtree": "0"},
        )
        encoder = video_stream.codec_context
        encoder.width = width
        encoder.height = height
        encoder.pix_fmt = "yuv420p"
        encoder.time_base = time_base
        encoder.colorspace = Colorspace.ITU709
        # x264's output depends on the thread count, so the count must not depend on the machine.
        encoder.thread_count = 1 if width * height < 640 * 360 else 4
        for seconds, image in chain([first], remaining):
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24"),
                width,
                height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                threads=1,
            )
            timestamp = max(round((seconds - first[0]) * _TICKS_PER_SECOND), timestamp + 1)
            frame.pts = timestamp
            frame.time_base = time_base
            container.mux(video_stream.encode(frame))
        container.mux(video_stream.encode())
