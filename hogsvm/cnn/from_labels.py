"""Training a `CNNDetector` on a user's labels, with a recipe that is derived from them."""

import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from hogsvm.cnn.box_coding import compute_scales
from hogsvm.cnn.detector import MAX_ZOOM, SMALLEST_SIZE, CNNDetector
from hogsvm.cnn.sampling import Sampling
from hogsvm.cnn.training import DetectorRecipe, train_network
from hogsvm.training.calibration import CNN_SCORE_NOISE, find_best_threshold
from hogsvm.training.from_labels import select_nms_settings
from hogsvm.training.report import (
    MATCH_IOU,
    DetectionReport,
    build_report,
    collect_object_boxes,
    score_detections,
)
from minicnn.annotations import LabelledImage
from minicnn.annotations.classes import ClassSelection
from minicnn.annotations.loading import Labels, drop_points, load_labels, split_holdout
from minicnn.annotations.orientation import LabelOrientation
from minicnn.checks import as_boolean, as_bounded_float, as_integer
from minicnn.images import read_image_size
from minicnn.serialization.archive import FilePath

WIDTHS = (16, 32, 48, 64)
CROP_SIZE = 160
TARGET_SCALE = 18  # Images are shrunk as far as the small objects keep this scale.
MIN_STEPS, MAX_STEPS = 2_500, 25_000
STEPS_PER_ROOT_OBJECT = 250  # The steps grow with the square root of the object count.
EPOCHS = 5  # Of a round. Each ends in a checkpoint.
HARD_PROBABILITY = 0.3
CHECKPOINT_NAMES = "round1.npz", "round2.npz"


def cnn_detector_from_labels(
    labels: Labels,
    *,
    label: ClassSelection = None,
    label_orientation: LabelOrientation | None = None,
    mirror: bool = False,
    validation: float = 0.2,
    min_size: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    checkpoints: FilePath | None = None,
    progress: bool = False,
) -> tuple[CNNDetector, DetectionReport | None]:
    """Train a `CNNDetector` from scratch on labelled boxes, and calibrate its score 0.

    The first round leaves out the held-out images, which then give the report and the calibration. The second
    round continues on all images, and samples the first one's errors more often.

    Args:
        labels: An annotation file or directory, or `Annotations`.
        label: The class to learn, or several to merge. Required if the boxes have several classes.
        label_orientation: "stored" or "upright", for images with an EXIF orientation that the labels
            do not account for.
        mirror: Whether the mirror image of an object is one too.
        validation: The fraction of the images, up to 200, to hold out for the report and the calibration.
        min_size: The size in pixels of the smallest objects to find. By default it follows from the labels.
        steps: The number of training steps of both rounds, rounded up to equal epochs. By default it grows
            with the number of objects.
        seed: Of the split, the initial weights and the crops.
        checkpoints: A directory for checkpoints, from which an interrupted run resumes.
        progress: Whether to show progress bars.

    Returns:
        The detector, and its report on the held-out images, which is None if there are none.

    Raises:
        ValueError: If the labels are malformed or hold no object, or an argument is out of range.
        FileNotFoundError: If an image is missing.
    """
    images = drop_points(load_labels(labels, label=label, label_orientation=label_orientation).images)
    images = _clip_boxes(images)
    recipe = _derive_recipe(collect_object_boxes(images), min_size, steps, as_boolean("mirror", mirror))
    first, second = (None if checkpoints is None else Path(checkpoints, name) for name in CHECKPOINT_NAMES)
    train, held_out = split_holdout(images, validation, seed)
    network = train_network(train, recipe, seed=seed, checkpoint=first, progress=progress)
    detector, report = CNNDetector(network, zoom=recipe.zoom, **select_nms_settings(images)), None
    if held_out:
        curve = score_detections([detector.detect(image.path, -1) for image in held_out], held_out, MATCH_IOU)
        threshold = find_best_threshold(curve, CNN_SCORE_NOISE) if curve.is_true_positive.any() else 0
        detector.shift_scores(threshold)
        curve = replace(curve, scores=(curve.scores - threshold) / (1 + threshold))
        where = f"{len(held_out)} held-out images, before the second round trained on them too"
        report = build_report(curve, train, held_out, MATCH_IOU, where)
    recipe = replace(recipe, sampling=replace(recipe.sampling, hard_probability=HARD_PROBABILITY))
    train_network(images, recipe, network, seed=seed + 1, checkpoint=second, progress=progress)
    return detector, report


def _derive_recipe(
    boxes: np.ndarray, min_size: float | None, steps: int | None, mirror: bool
) -> DetectorRecipe:
    """The recipe of one round, for objects with these boxes."""
    low, high = np.percentile(compute_scales(boxes[:, 2:] - boxes[:, :2]), [2, 98]).tolist()
    low = low if min_size is None else as_bounded_float("min_size", min_size, 1)
    zoom = 1 / (low // TARGET_SCALE) if low >= TARGET_SCALE else min(MAX_ZOOM, max(1, SMALLEST_SIZE / low))
    if steps is None:
        steps = int(np.clip(STEPS_PER_ROOT_OBJECT * math.sqrt(len(boxes)), MIN_STEPS, MAX_STEPS))
    round_steps = math.ceil(as_integer("steps", steps) / 2)
    return DetectorRecipe(
        widths=WIDTHS,
        epochs=(epochs := min(EPOCHS, round_steps)),
        steps_per_epoch=math.ceil(round_steps / epochs),
        lr=6e-3,
        zoom=zoom,
        sampling=Sampling(
            crop_size=CROP_SIZE,
            min_scale=0.7 * low * zoom,
            max_scale=max(100, 1.3 * high * zoom),  # From 80 pixels on, the next pyramid level takes over.
            max_zoom=2 * max(zoom, 1),
            min_background_zoom=min(0.25, zoom / 2),
            mirror=mirror,
            max_rotation=25,
            rotation_probability=0.7,
            background_probability=0.3,
        ),
    )


def _clip_boxes(images: list[LabelledImage]) -> list[LabelledImage]:
    """Clip each box to its image, as the detector's are, and drop those that have no area there."""
    clipped = [
        replace(image, boxes=image.boxes.clip(0, np.tile(read_image_size(image.path)[::-1], 2)))
        for image in images
    ]
    if count := sum(np.count_nonzero(~image.has_area & ~image.ignored) for image in clipped):
        warnings.warn(f"Skipped {count} box(es) that have no area inside their image.", stacklevel=3)
    return [image.select_boxes(image.has_area) for image in clipped]
