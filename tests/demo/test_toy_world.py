import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddmill.demo.toy_camera import compute_occlusion, render_frames
from oddmill.demo.toy_world import add_incident, make_toy_episode, make_toy_room


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(0, 999))
def test_objects_stay_in_the_room_and_only_erratic_ones_turn_away_from_walls(room_seed, seed):
    episode = make_toy_episode(make_toy_room(room_seed), seed)
    radii = episode.widths[:, None] / 2
    walls = episode.room.walls
    assert (episode.positions - radii >= walls[:2] - 1e-9).all()
    assert (episode.positions + radii <= walls[2:] + 1e-9).all()
    turns = np.abs(np.diff(episode.positions, 2, axis=0)).max(2) > 1e-6
    near_wall = episode.bounced[1:-1] | episode.bounced[2:]
    assert (turns & ~near_wall).any(0).tolist() == episode.is_erratic.tolist()


def test_visible_fractions_match_the_rendered_frames():
    episode = make_toy_episode(make_toy_room(3), 5, 80)
    visible_fractions, occluders = compute_occlusion(episode)
    assert (visible_fractions == 0).any() and {0, 1, 2} & set(occluders[visible_fractions == 0])
    for image, fractions in zip(render_frames(episode), visible_fractions, strict=True):
        colored_pixels = sum(
            (np.abs(image - color).max(2) < 45).sum() for color in np.unique(episode.colors, axis=0)
        )
        areas = episode.widths**2 * np.where(episode.is_square, 1, np.pi / 4)
        assert colored_pixels == pytest.approx(fractions @ areas, rel=0.15, abs=12)


def test_incident_changes_only_its_marked_frames():
    normal = make_toy_episode(make_toy_room(0), 1, 20)
    anomalous = add_incident(normal, "flash")
    changed = [
        (before != after).any()
        for before, after in zip(render_frames(normal), render_frames(anomalous), strict=True)
    ]
    assert changed == anomalous.anomaly_mask.tolist() and sum(changed) == 1
