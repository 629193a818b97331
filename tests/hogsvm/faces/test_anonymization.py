import numpy as np
import pytest
from PIL import ExifTags, Image

from hogsvm import anonymize_faces, find_faces
from hogsvm.cli.commands import main
from hogsvm.faces import anonymization
from minicnn.images import iter_frames
from minicnn.video import VideoFrame, iter_video_frames
from tests.support.videos import write_test_video


@pytest.fixture(scope="module")
def small_portrait(colour_portrait):
    return np.array(Image.fromarray(colour_portrait).reduce(2))


@pytest.mark.parametrize("rotation_count", range(4))
def test_face_is_covered_at_any_right_angle(small_portrait, face, rotation_count):
    before = small_portrait.copy()
    hidden = np.rot90(anonymize_faces(np.rot90(small_portrait, rotation_count)), -rotation_count)
    x, y = (face.keypoints[0] / 2).astype(int).T
    assert (hidden[y.min() : y.max(), x.min() : x.max()] == anonymization.FILL_LEVEL).all()
    assert (hidden == before).all(axis=2).mean() > 0.5
    assert len(find_faces(hidden)) == 0
    np.testing.assert_array_equal(small_portrait, before)


def test_neighbouring_frames_are_covered_too(small_portrait):
    images = [np.zeros_like(small_portrait)] * 10
    images[4] = small_portrait
    frames = list(anonymization.anonymize_frames(map(VideoFrame, images, range(10), strict=True), 0))
    assert [frame.time for frame in frames] == list(range(10))
    assert [frame.time for frame in frames if frame.pixels.any()] == list(range(1, 8))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".heic"])
def test_command_writes_an_upright_copy_without_metadata(tmp_path, small_portrait, suffix):
    pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = "SECRET", 1 if suffix == ".heic" else 6
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "SECRET"}
    stored = small_portrait if suffix == ".heic" else np.rot90(small_portrait)
    Image.fromarray(stored).save(source := tmp_path / f"a{suffix}", exif=exif.tobytes(), comment=b"SECRET")
    assert b"SECRET" in source.read_bytes()
    assert main(["anonymize", str(source), "-o", str(tmp_path / "out")]) == 0
    copy = tmp_path / "out" / source.name
    assert b"SECRET" not in copy.read_bytes()
    with Image.open(copy) as image:
        assert image.size == small_portrait.shape[1::-1]
        assert len(find_faces(image)) == 0


@pytest.mark.parametrize("suffix", [".gif", ".tif", ".webp", ".png"])
def test_every_frame_of_an_animation_is_covered(tmp_path, small_portrait, suffix):
    first, second = (Image.fromarray(np.roll(small_portrait, shift, axis=1)) for shift in (0, 30))
    first.save(source := tmp_path / f"a{suffix}", save_all=True, append_images=[second], duration=[70, 200])
    assert main(["anonymize", str(source), "-o", str(tmp_path / "out")]) == 0
    frames = iter_frames(tmp_path / "out" / source.name)
    results = [(len(find_faces(image)), image.info.get("duration")) for _, image in frames]
    assert results == ([(0, None)] * 2 if suffix == ".tif" else [(0, 70), (0, 200)])


def test_command_overwrites_nothing_and_survives_a_corrupt_file(tmp_path, small_portrait, capsys):
    (tmp_path / "trip").mkdir()
    Image.fromarray(small_portrait).save(tmp_path / "trip" / "a.jpg")
    (tmp_path / "b.jpg").write_bytes((before := (tmp_path / "trip" / "a.jpg").read_bytes())[:2000])
    assert main(["anonymize", str(tmp_path), "-o", str(tmp_path)]) == 1
    assert "b.jpg" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*.jpg")) == ["a.jpg", "a2.jpg", "b.jpg"]
    assert (tmp_path / "trip" / "a.jpg").read_bytes() == before


def test_earlier_outputs_are_not_inputs(tmp_path):
    Image.new("L", (9, 9)).save(tmp_path / "a.png")
    for _ in range(2):
        assert main(["anonymize", str(tmp_path), "-o", str(tmp_path / "out")]) == 0
    assert sorted(path.name for path in (tmp_path / "out").rglob("*")) == ["a.png", "a2.png"]


def test_command_covers_a_video_and_leaves_no_partial_file(tmp_path, small_portrait):
    write_test_video(tmp_path / "a.mp4", [np.rot90(small_portrait)] * 2, rotation=-90)
    (tmp_path / "b.mp4").write_text("not a video")
    assert main(["anonymize", str(tmp_path), "-o", str(tmp_path / "out")]) == 1
    [copy] = (tmp_path / "out").iterdir()
    frames = [frame.pixels for frame in iter_video_frames(copy)]
    assert [(pixels.shape, len(find_faces(pixels))) for pixels in frames] == [(small_portrait.shape, 0)] * 2
