"""Small clips with known contents, encoded by PyAV itself."""

from fractions import Fraction

import av
import numpy as np
from scipy import ndimage


def write_test_video(
    path, images, rate=10, codec="libx264", times=None, rotation=0, options=None, **muxer
):
    """`images` are grey. `times` are in seconds, and `muxer` holds the container's options."""
    repeatable = {"mbtree": "0"} if codec == "libx264" else {}
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate, repeatable | (options or {}))
        stream.codec_context.height, stream.codec_context.width = images[0].shape
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.thread_count = 1
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.dstack([image] * 3), "rgb24")
            if times is not None:
                frame.pts = round(1000 * times[index])
                frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_indexed_frames(count, size=(48, 64), step=4):
    """Flat images whose grey level tells their index."""
    return [np.full(size, step * index % 256, np.uint8) for index in range(count)]


def write_bouncing_shapes_video(path, seed):
    """Squares and discs that bounce about and cross, at a random size, rate, noise and quality,
    under changing light. They show only while they move, or stand about before and after.

    Returns how many there are, and for how many seconds they move.
    """
    rng = np.random.default_rng(seed)
    width, height = [(128, 96), (160, 120), (320, 180), (240, 240)][rng.integers(4)]
    rate = int(rng.choice([5, 10, 15, 25]))
    count = int(rng.integers(6))
    stay = rng.random() < 0.5
    start = rng.uniform(0, 3)
    active = rng.uniform(2.5, 7)
    noise = rng.uniform(0, 6)
    ground = ndimage.zoom(rng.uniform(70, 130, (6, 8)), (height / 6, width / 8), order=1)
    positions = 0.1 + 0.8 * (np.array(divmod(rng.permutation(9)[:count], 3)).T + 0.5) / 3
    heading = rng.uniform(0, 2 * np.pi, count)
    speeds = rng.uniform(0.06, 0.3, (count, 1)) * np.c_[np.sin(heading), np.cos(heading)]
    radii = rng.uniform(0.035, 0.07, count) * height
    shades = rng.choice([15, 200, 230], count)
    cloud = rng.uniform(0, 10)
    gain = rng.uniform(0.65, 1.1)
    ys, xs = np.ogrid[:height, :width]
    images = []
    for now in np.arange(10 * rate) / rate:
        image = ground.astype(np.float32)
        moved = positions + speeds * np.clip(now - start, 0, active)
        centers = (0.9 - np.abs((moved - 0.1) % 1.6 - 0.8)) * (height, width)
        for index, (y, x) in enumerate(centers if stay or 0 <= now - start < active else []):
            reach = (np.hypot if index % 2 else np.maximum)(np.abs(ys - y), np.abs(xs - x))
            image += (radii[index] + 0.5 - reach).clip(0, 1) * (shades[index] - image)
        image *= np.interp(now, [cloud, cloud + seed % 3 + 0.01], [1, gain])
        image += noise * rng.standard_normal(image.shape, np.float32)
        images.append(image.clip(0, 255).astype(np.uint8))
    write_test_video(
        path, images, rate, options={"crf": str(rng.integers(18, 31)), "preset": "veryfast"}
    )
    return count, active if count else 0
