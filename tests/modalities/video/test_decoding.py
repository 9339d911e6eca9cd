import tracemalloc

import av
import numpy as np
import pytest
from PIL import Image

from oddmill.errors import DataError
from oddmill.modalities.video.decoding.clip import Clip, ClipMetadata
from oddmill.modalities.video.decoding.windows import WINDOW_SHAPE, read_windows
from oddmill.modalities.video.files import list_clips
from support import raises_code
from support.video import make_indexed_frames, write_test_video

CONTAINER_OPTIONS = {
    "index-last.mp4": {},
    "index-first.mp4": {"movflags": "faststart"},
    "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "clip.mov": {},
    "clip.mkv": {},
    "live.mkv": {"live": "1"},
    "clip.webm": {"codec": "libvpx"},
    "clip.avi": {"codec": "mjpeg"},
    "reordered.avi": {},
    "clip.ts": {},
    "clip.mpg": {"codec": "mpeg2video"},
}


def read_all_windows(clip, **options):
    return [np.concatenate(parts) for parts in zip(*read_windows(clip, **options), strict=True)]


def decode_frame_indices(windows):
    """Return the frame indices that `make_indexed_frames` encoded as gray levels."""
    return (windows.mean((2, 3)) / 4).round().astype(int)


def make_noise_frames(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, 48, 64), np.uint8))


@pytest.mark.parametrize("name", CONTAINER_OPTIONS)
def test_each_container_yields_all_frames_and_timestamps(tmp_path, name):
    path = write_test_video(
        tmp_path / name, make_indexed_frames(30, step=8), 25, **CONTAINER_OPTIONS[name]
    )
    for clip in (Clip(path), Clip(path.read_bytes())):
        frame_numbers, seconds, windows = read_all_windows(clip)
        assert frame_numbers.tolist() == list(range(30))
        assert seconds == pytest.approx(frame_numbers / 25, abs=1e-3)
        assert windows.shape == (30, *WINDOW_SHAPE)
        assert windows[:, -1].mean((1, 2)) == pytest.approx(8 * frame_numbers, abs=3)
        assert clip.metadata == ClipMetadata(64, 48, 30, pytest.approx(1.2), pytest.approx(25))


@pytest.mark.parametrize("fraction", [0.3, 0.6, 0.95])
@pytest.mark.parametrize("name", CONTAINER_OPTIONS)
def test_truncated_file_is_rejected_with_its_name(tmp_path, name, fraction):
    content = write_test_video(
        tmp_path / name, make_noise_frames(30), 25, **CONTAINER_OPTIONS[name]
    ).read_bytes()
    with pytest.raises(DataError) as raised:
        read_all_windows(Clip(content[: int(fraction * len(content))], name))
    assert raised.value.code in ("truncated_file", "corrupt_file")
    assert str(raised.value).startswith(name)


