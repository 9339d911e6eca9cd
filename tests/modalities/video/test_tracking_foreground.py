import numpy as np
import pytest

from oddmill.demo.toy_camera import compute_occlusion, render_frames
from oddmill.demo.toy_world import make_toy_episode, make_toy_room
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.tracking.footage import ResampledFrame, resample_frames
from oddmill.modalities.video.tracking.foreground import (
    BackgroundModel,
    attach_backgrounds,
    compute_median_image,
    find_connected_components,
)
from support.video import make_indexed_frames, write_test_video


@pytest.mark.parametrize(
    ("frame_rate", "expected_numbers"),
    [(10, [0, 1, 2, 3]), (30, [0, 3, 6, 9]), (5, [0, None, 1, None])],
)
def test_steps_are_evenly_spaced_at_any_frame_rate(tmp_path, frame_rate, expected_numbers):
    resampled = list(
        resample_frames(
            Clip(write_test_video(tmp_path / "a.mp4", make_indexed_frames(12), frame_rate)), 0.1
        )
    )[:4]
    assert [
        None if frame.image is None else frame.frame_number for frame in resampled
    ] == expected_numbers


def test_segmentation_tolerates_dim_light_and_sparse_reading():
    episode = make_toy_episode(make_toy_room(0), 2, 100)
    frames = list(render_frames(episode))
    visible_fractions = compute_occlusion(episode)[0]
    background_model = BackgroundModel([compute_median_image(frames)])
    step = visible_fractions.min(1).argmax()
    dense = background_model.segment_image((0.6 * frames[step]).astype(np.uint8))
    sparse = background_model.segment_image(frames[step], np.zeros((80, 128), bool))
    positions = sorted(
        component.position.tolist()
        for component in find_connected_components(dense, dense.foreground, 10)
    )
    np.testing.assert_allclose(positions, sorted(episode.positions[step].tolist()), atol=0.5)
    assert sparse.read_fraction < 0.25
    assert (sparse.foreground & dense.foreground).sum() > 0.85 * dense.foreground.sum()


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_permanent_change_becomes_background(is_adaptive):
    frames = list(render_frames(make_toy_episode(make_toy_room(0), 2, 70)))
    known_background = compute_median_image(frames)
    known_background[60:75, 5:25] = 0
    frame, background_model = next(
        attach_backgrounds(
            [ResampledFrame(0, 0, image) for image in frames], [known_background], is_adaptive
        )
    )
    assert (
        BackgroundModel([known_background])
        .segment_image(frame.image)
        .foreground[60:75, 5:25]
        .mean()
        > 0.9
    )
    assert background_model.segment_image(frame.image).foreground[60:75, 5:25].mean() < 0.4
