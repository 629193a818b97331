import json

import numpy as np
import pytest
from PIL import Image

from hogsvm import FaceTracker, find_faces
from hogsvm.cli.commands import main
from hogsvm.faces.tracking import smooth_points
from minicnn.video import iter_video_frames
from tests.support.videos import write_test_video


@pytest.fixture(scope="module")
def render(colour_portrait):
    head = Image.fromarray(colour_portrait[90:390, 130:400]).reduce(3)

    def render_heads(*positions):
        canvas = Image.new("RGB", (384, 160), "grey")
        for position in positions:
            canvas.paste(head, position)
        return np.asarray(canvas)

    return render_heads


def test_identities_survive_a_crossing(render):
    tracker = FaceTracker(keypoints=False)
    results = [tracker.update(render((x, 10), (290 - x, 40))) for x in range(10, 290, 20)]
    first, last = (
        faces.track_ids[np.argsort(faces.boxes[:, 0])].tolist() for faces in (results[0], results[-1])
    )
    assert sorted(first) == [0, 1]
    assert last == first[::-1]


@pytest.mark.parametrize(("gap", "identity"), [(2, 0), (3, 1)])
def test_absent_face_is_dropped_and_keeps_its_identity_until_the_timeout(render, gap, identity):
    tracker = FaceTracker(timeout=2)
    frames = [render((50, 20)), *[render()] * gap, render((55, 20))]
    assert [tracker.update(frame).track_ids.tolist() for frame in frames] == [[0], *[[]] * gap, [identity]]


def test_jitter_is_damped(render):
    rng, tracker = np.random.default_rng(0), FaceTracker()
    frames = (render((50, 20)) + rng.normal(0, 6, (12, 160, 384, 1))).clip(0, 255).astype(np.uint8)
    smoothed, raw = ([find(frame).keypoints[0] for frame in frames] for find in (tracker.update, find_faces))
    assert np.abs(np.diff(smoothed, axis=0)).mean() < 0.5 * np.abs(np.diff(raw, axis=0)).mean()


@pytest.mark.parametrize("speed", [0.1, 0.5, 1, 3, 30])
def test_lag_is_at_most_half_of_the_noise(speed):
    points = np.zeros((1, 2))
    for step in range(50):
        points = smooth_points(points, np.array([[speed * step, 0]]), noise=1)
        assert speed * step - points[0, 0] <= 0.5


def test_command_tracks_and_draws_a_rotated_video(tmp_path, render, capsys):
    frames = [render((x, 20)) for x in (50, 60, 70)]
    video = write_test_video(tmp_path / "a.mp4", [np.rot90(frame) for frame in frames], rotation=-90)
    assert main(["faces", str(video), "--draw", str(tmp_path)]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["frame"], line["time"]) for line in lines] == [(0, 0), (1, 0.1), (2, 0.2)]
    [face] = lines[2]["faces"]
    assert face["track_id"] == 0
    np.testing.assert_allclose(face["keypoints"], find_faces(frames[2]).keypoints[0], atol=2.5)
    assert [frame.pixels.shape for frame in iter_video_frames(tmp_path / "a_faces.mp4")] == [
        (160, 384, 3)
    ] * 3
