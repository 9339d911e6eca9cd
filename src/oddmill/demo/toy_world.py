"""A toy world with ground truth: objects bounce in a room, behind occluders and each other.

A room is the view of one fixed camera, and each seed gives another episode in it. Positions are (x,
y) in pixels, and one step is one frame.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

TOY_FRAME_SIZE = (128, 80)
TOY_FRAME_RATE = 10
type Incident = Literal["intruder", "flash", "runner"]

# With so few colors, objects often share one, so color alone cannot identify them.
_OBJECT_COLORS = np.array(
    [(225, 50, 45), (245, 205, 40), (40, 90, 235), (15, 130, 55), (250, 150, 240)]
)
_OCCLUDER_COLORS = ((58, 54, 66), (206, 198, 184), (104, 76, 56))
_ERRATIC_FRACTION = 1 / 3
_TURN_RADIANS = 0.3


@dataclass(frozen=True)
class Room:
    """`walls` and each of `occluders` are (left, top, right, bottom).

    A greater depth is in front. Some objects pass in front of the first occluder, and none in front
    of the others.
    """

    walls: np.ndarray
    occluders: np.ndarray
    occluder_colors: np.ndarray
    seed: int
    depths: tuple[float, ...] = (0.7, 2.0, 3.0)


@dataclass(frozen=True)
class Episode:
    """The ground truth of one clip. The arrays not listed here have one row per object.

    Attributes:
        positions: Shape (steps, objects, 2), with NaN where an object is absent.
        bounced: Whether an object hits a wall, with shape (steps, objects).
        anomaly_mask: Marks the steps of an incident.
    """

    room: Room
    positions: np.ndarray
    bounced: np.ndarray
    anomaly_mask: np.ndarray
    widths: np.ndarray
    colors: np.ndarray
    is_square: np.ndarray
    depths: np.ndarray
    is_erratic: np.ndarray
    seed: int


def make_toy_room(seed: int) -> Room:
    """Return a room with one isolated occluder and two overlapping ones."""
    rng = np.random.default_rng([seed, 0])
    walls = np.array([0, 0, *TOY_FRAME_SIZE]) + rng.integers(2, 7, 4) * [1, 1, -1, -1]
    corners = np.array([(22, 20), (70, 14), (80, 42)]) + rng.integers(-4, 5, (3, 2))
    sizes = np.array([(20, 34), (20, 36), (28, 19)]) + rng.integers(-1, 3, (3, 2))
    occluders = np.hstack([corners, corners + sizes])
    if rng.random() < 0.5:
        occluders[:, [0, 2]] = TOY_FRAME_SIZE[0] - occluders[:, [2, 0]]
    return Room(walls, occluders, rng.permutation(_OCCLUDER_COLORS), seed)


def make_toy_episode(room: Room, seed: int, steps: int = 200) -> Episode:
    """Simulate three or four objects at constant speeds.

    An erratic object looks like the others, but changes direction at random.
    """
    rng = np.random.default_rng([seed, 1])
    count = int(rng.integers(3, 5))
    widths = rng.uniform(9, 11, count)
    is_erratic = rng.random(count) < _ERRATIC_FRACTION
    positions, bounced = _simulate_trajectories(
        room, widths, rng.uniform(1.5, 3, count), is_erratic, steps, rng
    )
    colors = rng.choice(_OBJECT_COLORS, count)
    is_square = rng.random(count) < 0.5
    anomaly_mask = np.zeros(steps, bool)
    depths = rng.random(count)
    return Episode(
        room, positions, bounced, anomaly_mask, widths, colors, is_square, depths, is_erratic, seed
    )


def add_incident(episode: Episode, kind: Incident) -> Episode:
    """Return `episode` with an anomalous object that appears suddenly, in front of all others.

    The `intruder` is large and slow, the `runner` is fast, and the `flash` lasts one frame.
    """
    rng = np.random.default_rng([episode.seed, 2])
    steps = len(episode.positions)
    width, speed, duration, color = {
        "intruder": (15, 0.7, steps // 4, (250, 250, 250)),
        "runner": (10, 9.0, steps // 4, rng.choice(_OBJECT_COLORS)),
        "flash": (12, 0.0, 1, (255, 255, 255)),
    }[kind]
    start = rng.integers(steps // 4, steps // 2)
    anomaly_mask = (np.arange(steps) >= start) & (np.arange(steps) < start + duration)
    widths, speeds, is_erratic = (np.array([value]) for value in (width, speed, False))
    positions, bounced = _simulate_trajectories(
        episode.room, widths, speeds, is_erratic, steps, rng
    )
    positions[~anomaly_mask] = np.nan
    return replace(
        episode,
        positions=np.hstack([episode.positions, positions]),
        bounced=np.hstack([episode.bounced, bounced]),
        anomaly_mask=anomaly_mask,
        widths=np.append(episode.widths, width),
        colors=np.vstack([episode.colors, color]),
        is_square=np.append(episode.is_square, True),
        depths=np.append(episode.depths, 9.0),
        is_erratic=np.append(episode.is_erratic, False),
    )


def _simulate_trajectories(
    room: Room,
    widths: np.ndarray,
    speeds: np.ndarray,
    is_erratic: np.ndarray,
    steps: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return unbounded trajectories reflected at the walls, and the mask of the reflections."""
    low = room.walls[:2] + widths[:, None] / 2
    high = room.walls[2:] - widths[:, None] / 2
    turns = rng.normal(0, _TURN_RADIANS, (steps, len(widths))) * is_erratic
    headings = rng.uniform(0, 2 * np.pi, len(widths)) + turns.cumsum(0)
    displacements = speeds[:, None] * np.stack([np.cos(headings), np.sin(headings)], 2)
    unbounded = rng.random(low.shape) + displacements.cumsum(0) / (high - low)
    reflections = np.floor(unbounded)
    bounced = np.diff(reflections, axis=0, prepend=reflections[:1]).any(2)
    return low + (high - low) * (1 - np.abs(unbounded % 2 - 1)), bounced
