import av
import numpy as np
import pytest
from PIL import Image

from oddmill.errors import DataError
from oddmill.inference.events import Event, merge_alarms
from oddmill.modalities.video.decoding.clip import Clip, FrameScaler
from oddmill.modalities.video.overlay import write_overlay
from oddmill.modalities.video.timeline import draw_timeline
from support import raises_code
from support.video import make_indexed_frames, write_test_video

SCORES = np.array([0, 5, 7, 0, 6, 0, 0, 0, 9.0])


def merge_test_alarms(times, scores, **options):
    return merge_alarms(times, scores, 1 / (1 + scores), scores > 1, **options)


def test_alarms_merge_within_the_gap():
    times = np.arange(9) / 2
    assert [event.count for event in merge_test_alarms(times, SCORES)] == [2, 1, 1]
    assert merge_test_alarms(times, SCORES, gap=1) == [
        Event(start=0.5, end=2, first=1, last=4, peak=2, score=7, p_value=1 / 8, count=3),
        Event(start=4, end=4, first=8, last=8, peak=8, score=9, p_value=1 / 10, count=1),
    ]
    assert merge_test_alarms(times, 0 * SCORES) == []


def test_events_support_datetimes():
    times = np.datetime64("2026-01-01T00:00") + np.arange(9) * np.timedelta64(1, "m")
    assert len(merge_test_alarms(times, SCORES)) == 3
    first, _ = merge_test_alarms(times, SCORES, gap=np.timedelta64(120, "s"))
    assert (first.start, first.end) == (times[1], times[4])


def test_timeline_shows_one_anomalous_frame_in_an_hour(tmp_path):
    seconds = np.arange(108_000) / 30
    scores = np.zeros(108_000)
    scores[81_001] = 9
    draw_timeline(
        tmp_path / "t.png", "$a$.mp4", seconds, scores, 1, np.array([[2_700, 2_700]]), scores
    )
    pixels = np.asarray(Image.open(tmp_path / "t.png").convert("RGB"), int)
    blue = (pixels[..., 2] - pixels[..., 0] > 40)[100:150].any(0)
    assert np.flatnonzero(blue).mean() / len(blue) == pytest.approx(0.07 + 0.75 * 0.89, abs=0.01)


@pytest.mark.parametrize("frames", [None, range(30, 40)])
def test_overlay_marks_the_region_and_frames_of_an_alarm(tmp_path, frames):
    clip = Clip(
        write_test_video(
            tmp_path / "a.mp4", make_indexed_frames(50, (160, 90)), options={"g": "12"}
        )
    )
    heat = np.zeros((5, 8))
    frame_numbers = frames or range(50)
    heat[3:, :2] = 4
    results = (
        (heat * (frame_number >= 35), 4.0 * (frame_number >= 35)) for frame_number in frame_numbers
    )
    write_overlay(tmp_path / "out.mp4", clip, results, 3, frames)

    overlay = Clip(tmp_path / "out.mp4")
    assert (overlay.metadata.width, overlay.metadata.height, overlay.metadata.frame_rate) == (
        90,
        160,
        pytest.approx(10),
    )
    for frame_number, (_, _, frame) in zip(frame_numbers, overlay.decode_frames(), strict=True):
        image = FrameScaler(90, 160, color=True)(frame).astype(int)
        assert image[80, 60] == pytest.approx(4 * frame_number, abs=5)
        red = image[..., 0] - image[..., 1] > 50
        assert red[140, 8] == red[80, -1] == (frame_number >= 35)
    content = (tmp_path / "out.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open(str(tmp_path / "out.mp4")) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.format.name) == ("h264", "yuv420p")


def test_overlay_accepts_odd_dimensions_and_rejects_zero_frames(tmp_path):
    clip = Clip(
        write_test_video(tmp_path / "a.webm", make_indexed_frames(3, (33, 45)), codec="libvpx")
    )
    results = [(np.ones((2, 2)), 4.0)] * 3
    write_overlay(tmp_path / "out.mp4", clip, results, 3)
    assert Clip(tmp_path / "out.mp4").metadata.width == 46
    with raises_code("empty_clip", "none.mp4", error_class=DataError):
        write_overlay(tmp_path / "none.mp4", clip, results, 3, range(7, 9))
    assert not (tmp_path / "none.mp4").exists()
