import sys
from fractions import Fraction

import numpy as np
import pytest

from minicnn.video import iter_video_frames, select_output_suffix, write_video
from tests.support.videos import write_test_video

QUADRANTS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 220]]], np.uint8)
PIXELS = QUADRANTS.repeat(16, axis=0).repeat(24, axis=1)


def assert_similar(pixels, expected):
    assert pixels.shape == expected.shape
    assert np.median(np.abs(pixels.astype(int) - expected).max(axis=2)) <= 5


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("rotation_count", range(4))
def test_frames_follow_the_display_matrix(tmp_path, rotation_count, hflip):
    path = write_test_video(tmp_path / "a.mp4", [PIXELS] * 2, rotation=90 * rotation_count, hflip=hflip)
    expected = np.rot90(PIXELS, rotation_count)[:, :: -1 if hflip else 1]
    frames = list(iter_video_frames(path))
    assert [frame.time for frame in frames] == [0, 0.1]
    assert_similar(frames[1].pixels, expected)


@pytest.mark.parametrize("suffix", [".mp4", ".MOV", ".mkv", ".webm", ".avi"])
def test_copy_has_the_same_frames_and_times(tmp_path, suffix):
    source = write_test_video(tmp_path / f"a: é{suffix}", [PIXELS] * 3, times=[0, 1, 5])
    write_video(copy := tmp_path / f"b{select_output_suffix(source)}", iter_video_frames(source), source)
    frames = list(iter_video_frames(copy))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.5], abs=1e-3)
    assert_similar(frames[2].pixels, PIXELS)


def test_copy_is_upright_with_audio_and_without_location(tmp_path):
    av = pytest.importorskip("av")
    source = write_test_video(tmp_path / "a.mp4", [PIXELS[1:]] * 9, rotation=90, audio=True, aspect=2)
    write_video(copy := tmp_path / "b.mp4", iter_video_frames(source), source)
    packets, tags = [], []
    for path in (source, copy):
        with av.open(path) as container:
            packets.append([(bytes(packet), packet.pts) for packet in container.demux(audio=0)])
            tags.append("location" in container.metadata)
    assert packets[1] == packets[0]
    assert tags == [True, False]
    frame = next(iter_video_frames(copy))
    assert frame.pixel_aspect == Fraction(1, 2)
    assert_similar(frame.pixels, np.rot90(PIXELS[1:]))


def test_source_is_never_overwritten(tmp_path):
    source = write_test_video(tmp_path / "a.mp4", [PIXELS])
    with pytest.raises(ValueError, match="which is the source"):
        write_video(source, iter_video_frames(source), source)
    assert len(list(iter_video_frames(source))) == 1


@pytest.mark.parametrize("contents", [b"", b"not a video", None])
def test_unreadable_file_is_named(tmp_path, contents):
    pytest.importorskip("av")
    if contents is not None:
        (tmp_path / "a.mp4").write_bytes(contents)
    with pytest.raises(OSError, match=r"a\.mp4"):
        list(iter_video_frames(tmp_path / "a.mp4"))


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match="`video` extra"):
        next(iter_video_frames("a.mp4"))
