"""The `hogsvm` command."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib import cbook

from hogsvm.cnn.detector import ARCHIVE_KIND, CNNDetector
from hogsvm.faces.anonymization import DEFAULT_THRESHOLD
from hogsvm.faces.detection import find_faces
from hogsvm.faces.results import Faces
from minicnn.cli.image_processing import Detect, Detections, process_images, save_drawing
from minicnn.cli.options import (
    add_draw_option,
    add_evaluation_options,
    add_training_options,
    check_output_path,
    get_label_options,
)
from minicnn.cli.runner import print_result, run_command
from minicnn.images import ImageLike, decode_image
from minicnn.serialization.archive import read_archive
lazy from hogsvm.cli.anonymize import anonymize_files
lazy from hogsvm.cnn.from_labels import CHECKPOINT_NAMES, cnn_detector_from_labels
lazy from hogsvm.coco_evaluation import evaluate_coco
lazy from hogsvm.detector import Detector
lazy from hogsvm.faces.tracking import FaceTracker
lazy from hogsvm.training.from_labels import detector_from_labels
lazy from hogsvm.training.report import evaluate_detector
lazy from minicnn.keypoints import Predictor

DETECTOR_KINDS = ("detector", ARCHIVE_KIND)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hogsvm", description="Find faces, or train a detector of your own."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="find the face in matplotlib's sample portrait, and draw it")
    add_draw_option(demo, default=Path())
    demo.set_defaults(action=_run_demo)

    faces = commands.add_parser(
        "faces", help="print a JSON line of faces and their points for each image or frame"
    )
    _add_search_options(faces, "no limit")
    faces.add_argument("--no-keypoints", dest="keypoints", action="store_false", help="find only the boxes")
    faces.set_defaults(action=_run_faces)

    text = "write copies of images and videos, with the faces covered and without metadata"
    anonymize = commands.add_parser("anonymize", help=text, description=text)
    _add_inputs(anonymize, "directories are searched recursively, for images and videos")
    text = "where to write the copies; no file is ever overwritten"
    anonymize.add_argument("-o", "--out", type=Path, required=True, metavar="DIRECTORY", help=text)
    text = "lower covers more, down to -1 (default: %(default)s)"
    anonymize.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD, help=text)
    anonymize.set_defaults(
        action=lambda options: anonymize_files(options.inputs, options.out, options.threshold)
    )

    text = "train a detector on the boxes of labelled images, and report beside a baseline"
    train = commands.add_parser("train", help=text, description=text)
    add_training_options(train)
    text = "hog: templates, in seconds, for a rigid outline; cnn: a network, in minutes (default: hog)"
    train.add_argument("--method", choices=["hog", "cnn"], default="hog", help=text)
    train.add_argument("--steps", type=int, help="of training, for --method cnn (default: from the labels)")
    train.add_argument("--mirror", action="store_true", help="the mirror image of an object is one too")
    train.add_argument(
        "--min-size", type=float, metavar="PIXELS", help="of a box's shorter side (default: from the labels)"
    )
    train.set_defaults(action=_run_train)

    text = "report a detector's average precision on labelled images, beside a baseline"
    evaluate = commands.add_parser("evaluate", help=text, description=text)
    add_evaluation_options(evaluate)
    evaluate.add_argument("--iou", type=float, default=0.5, help="of a true positive (default: %(default)s)")
    text = "write the detections as COCO results, and report COCO's average precision in place of VOC's"
    evaluate.add_argument("--coco-results", type=Path, metavar="RESULTS.json", help=text)
    evaluate.set_defaults(action=_run_evaluate)

    text = "print a JSON line of your own detector's objects for each image"
    detect = commands.add_parser("detect", aliases=["predict"], help=text, description=text)
    detect.add_argument("model", type=Path, metavar="MODEL.npz", help="the file that `train` wrote")
    _add_search_options(detect, "the model's own")
    detect.add_argument(
        "--points", type=Path, metavar="MODEL.npz", help="add the points of a `minicnn train` model"
    )
    detect.set_defaults(action=_run_detect)
    return run_command(parser, arguments)


def get_sample_portrait() -> Path:
    """The path of the portrait of Grace Hopper that ships with matplotlib."""
    return Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


def _add_inputs(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="IMAGE|VIDEO|DIRECTORY", help=text)


def _add_search_options(parser: argparse.ArgumentParser, default_min_size: str) -> None:
    _add_inputs(parser, "directories are searched recursively, for images")
    add_draw_option(parser)
    parser.add_argument(
        "--threshold", type=float, default=0.0, help="lower finds more, down to -1 (default: 0)"
    )
    text = f"of a box; a larger one is faster (default: {default_min_size})"
    parser.add_argument("--min-size", type=float, metavar="PIXELS", help=text)
    parser.add_argument("--max-size", type=float, metavar="PIXELS", help="of a box (default: no limit)")


def _run_demo(options: argparse.Namespace) -> None:
    faces = find_faces(path := get_sample_portrait())
    options.draw.mkdir(parents=True, exist_ok=True)
    detections = Detections(faces.boxes, faces.scores, faces.keypoints)
    drawing = save_drawing(path, detections, options.draw, f"{path.stem}_faces")
    print_result(f"{faces}\nWrote {drawing}. For your own images: hogsvm faces IMAGE --draw DIR")


def _run_faces(options: argparse.Namespace) -> int:
    settings = {name: getattr(options, name) for name in ("threshold", "min_size", "max_size", "keypoints")}

    def to_detections(faces: Faces) -> Detections:
        details = (faces.keypoint_uncertainty, faces.head_poses) if options.keypoints else ()
        return Detections(faces.boxes, faces.scores, faces.keypoints, *details)

    def detect_faces(image: ImageLike) -> Detections:
        return to_detections(find_faces(image, **settings))

    def create_tracker() -> Detect:
        tracker = FaceTracker(**settings)
        return lambda frame: to_detections(faces := tracker.update(frame))._replace(track_ids=faces.track_ids)

    detect_faces(np.zeros((1, 1)))  # An invalid option is reported once, and not for each image.
    return process_images(options.inputs, detect_faces, "faces", options.draw, create_tracker=create_tracker)


def _run_train(options: argparse.Namespace) -> None:
    if options.steps is not None and options.method != "cnn":
        raise ValueError("--steps applies only to --method cnn.")
    check_output_path(options.out, *DETECTOR_KINDS)
    settings: dict[str, Any] = get_label_options(options) | {"progress": sys.stderr.isatty()}
    settings |= {name: getattr(options, name) for name in ("mirror", "validation", "min_size", "seed")}
    if options.method == "cnn":
        checkpoints = options.out.with_name(f"{options.out.name}.unfinished")
        cnn, report = cnn_detector_from_labels(
            options.labels, steps=options.steps, checkpoints=checkpoints, **settings
        )
        cnn.save(options.out)
        for name in CHECKPOINT_NAMES:
            (checkpoints / name).unlink()
        with suppress(OSError):  # It stays if it holds other files.
            checkpoints.rmdir()
        description = f"a network that searches images at {cnn.zoom:.3g} times their size"
    else:
        detector, report = detector_from_labels(options.labels, **settings)
        detector.save(options.out)
        height, width = detector.window
        description = f"a {width}x{height} window, for objects from {detector.min_size:g} pixels up"
    print_result(report or "No image was held out, so there is no report.")
    print_result(f"Wrote {options.out}: {description}")


def _run_evaluate(options: argparse.Namespace) -> None:
    detector = _load_detector(options.model)
    settings: dict[str, Any] = get_label_options(options) | {"progress": sys.stderr.isatty()}
    if options.coco_results is None:
        print_result(evaluate_detector(detector, options.labels, options.iou, **settings))
    else:
        precision = evaluate_coco(detector, options.labels, options.iou, out=options.coco_results, **settings)
        print_result(f"COCO average precision {precision:.2%} at IoU {options.iou:g}")
        print_result(f"Wrote {options.coco_results}")


def _run_detect(options: argparse.Namespace) -> int:
    detector = _load_detector(options.model)
    predictor = None if options.points is None else Predictor.load(options.points)

    def detect_objects(image: ImageLike) -> Detections:
        image = image if predictor is None else decode_image(image)
        boxes, scores = detector.detect(image, options.threshold, options.min_size, options.max_size)
        return Detections(boxes, scores, None if predictor is None else predictor.predict(image, boxes))

    detect_objects(np.zeros((1, 1)))  # As in `_run_faces`.
    return process_images(options.inputs, detect_objects, "objects", options.draw)


def _load_detector(path: Path) -> Detector | CNNDetector:
    settings, _ = read_archive(path, *DETECTOR_KINDS)
    return CNNDetector.load(path) if "network" in settings else Detector.load(path)
