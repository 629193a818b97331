import contextlib
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core import event
from PIL import Image

import hogsvm
from hogsvm.cli import commands
from minicnn.images import decoding
from tests.support.images import deny_listing


@pytest.fixture
def image_directory(tmp_path, colour_portrait):
    (tmp_path / "images" / "trip").mkdir(parents=True)
    for name in ["a.png", "a.JPG", "trip/a.png", 'trip/"Zoë" \\ 1.png']:
        Image.fromarray(colour_portrait).reduce(3).save(tmp_path / "images" / name)
    (tmp_path / "images" / "notes.txt").write_text("not a image")
    return tmp_path / "images"


def run_faces_command(capsys, *arguments):
    status = commands.main(["faces", *map(str, arguments)])
    out, err = capsys.readouterr()
    return (
        status,
        [json.loads(line) for line in out.splitlines()],
        [e for e in err.splitlines() if "ompil" not in e],
    )


def test_demo_writes_an_annotated_portrait(tmp_path, monkeypatch, capsys, face):
    monkeypatch.chdir(tmp_path)
    assert commands.main(["demo"]) == 0
    [image] = tmp_path.iterdir()
    assert image.name in capsys.readouterr().out
    red, green, _ = Image.open(image).getpixel(tuple(face.keypoints[0, 30].round().astype(int).tolist()))
    assert red > green + 120


def test_each_image_gets_a_json_line_with_the_functions_results(image_directory, capsys):
    status, lines, errors = run_faces_command(capsys, image_directory)
    assert (status, errors) == (0, [])
    assert [Path(line["file"]) for line in lines] == sorted(image_directory.rglob("*.[pJ]*"))
    for line in lines:
        [face], expected = line["faces"], hogsvm.find_faces(line["file"])
        assert list(face) == ["box", "score", "keypoints", "keypoint_uncertainty", "head_pose"]
        for name, values in face.items():
            np.testing.assert_allclose(values, getattr(expected[0], name), atol=0.006)


def test_drawing_overwrites_nothing_and_keeps_images_of_one_name_apart(image_directory, capsys):
    (image_directory / "a_faces.jpg").write_bytes((image_directory / "a.JPG").read_bytes())
    before = {file: file.read_bytes() for file in image_directory.rglob("*.*")}
    assert run_faces_command(capsys, image_directory, "--draw", image_directory)[0] == 0
    assert all(file.read_bytes() == contents for file, contents in before.items())
    assert len(list(image_directory.rglob("*.*"))) == len(before) + 5


@pytest.mark.parametrize("directory", [".", "trip"])
def test_second_run_does_not_take_the_drawings_for_images(image_directory, capsys, monkeypatch, directory):
    monkeypatch.chdir(image_directory)
    _, first, _ = run_faces_command(capsys, ".", "--draw", image_directory / directory)
    _, second, _ = run_faces_command(capsys, ".", "--draw", directory)
    assert len(first) == 4
    assert second == first


def test_invalid_files_get_a_line_each_and_the_rest_are_processed(image_directory, capsys, monkeypatch):
    (image_directory / "cut.jpg").write_bytes((image_directory / "a.JPG").read_bytes()[:2000])
    (image_directory / "text.png").write_text("not a image")
    (image_directory / "empty").mkdir()
    Image.new("L", (1000, 1000)).save(image_directory / "bomb.png")
    Image.new("RGB", (32, 32)).save(avif := image_directory / "corrupt.avif")
    avif.write_bytes(avif.read_bytes()[:-20] + b"\xff" * 20)
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100_000)
    status, lines, errors = run_faces_command(
        capsys, image_directory / "empty", image_directory / "missing.jpg", image_directory
    )
    assert (status, len(lines)) == (1, 4)
    names = ["empty", "missing.jpg", "bomb.png", "corrupt.avif", "cut.jpg", "text.png"]
    for error, name in zip(errors, names, strict=True):
        assert name in error


def test_unreadable_subdirectory_gets_a_line_and_the_rest_are_processed(image_directory, capsys, monkeypatch):
    deny_listing(image_directory / "private", monkeypatch)
    status, lines, [error] = run_faces_command(capsys, image_directory)
    assert status == 1
    assert len(lines) == 4
    assert "private" in error


