"""The functions and commands that `everyday` omits, each on a small input and on ten times a usual one."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import hogsvm
import minicnn as nn
from benchmarks.everyday_speed import IMAGE_SIZES, compare_times, rng, sample_boxes
from benchmarks.hog_speed import tile_portrait
from benchmarks.timing import Row
from hogsvm.cnn.detector import WEIGHTS
from minicnn.annotations import read_annotations, write_coco_results, write_imglab
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT
from minicnn.keypoints import write_kaggle_csv
from minicnn.keypoints.predictor import WEIGHTS_DIRECTORY

BOXES_PER_IMAGE = 8


def run_benchmarks(data: Path | None) -> Iterator[Row]:
    torch.set_num_threads(THREAD_COUNT)
    for benchmark in (
        benchmark_faces,
        benchmark_commands,
        benchmark_label_formats,
        benchmark_losses,
        benchmark_network_tools,
        benchmark_image_dataset,
    ):
        with tempfile.TemporaryDirectory() as directory:
            yield from benchmark(Path(directory))


def benchmark_faces(directory: Path) -> Iterator[Row]:
    for width, height in IMAGE_SIZES:
        faces = hogsvm.find_faces(image := tile_portrait(width, height, "RGB"))
        subject = f"{width}×{height} with {len(faces)} face(s)"
        yield from compare_times(f"`find_faces`, {subject}", partial(hogsvm.find_faces, image))
        yield from compare_times(f"`align_faces`, {subject}", partial(hogsvm.align_faces, image, faces))
        yield from compare_times(f"`anonymize_faces`, {subject}", partial(hogsvm.anonymize_faces, image))
        yield from compare_times(
            f"`FaceTracker.update`, {subject}", partial(hogsvm.FaceTracker().update, image)
        )
        yield from compare_times(f"`list(faces)`, {subject}", partial(list, faces))
        scenes = [tile_portrait(width, height)]
        count = width * height // 1200
        yield from compare_times(
            f"{count:,} `random_negatives` of {width}×{height}",
            partial(hogsvm.random_negatives, scenes, count),
        )


def benchmark_commands(directory: Path) -> Iterator[Row]:
    def run_command(*arguments: object) -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            command = [
                sys.executable,
                "-m",
                *(str(each).replace("DIRECTORY", output_directory) for each in arguments),
            ]
            subprocess.run(command, check=True, capture_output=True)

    for width, height in IMAGE_SIZES:
        Image.fromarray(tile_portrait(width, height, "RGB")).save(file := directory / "image.jpg")
        for name, arguments in {
            "hogsvm faces": [],
            "hogsvm faces --draw": ["DIRECTORY"],
            "hogsvm anonymize": ["-o", "DIRECTORY"],
            "hogsvm detect": [WEIGHTS],
            "minicnn predict": [WEIGHTS_DIRECTORY / "face68.npz"],
        }.items():
            yield from compare_times(
                f"`{name}`, {width}×{height}", partial(run_command, *name.split(), *arguments, file)
            )


def write_label_files(directory: Path, image_count: int) -> dict[str, Path]:
    """Write the same boxes in several formats, and return the path that `read_annotations` takes for each."""
    Image.new("L", (640, 480)).save(template := directory / "template.png")
    paths = {name: directory / name for name in ("COCO", "VOC", "YOLO", "LabelMe")}
    for path in paths.values():
        path.mkdir()
        for index in range(image_count):
            (path / f"{index}.png").hardlink_to(template)
    images, annotations = [], []
    for index in range(image_count):
        name, boxes = f"{index}.png", sample_boxes(BOXES_PER_IMAGE).tolist()
        images.append({"id": index, "file_name": name, "width": 640, "height": 480})
        objects, lines, shapes = "", "", []
        for x0, y0, x1, y1 in boxes:
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": index,
                    "category_id": 1,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                }
            )
            corners = f"<xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
            objects += f"<object><name>face</name><bndbox>{corners}</bndbox></object>"
            lines += f"0 {(x0 + x1) / 1280} {(y0 + y1) / 960} {(x1 - x0) / 640} {(y1 - y0) / 480}\n"
            shapes.append({"label": "face", "shape_type": "rectangle", "points": [[x0, y0], [x1, y1]]})
        (paths["VOC"] / f"{index}.xml").write_text(
            f"<annotation><filename>{name}</filename>{objects}</annotation>"
        )
        (paths["YOLO"] / f"{index}.txt").write_text(lines)
        (paths["LabelMe"] / f"{index}.json").write_text(json.dumps({"imagePath": name, "shapes": shapes}))
    paths["COCO"] /= "labels.json"
    categories = [{"id": 1, "name": "face"}]
    paths["COCO"].write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return paths


def benchmark_label_formats(directory: Path) -> Iterator[Row]:
    for count in (50, 5000):
        (subdirectory := directory / str(count)).mkdir()
        paths, subject = write_label_files(subdirectory, count), f"{count:,} images"
        for name, path in paths.items():
            yield from compare_times(
                f"`read_annotations`, {name}, {subject}", partial(read_annotations, path)
            )
        labels = read_annotations(paths["COCO"])
        detections = [(sample_boxes(20), rng.random(20)) for _ in range(count)]
        truths = [image.boxes for image in labels.images]
        for function, arguments in [
            (write_imglab, (directory / "labels.xml", labels)),
            (write_coco_results, (directory / "results.json", labels, detections)),
            (hogsvm.coco_average_precision, (detections, truths)),
            (write_kaggle_csv, (directory / "points.csv", rng.random((count, 68, 2)))),
        ]:
            yield from compare_times(f"`{function.__name__}`, {subject}", partial(function, *arguments))


def benchmark_losses(directory: Path) -> Iterator[Row]:
    def run_torch(loss: object, prediction: np.ndarray, target: np.ndarray) -> None:
        loss(torch.from_numpy(prediction).requires_grad_(), torch.from_numpy(target)).backward()

    functional = torch.nn.functional
    for shape in [(32, 10), (2560, 1000)]:
        prediction, target = rng.random((2, *shape), np.float32)
        classes = target.argmax(axis=1)
        for ours, theirs, expected in [
            (nn.mse, functional.mse_loss, target),
            (nn.l1, functional.l1_loss, target),
            (nn.huber, functional.huber_loss, target),
            (nn.binary_cross_entropy_with_logits, functional.binary_cross_entropy_with_logits, target),
            (nn.cross_entropy, functional.cross_entropy, classes),
        ]:
            peers = {"PyTorch": partial(run_torch, theirs, prediction, expected)}
            yield from compare_times(
                f"`{ours.__name__}`, {shape}", partial(ours, prediction, expected), peers
            )
        for metric in (nn.accuracy, nn.compute_confusion_matrix):
            yield from compare_times(f"`{metric.__name__}`, {shape}", partial(metric, prediction, classes))


def benchmark_network_tools(directory: Path) -> Iterator[Row]:
    for build, shape in [(nn.models.nose_small, (1, 60, 80, 1)), (nn.models.resnet18, (10, 224, 224, 1))]:
        network, x = build(), rng.random(shape, np.float32)
        for name, call in {
            "predict": partial(network.predict, x),
            "freeze": network.freeze,
            "export_onnx": partial(nn.export_onnx, network, directory / "model.onnx", shape[1:]),
            "compute_saliency": partial(nn.compute_saliency, network, x),
            "compute_grad_cam": partial(nn.compute_grad_cam, network, x),
        }.items():
            yield from compare_times(f"`{name}`, `{build.__name__}`, batch {shape[0]}", call)


def benchmark_image_dataset(directory: Path) -> Iterator[Row]:
    def read_epoch(path: Path) -> None:
        dataset = nn.ImageDataset(path, 64, nn.Augment(rotation=15))
        for start in range(0, len(dataset), 32):
            dataset.batch(slice(start, start + 32))

    Image.fromarray(tile_portrait(640, 480, "RGB")).save(template := directory / "template.jpg")
    for count in (20, 1000):
        for index in range(count):
            (class_directory := directory / str(count) / str(index % 2)).mkdir(parents=True, exist_ok=True)
            (class_directory / f"{index}.jpg").hardlink_to(template)
        work = f"`ImageDataset`, first epoch of {count:,} JPEG files"
        yield from compare_times(work, partial(read_epoch, directory / str(count)))