def test_trailer_and_longer_audio_are_not_truncation(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        audio_stream = container.add_stream("aac", 8000)
        video_stream = container.add_stream("libx264", 10)
        video_stream.codec_context.width = 64
        video_stream.codec_context.height = 48
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(audio_stream.encode(silence) + audio_stream.encode())
        for frame in make_indexed_frames(10):
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(video_stream.encode())
    clip = Clip((tmp_path / "a.mp4").read_bytes() + b"trailer from a phone")
    assert (len(read_all_windows(clip)[0]), clip.metadata.duration_seconds) == (
        10,
        pytest.approx(1),
    )


def test_corrupt_file_is_rejected(tmp_path):
    content = bytearray(write_test_video(tmp_path / "a.mp4", make_noise_frames(30)).read_bytes())
    content[len(content) // 3 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 3)
    with raises_code("corrupt_file", "a.mp4", error_class=DataError):
        read_all_windows(Clip(bytes(content), "a.mp4"))


@pytest.mark.parametrize("content", [b"", b"not a video" * 99, b"RIFF", b"\x1a\x45\xdf\xa3\x00"])
def test_non_video_bytes_are_rejected(content):
    with pytest.raises(DataError) as raised:
        read_all_windows(Clip(content, "upload"))
    assert raised.value.code in ("unsupported_format", "truncated_file")
    assert str(raised.value).startswith("upload")


def test_playlist_does_not_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_test_video(tmp_path / "other.ts", make_indexed_frames(10))
    playlists = {
        "list.mp4": "ffconcat version 1.0\nfile other.ts\n",
        "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        with av.open(name) as unrestricted:
            assert next(unrestricted.decode(video=0)).width == 64
        for source in (tmp_path / name, text.encode()):
            with raises_code("unsupported_format", error_class=DataError):
                read_all_windows(Clip(source))


def test_oversized_frame_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("oddmill.modalities.video.decoding.clip.MAX_PIXELS", 3_000)
    with raises_code("limit_exceeded", "3,000", "64 x 48", error_class=DataError):
        read_all_windows(Clip(write_test_video(tmp_path / "a.mp4", make_indexed_frames(3))))


def test_lags_are_in_seconds_and_padded_with_the_first_frame(tmp_path):
    def read_window_indices(frame_rate):
        path = write_test_video(tmp_path / f"{frame_rate}.mp4", make_indexed_frames(30), frame_rate)
        return decode_frame_indices(read_all_windows(Clip(path))[2]).tolist()

    indices_at_5_fps = read_window_indices(5)
    assert indices_at_5_fps[:3] == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 2]]
    assert indices_at_5_fps[20] == [17, 18, 19, 20]
    assert read_window_indices(25)[20] == [5, 10, 15, 20]
    assert read_window_indices(1)[20] == [19, 19, 19, 20]


def test_variable_frame_rate_keeps_timestamps(tmp_path):
    times = np.r_[np.arange(10) * 0.2, 2 + np.arange(20) * 0.05]
    _, seconds, windows = read_all_windows(
        Clip(write_test_video(tmp_path / "a.mkv", make_indexed_frames(30), times=times))
    )
    assert seconds == pytest.approx(times)
    assert decode_frame_indices(windows)[14].tolist() == [8, 9, 10, 14]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_window_is_independent_of_the_frame_selection(tmp_path, name):
    clip = Clip(
        write_test_video(tmp_path / name, make_indexed_frames(600, step=5), options={"g": "40"})
    )
    _, seconds, windows = read_all_windows(clip)
    assert (windows[6:, 0] == windows[:-6, -1]).all()
    for options, expected in [
        ({"interval": 1.0}, range(0, 600, 10)),
        ({"frames": range(322, 340)}, range(322, 340)),
        ({"frames": range(2, 9)}, range(2, 9)),
        ({"frames": range(590, 700)}, range(590, 600)),
    ]:
        frame_numbers, times, selected_windows = read_all_windows(clip, **options)
        assert frame_numbers.tolist() == list(expected)
        assert times == pytest.approx(seconds[frame_numbers])
        assert (selected_windows == windows[frame_numbers]).all()


def test_rotation_metadata_is_applied(tmp_path):
    upright = np.zeros((48, 64), np.uint8)
    upright[:24, :16] = 250
    expected_windows = read_all_windows(Clip(write_test_video(tmp_path / "a.mp4", [upright] * 3)))[
        2
    ]
    rotated_clip = Clip(
        write_test_video(tmp_path / "b.mp4", [np.rot90(upright, -1)] * 3, rotation=90)
    )
    assert (rotated_clip.metadata.width, rotated_clip.metadata.height) == (64, 48)
    assert np.abs(read_all_windows(rotated_clip)[2] - expected_windows.astype(int)).mean() < 2


def test_size_and_timestamps_may_change_within_a_stream(tmp_path):
    parts = [
        write_test_video(tmp_path / "a.ts", make_indexed_frames(10, size)).read_bytes()
        for size in [(48, 64), (96, 80)]
    ]
    _, seconds, windows = read_all_windows(Clip(b"".join(parts)))
    assert decode_frame_indices(windows)[:, -1].tolist() == 2 * list(range(10))
    assert seconds == pytest.approx(np.arange(20) / 10)


def test_frame_directory_is_read_in_natural_order(tmp_path):
    for index, image in enumerate(make_indexed_frames(12)):
        Image.fromarray(image).resize((64 + index, 48)).save(tmp_path / f"f{index}.png")
    clip = Clip(tmp_path, "walk", frame_rate=5)
    assert decode_frame_indices(read_all_windows(clip)[2])[11].tolist() == [8, 9, 10, 11]
    assert decode_frame_indices(read_all_windows(clip, frames=range(10, 11))[2]).tolist() == [
        [7, 8, 9, 10]
    ]
    assert clip.metadata == ClipMetadata(64, 48, 12, pytest.approx(2.4), 5)
    with raises_code("missing_frame_rate", error_class=DataError):
        read_all_windows(Clip(tmp_path))
    (tmp_path / "f5.png").write_bytes(b"broken")
    with pytest.raises(DataError, match=r"walk/f5\.png"):
        read_all_windows(clip)


def test_list_clips_skips_previews_and_hidden_files(tmp_path):
    for name in ["a.MP4", "a.jpg", "deep/b.mkv", "frames/1.png", ".c.mp4", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [clip.name for clip in list_clips(tmp_path)] == ["a.MP4", "deep/b.mkv", "frames"]


def test_memory_is_independent_of_clip_length(tmp_path):
    peaks = []
    for count in (800, 4_000):
        clip = Clip(write_test_video(tmp_path / "a.mp4", make_indexed_frames(count, (16, 16))))
        tracemalloc.start()
        assert sum(len(block.frame_numbers) for block in read_windows(clip)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
