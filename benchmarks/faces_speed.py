"""The HOG face detectors against dlib's, the keypoints' error, and the times of the jobs on faces."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import hogsvm
from benchmarks.dlib_peer import call_dlib, find_faces
from benchmarks.hog_speed import tile_portrait
from benchmarks.processes import run_in_new_process
from benchmarks.timing import Row, time_interleaved
from hogsvm.cli.commands import get_sample_portrait
from hogsvm.datasets import load_cmu_mit
from hogsvm.wider import load_wider
from minicnn.images import load_pixels
from minicnn.keypoints import Predictor, load_300w, normalised_error

FRAME_COUNT = 30
DIRECTORY_SIZE = 500


def run_benchmarks(data: Path | None) -> Iterator[Row]:
    portrait, predictor = load_pixels(get_sample_portrait()), Predictor.pretrained()
    boxes = hogsvm.find_faces(portrait).boxes
    yield Row("one face's points", *time_interleaved(partial(predictor.predict, portrait, boxes[:1])))
    batch_time = time_interleaved(partial(predictor.predict, portrait, boxes[:1].repeat(32, axis=0)))[0]
    yield Row("the same in a batch of 32, for each face", batch_time / 32)
    yield from benchmark_jobs()
    with tempfile.TemporaryDirectory() as directory:
        first, *later = (time_command(get_sample_portrait(), NUMBA_CACHE_DIR=directory) for _ in range(6))
    yield Row("`hogsvm faces` on the portrait, first time", first, "s", note="compiling")
    yield Row("`hogsvm faces` on the portrait", float(np.median(later)), "s", note="a whole process")
    if data is not None:
        if (data / "wider_face_split").is_dir():
            yield from benchmark_directory(data)
        yield from benchmark_detection(data)
        yield from benchmark_keypoints(data, predictor)


def time_command(path: Path, **environment: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "hogsvm", "faces", path]
    subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - start


def benchmark_jobs() -> Iterator[Row]:
    image = tile_portrait(1024, 768, "RGB")
    faces = hogsvm.find_faces(image)
    note = f"a 1024×768 array with {len(faces)} faces"
    yield Row("`align_faces`", *time_interleaved(partial(hogsvm.align_faces, image, faces)), note=note)
    yield Row("`anonymize_faces`", *time_interleaved(partial(hogsvm.anonymize_faces, image)), note=note)
    frames = np.full((FRAME_COUNT, 720, 1280, 3), 90, np.uint8)
    for index, frame in enumerate(frames):
        frame[60:660, 10 * index : 10 * index + 512] = tile_portrait(512, 600, "RGB")
    tracker = hogsvm.FaceTracker()
    [milliseconds] = time_interleaved(lambda: list(map(tracker.update, frames)))
    yield Row(
        "`FaceTracker`, 720p with one face",
        1000 * FRAME_COUNT / milliseconds,
        "frames/s",
        note="without decoding",
    )


def benchmark_directory(data: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(load_wider(data, "train")[::13][:DIRECTORY_SIZE]):
            shutil.copyfile(image.path, Path(directory, f"{index}.jpg"))
        two, one = (time_command(Path(directory), NUMBA_NUM_THREADS=count) for count in "21")
    yield Row(f"`hogsvm faces` on {DIRECTORY_SIZE} images of WIDER, two threads", two, "s", "one thread", one)


def detect_faces(name: str, files: list[Path]) -> dict:
    detector, images = hogsvm.Detector.pretrained(name), [load_pixels(file) for file in files]
    for image in images[:20]:
        detector.detect(image)
    start = time.perf_counter()
    detections = [detector.detect(image, threshold=-1) for image in images]
    seconds = time.perf_counter() - start
    return {
        "boxes": [boxes.tolist() for boxes, _ in detections],
        "scores": [scores.tolist() for _, scores in detections],
        "seconds": seconds,
    }


def benchmark_detection(data: Path) -> Iterator[Row]:
    files, truths = load_cmu_mit(data)

    def format_accuracy(result: dict) -> str:
        curve = hogsvm.precision_recall(zip(result["boxes"], result["scores"], strict=True), truths)
        return f"{curve.average_precision:.1%} and {curve.recall_at(10):.1%}"

    theirs = call_dlib(find_faces, files=files, upsamplings=2)
    for name in ("faces", "hog"):
        ours = run_in_new_process(detect_faces, name, files, threads=1)
        note = (
            f"average precision and recall at 10 false positives: {format_accuracy(ours)}; "
            f"dlib {format_accuracy(theirs)}"
        )
        work = f'CMU+MIT, `pretrained("{name}")`, one thread'
        yield Row(work, ours["seconds"], "s", "dlib, 2 upsamplings", theirs["seconds"], note)


def benchmark_keypoints(data: Path, predictor: Predictor) -> Iterator[Row]:
    faces = load_300w(data, "standard_test")
    work = "point error on 300-W's common test set, over the outer eye distance"
    yield Row(
        work, 100 * normalised_error(predictor.predict_samples(faces), faces.points), "%", note="dlib's boxes"
    )
    matched, points = [], []
    for index, image in enumerate(faces.images):
        ours = hogsvm.find_faces(image)
        overlaps = hogsvm.box_iou(ours.boxes, faces.boxes[[index]])[:, 0]
        if overlaps.max(initial=0) >= 0.3:
            matched.append(index)
            points.append(ours.keypoints[overlaps.argmax()])
    note = f"our boxes; {len(matched)} of {len(faces)} faces found"
    yield Row(
        "the same by `find_faces`", 100 * normalised_error(points, faces.points[matched]), "%", note=note
    )
