"""A simulated Aurora camera: a yard with a one-way path, and a store that is normally unvisited.

Positions are fractions of the image size, so a scene renders at any size and frame rate.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from oddmill.modalities.video.writer import write_video

type Incident = Literal["intruder", "runner", "wrong-way", "left-bag"]
type Color = tuple[int, int, int]

_LANE_RANGE = (0.68, 0.90)
_BODY_SIZE = (0.05, 0.19)
# Frames are rendered this many times larger and then downscaled, for subpixel motion.
_SUPERSAMPLING = 3


@dataclass(frozen=True)
class Actor:
    """`route` holds (seconds, x, y) waypoints of the feet. The actor exists only during it."""

    route: tuple[tuple[float, float, float], ...]
    color: Color
    is_bag: bool = False
    is_anomaly: bool = False

    def compute_positions(self, seconds: np.ndarray) -> np.ndarray:
        """Return the positions (n, 2) at `seconds`, with NaN while outside the image."""
        times, xs, ys = np.array(self.route).T
        x, y = (np.interp(seconds, times, coordinates, np.nan, np.nan) for coordinates in (xs, ys))
        return np.where((np.abs(x - 0.5) < 0.5 + _BODY_SIZE[0] / 4)[:, None], np.c_[x, y], np.nan)


@dataclass(frozen=True)
class Scene:
    """`light_gains` holds (seconds, gain) points, which are interpolated linearly."""

    seconds: float
    actors: tuple[Actor, ...]
    light_gains: tuple[tuple[float, float], ...] = ((0.0, 1.0),)
    seed: int = 0

    def compute_anomaly_mask(self, seconds: np.ndarray) -> np.ndarray:
        """Return whether an anomalous actor is visible at each of `seconds`."""
        mask = np.zeros(len(seconds), bool)
        for actor in self.actors:
            mask |= actor.is_anomaly & ~np.isnan(actor.compute_positions(seconds)[:, 0])
        return mask

    @property
    def person_count(self) -> int:
        return sum(not actor.is_bag for actor in self.actors)

    @property
    def active_seconds(self) -> float:
        """The total time during which a visible actor moves."""
        seconds = np.arange(0, self.seconds, 0.01)
        moving = np.zeros(len(seconds) - 1, bool)
        for actor in self.actors:
            moving |= np.abs(np.diff(actor.compute_positions(seconds), axis=0)).sum(1) > 0
        return float(moving.sum() * 0.01)


def make_normal_scene(seed: int, seconds: float = 12.0) -> Scene:
    """Return a scene in which groups of two to four walk left to right, under changing light."""
    rng = np.random.default_rng(seed)
    actors = []
    start = rng.uniform(0.3, 2.0)
    while start + 7.5 < seconds:
        crossing_seconds = rng.uniform(4.5, 5.5)
        for index in range(rng.integers(2, 5)):
            entry_time = start + 0.65 * index + rng.uniform(0, 0.1)
            actors.append(
                Actor(
                    _make_crossing_route(entry_time, crossing_seconds, rng.uniform(*_LANE_RANGE)),
                    _draw_coat_color(rng),
                )
            )
        start += rng.uniform(4.0, 7.0)
    return Scene(seconds, tuple(actors), _draw_light_gains(rng, seconds), seed)


def make_incident_scene(seed: int, kind: Incident = "intruder", seconds: float = 12.0) -> Scene:
    """Return a scene with one anomalous actor of `kind`, who appears after a quarter of it.

    The intruder crosses the grass alone, and paces in front of the store.
    """
    rng = np.random.default_rng(seed)
    start = seconds / 4
    lane = rng.uniform(*_LANE_RANGE)
    coat_color = _draw_coat_color(rng)
    match kind:
        case "intruder":
            times = np.linspace(start, 0.9 * seconds, 6).tolist()
            xs = (1.03, 0.78, 0.66, 0.80, 0.70, 1.03)
            route = tuple(
                (time, x, rng.uniform(0.44, 0.5)) for time, x in zip(times, xs, strict=True)
            )
        case "runner":
            route = _make_crossing_route(start, 1.6, lane)
        case "wrong-way":
            route = tuple((time, 1 - x, y) for time, x, y in _make_crossing_route(start, 5.0, lane))
        case "left-bag":
            x = rng.uniform(0.2, 0.8)
            route = ((start, x, lane), (seconds, x, lane))
    actor = Actor(route, coat_color, is_bag=kind == "left-bag", is_anomaly=True)
    return Scene(seconds, (actor,), _draw_light_gains(rng, seconds), seed)


def render_scene(
    scene: Scene,
    path: Path,
    size: tuple[int, int] = (192, 120),
    frame_rate: float = 10.0,
    noise: float = 2.0,
    quality: int = 23,
) -> np.ndarray:
    """Write `scene` as an MP4 of `size` (width, height), with sensor `noise` in gray levels.

    Returns:
        Whether each frame shows an anomaly.
    """
    seconds = np.arange(round(scene.seconds * frame_rate)) / frame_rate
    write_video(path, _render_frames(scene, seconds, size, noise), frame_rate, quality)
    return scene.compute_anomaly_mask(seconds)


def _make_crossing_route(
    start: float, crossing_seconds: float, lane: float
) -> tuple[tuple[float, float, float], ...]:
    return (start, -0.03, lane), (start + crossing_seconds, 1.03, lane)


def _draw_coat_color(rng: np.random.Generator) -> Color:
    red, green, blue = rng.integers((15, 15, 25), (110, 60, 120)).tolist()
    return red, green, blue


def _draw_light_gains(rng: np.random.Generator, seconds: float) -> tuple[tuple[float, float], ...]:
    change_time = rng.uniform(0, seconds)
    (initial_gain, final_gain) = rng.uniform(0.7, 1.1, 2)
    return (change_time, initial_gain), (change_time + rng.uniform(1, 4), final_gain)


def _render_frames(
    scene: Scene, seconds: np.ndarray, size: tuple[int, int], noise: float
) -> Iterator[tuple[float, np.ndarray]]:
    rng = np.random.default_rng(scene.seed)
    background = _render_background((_SUPERSAMPLING * size[0], _SUPERSAMPLING * size[1]))
    trajectories = [actor.compute_positions(seconds) for actor in scene.actors]
    gains = np.interp(seconds, *np.array(scene.light_gains).T).tolist()
    for index, timestamp in enumerate(seconds.tolist()):
        canvas = background.copy()
        for actor, trajectory in zip(scene.actors, trajectories, strict=True):
            if not np.isnan(trajectory[index, 0]):
                _paint_actor(canvas, actor, *trajectory[index])
        sensor_noise = noise * rng.standard_normal((size[1], size[0], 1), np.float32)
        image = np.asarray(canvas.reduce(_SUPERSAMPLING), np.float32) * gains[index] + sensor_noise
        yield timestamp, image.clip(0, 255).astype(np.uint8)


def _render_background(size: tuple[int, int]) -> Image.Image:
    grass = np.random.default_rng(0).normal(0, 7, (20, 32, 1)) + np.array([118, 158, 104])
    background = Image.fromarray(grass.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    wall = (168, 150, 132)
    path = (190, 186, 176)
    store = (176, 184, 196)
    door = (120, 128, 146)
    parts = [
        ((0, 0, 1, 0.2), wall),
        ((0, 0.62, 1, 0.94), path),
        ((0.62, 0.06, 0.92, 0.38), store),
        ((0.6, 0.03, 0.94, 0.1), (96, 84, 88)),
        ((0.73, 0.17, 0.81, 0.38), door),
        *(((x, 0.05, x + 0.07, 0.14), (214, 222, 228)) for x in (0.07, 0.24, 0.41)),
        *(((x, 0.62, x + 0.004, 0.94), (160, 156, 148)) for x in np.arange(0.06, 1, 0.125)),
    ]
    for box, color in parts:
        ImageDraw.Draw(background).rectangle(np.multiply(box, size * 2).tolist(), color)
    return background


def _paint_actor(canvas: Image.Image, actor: Actor, x: float, y: float) -> None:
    def compute_box(half_width: float, top: float, bottom: float) -> list[float]:
        half_extent = half_width * _BODY_SIZE[0]
        height = _BODY_SIZE[1]
        corners = (x - half_extent, y - top * height, x + half_extent, y - bottom * height)
        return np.multiply(corners, canvas.size * 2).tolist()

    draw = ImageDraw.Draw(canvas)
    if actor.is_bag:
        draw.rectangle(compute_box(0.55, 0.4, 0), actor.color)
        return
    stride = 0.2 + 0.15 * abs(np.sin(45 * x))
    draw.rectangle(compute_box(stride, 0.4, 0), (40, 42, 54))
    draw.ellipse(compute_box(0.5, 0.8, 0.25), actor.color)
    draw.ellipse(compute_box(0.28, 1, 0.74), (92, 64, 50))
