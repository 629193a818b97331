"""`cnn_detector_from_labels` on 50 labelled images, beside our HOG trainer and dlib's.

The mouths and eye pairs are those of the part `own_data`. The faces are WIDER's, of 24 pixels or
more, and are scored on every tenth validation image.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.dlib_peer import call_dlib, train_detector
from benchmarks.own_data_speed import DLIB_DETECTOR, IMAGE_COUNT, PARTS, round_points, select_part, time_call
from benchmarks.timing import Row
from hogsvm import cnn_detector_from_labels, detector_from_labels, evaluate_detector
from hogsvm.cnn.box_coding import compute_scales, to_centres_and_extents, to_corners
from hogsvm.training.report import MATCH_IOU, collect_object_boxes, score_detections
from hogsvm.wider import WiderImage, load_wider
from minicnn.annotations import Annotations
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT
from minicnn.keypoints import load_300w, write_imglab

MIN_FACE_SIZE = 24
# The largest window that reaches such faces after one upsampling.
DLIB_FACE_DETECTOR = DLIB_DETECTOR | {"detection_window_size": 2500, "upsample_limit": 1}


def run_benchmarks(data: Path | None) -> Iterator[Row]:
    if data is None:
        return
    faces, test = load_300w(data, "standard_train"), load_300w(data, "standard_test")
    train = faces[np.random.default_rng(0).permutation(len(faces))[:IMAGE_COUNT]]
    for name, part in PARTS.items():
        yield from compare_trainers(name, select_part(train, part), select_part(test, part), DLIB_DETECTOR)
    if (data / "wider_face_split").is_dir():
        yield from compare_trainers("WIDER faces", *load_wider_splits(data), DLIB_FACE_DETECTOR)


def load_wider_splits(data: Path) -> tuple[Annotations, Annotations]:
    images = load_wider(data, "train")
    train = [images[index] for index in np.random.default_rng(0).permutation(len(images))[:IMAGE_COUNT]]
    return ignore_small_faces(train), ignore_small_faces(load_wider(data, "val")[::10])


def ignore_small_faces(images: list[WiderImage]) -> Annotations:
    labelled = [image.to_labelled_image() for image in images]
    sizes = [(image.boxes[:, 2:] - image.boxes[:, :2]).min(axis=1) for image in labelled]
    pairs = zip(labelled, sizes, strict=True)
    return Annotations([replace(x, ignored=x.ignored | (size < MIN_FACE_SIZE)) for x, size in pairs], ())


def compare_trainers(
    name: str, train: Annotations, test: Annotations, options: dict[str, Any]
) -> Iterator[Row]:
    (cnn, _), seconds = time_call(partial(cnn_detector_from_labels, train, mirror=True))
    precision = 100 * evaluate_detector(cnn, test).average_precision
    (hog, _), hog_seconds = time_call(partial(detector_from_labels, train, mirror=True))

    def build_row(peer: str, their_precision: float, their_seconds: float) -> Row:
        work = f"{name}, average precision of `--method cnn`"
        note = f"trained in {seconds:.0f} s; theirs in {their_seconds:.0f} s"
        return Row(work, precision, "%", peer, 100 * their_precision, note, higher_is_better=True)

    yield build_row("`--method hog`", evaluate_detector(hog, test).average_precision, hog_seconds)
    yield build_row("dlib", *evaluate_dlib(train, test, options))


def evaluate_dlib(train: Annotations, test: Annotations, options: dict[str, Any]) -> tuple[float, float]:
    """Return dlib's average precision, and its training time."""
    with tempfile.TemporaryDirectory() as directory:
        write_imglab(
            labels := Path(directory, "labels.xml"),
            round_points(train) if options is DLIB_DETECTOR else equalize_aspects(train),
        )
        files = [image.path for image in test.images]
        result = call_dlib(
            train_detector, labels=labels, options=options | {"num_threads": THREAD_COUNT}, files=files
        )
    pairs = zip(result["boxes"], result["scores"], strict=True)
    detections = [(np.reshape(boxes, (-1, 4)), np.array(scores)) for boxes, scores in pairs]
    return score_detections(detections, test.images, MATCH_IOU).average_precision, result["training"][
        "seconds"
    ]


def equalize_aspects(labels: Annotations) -> Annotations:
    """Give each box the median aspect ratio, at its own area. dlib rejects the others."""
    extents = to_centres_and_extents(collect_object_boxes(labels.images))[1]
    shape = np.median(extents / compute_scales(extents)[:, None], axis=0)
    images = []
    for image in labels.images:
        centres, extents = to_centres_and_extents(image.boxes)
        images.append(
            replace(image, boxes=to_corners(centres, compute_scales(extents)[:, None] * shape).round())
        )
    return Annotations(images, ())