def test_pixel_limit_is_ours_and_pillows_is_restored(image_directory, capsys, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    status, _, errors = run_faces_command(capsys, image_directory / "a.png")
    assert (status, errors) == (0, [])
    assert Image.MAX_IMAGE_PIXELS == 1000


@pytest.mark.parametrize("side", [25_000, 50_000])
def test_image_past_the_pixel_limit_gets_one_line_that_states_it(tmp_path, capsys, side):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255 ")
    _, _, [error] = run_faces_command(capsys, tmp_path)
    assert "huge.pgm" in error
    assert "the limit is 500,000,000" in error


@pytest.mark.parametrize("suffix", ["tiff", "gif", "webp"])
def test_each_frame_gets_a_line_and_a_drawing(tmp_path, capsys, colour_portrait, suffix):
    image = Image.fromarray(colour_portrait).reduce(3)
    Image.new("RGB", image.size).save(tmp_path / f"a.{suffix}", save_all=True, append_images=[image])
    _, lines, _ = run_faces_command(capsys, tmp_path, "--draw", tmp_path)
    assert [(line["frame"], len(line["faces"])) for line in lines] == [(0, 0), (1, 1)]
    assert Image.open(tmp_path / "a_frame0_faces.jpg").convert("L").getextrema()[1] < 10
    assert Image.open(tmp_path / "a_frame1_faces.jpg").convert("L").getextrema()[1] > 200


def test_mpo_is_one_image(tmp_path, capsys, colour_portrait):
    image = Image.fromarray(colour_portrait).reduce(3)
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image])
    assert [list(line) for line in run_faces_command(capsys, tmp_path)[1]] == [["file", "faces"]]


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")
def test_image_from_a_pipe_is_searched_and_drawn(image_directory, capsys):
    reader, writer = os.pipe()
    os.write(writer, (image_directory / "a.JPG").read_bytes())
    os.close(writer)
    status, [line], _ = run_faces_command(capsys, f"/dev/fd/{reader}", "--draw", image_directory)
    os.close(reader)
    assert status == 0
    assert len(line["faces"]) == 1


@pytest.mark.parametrize("code", [errno.EPIPE, errno.EINVAL], ids=["POSIX", "Windows"])
def test_closed_pipe_ends_the_run_quietly(image_directory, capsys, monkeypatch, code):
    def fail_to_print(*arguments, **options):
        attempts.append(arguments)
        raise OSError(code, os.strerror(code))

    attempts = []
    monkeypatch.setattr("minicnn.cli.runner.print", fail_to_print, raising=False)
    with (image_directory / "output").open("w") as output, contextlib.redirect_stdout(output):
        assert run_faces_command(capsys, image_directory) == (1, [], [])
    assert len(attempts) == 1


def test_invalid_option_is_reported_once(image_directory, capsys):
    status, lines, [error] = run_faces_command(capsys, image_directory, "--min-size", 90, "--max-size", 30)
    assert (status, lines) == (1, [])
    assert "min_size" in error


def test_options_reach_the_search(image_directory, capsys):
    assert run_faces_command(capsys, image_directory / "a.png", "--min-size", 150)[1][0]["faces"] == []
    assert run_faces_command(capsys, image_directory / "a.png", "--threshold", 50)[1][0]["faces"] == []
    assert (
        run_faces_command(capsys, image_directory / "a.png", "--no-keypoints")[1][0]["faces"][0]["keypoints"]
        == []
    )


def test_compiling_is_announced_once(image_directory, capsys, monkeypatch):
    def compile_and_find(*arguments, **options):
        with event.trigger_event("numba:compile"):
            return hogsvm.find_faces(*arguments, **options)

    monkeypatch.setattr(commands, "find_faces", compile_and_find)
    commands.main(["faces", str(image_directory)])
    assert capsys.readouterr().err.count("Compiling") == 1


@pytest.mark.slow
def test_second_process_compiles_nothing(face):
    command = [sys.executable, "-m", "hogsvm", "faces", commands.get_sample_portrait()]
    result = subprocess.run(command, cwd=Path(hogsvm.__file__).parents[1], capture_output=True, check=True)
    assert result.stderr == b""
    assert len(json.loads(result.stdout)["faces"]) == 1
