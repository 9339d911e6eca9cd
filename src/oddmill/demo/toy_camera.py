"""Renders episodes of the toy world, and computes their ground-truth occlusion."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from oddmill.demo.toy_world import TOY_FRAME_RATE, TOY_FRAME_SIZE, Episode, Room
from oddmill.modalities.video.writer import write_video

_SENSOR_NOISE = 2.0
_XS, _YS = np.meshgrid(*(np.arange(side, dtype=np.float32) + 0.5 for side in TOY_FRAME_SIZE))


def write_episode_video(episode: Episode, path: Path) -> None:
    timed_images = (
        (step / TOY_FRAME_RATE, image) for step, image in enumerate(render_frames(episode))
    )
    write_video(path, timed_images, TOY_FRAME_RATE, quality=20)


def render_frames(episode: Episode) -> Iterator[np.ndarray]:
    """Yield a uint8 image (80, 128, 3) with sensor noise for each step of `episode`."""
    rng = np.random.default_rng([episode.seed, 3])
    room = episode.room
    background, depth, _ = _render_room(room)
    for positions in episode.positions:
        image = background.copy()
        for object_index in episode.depths.argsort():
            if not np.isnan(positions[object_index, 0]):
                region, coverage = _compute_coverage(episode, object_index, positions[object_index])
                coverage = coverage * (depth[region] < episode.depths[object_index])
                image[region] += coverage[..., None] * (
                    episode.colors[object_index] - image[region]
                )
        image += _SENSOR_NOISE * rng.standard_normal((*_XS.shape, 1), np.float32)
        yield image.round().clip(0, 255).astype(np.uint8)


def compute_occlusion(episode: Episode) -> tuple[np.ndarray, np.ndarray]:
    """Return the visible fraction and the main occluder of each object, both (steps, objects).

    An occluder is the index of a static occluder, or their count plus the index of an object.
    """
    _, depth, occluder_map = _render_room(episode.room)
    occluder_count = len(episode.room.occluders)
    object_count = len(episode.widths)
    visible_fractions = np.zeros(episode.bounced.shape)
    occluders = np.zeros(episode.bounced.shape, int)
    for step, positions in enumerate(episode.positions):
        front_labels = occluder_map.copy()
        masks = {}
        for object_index in episode.depths.argsort():
            if not np.isnan(positions[object_index, 0]):
                region, coverage = _compute_coverage(episode, object_index, positions[object_index])
                masks[object_index] = region, coverage > 0.5
                front_labels[region][
                    (coverage > 0.5) & (depth[region] < episode.depths[object_index])
                ] = occluder_count + object_index
        for object_index, (region, mask) in masks.items():
            counts = np.bincount(
                front_labels[region][mask], minlength=occluder_count + object_count
            )
            visible_fractions[step, object_index] = (
                counts[occluder_count + object_index] / mask.sum()
            )
            counts[occluder_count + object_index] = 0
            occluders[step, object_index] = counts.argmax()
    return visible_fractions, occluders


def _render_room(room: Room) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the background image, and per pixel the depth and occluder index, or -1 for none."""
    rng = np.random.default_rng([room.seed, 4])
    texture = ndimage.zoom(rng.normal(0, 7, (10, 16, 1)), (8, 8, 1), order=1)
    image = np.full((*_XS.shape, 3), 84.0)
    depth = np.full(_XS.shape, -1.0)
    occluder_map = np.full(_XS.shape, -1)
    left, top, right, bottom = room.walls
    image[top:bottom, left:right] = 132, 140, 146
    for index, (left, top, right, bottom) in enumerate(room.occluders):
        box = slice(top, bottom), slice(left, right)
        image[box] = room.occluder_colors[index]
        depth[box] = room.depths[index]
        occluder_map[box] = index
    return (image + texture).astype(np.float32), depth, occluder_map


def _compute_coverage(
    episode: Episode, object_index: int, position: np.ndarray
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return the region around an object, and the fraction of each pixel that the object covers."""
    radius = episode.widths[object_index] / 2
    columns, rows = (
        slice(max(int(coordinate - radius - 1), 0), int(coordinate + radius + 2))
        for coordinate in position
    )
    offset_x = np.abs(_XS[rows, columns] - position[0])
    offset_y = np.abs(_YS[rows, columns] - position[1])
    distance = (np.maximum if episode.is_square[object_index] else np.hypot)(offset_x, offset_y)
    return (rows, columns), (radius + 0.5 - distance).clip(0, 1)
