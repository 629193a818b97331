"""Hard example mining (Sung and Poggio, 1998): the errors of a trained detector on its own training images.

Once a detector is good, nearly every random crop is easy and adds little to the gradient. Tiles that are cut
around its false positives and its low-scoring objects keep the training informative.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hogsvm.boxes import find_best_overlaps
from hogsvm.cnn.box_coding import MAX_SCALE, compute_probabilities, compute_scales, to_centres_and_extents
from hogsvm.cnn.detector import CNNDetector
from hogsvm.cnn.image_store import StoredImage
from hogsvm.cnn.search import LEVEL_FACTOR, MIN_LOGIT
from hogsvm.training.report import MATCH_IOU
from minicnn.layers import Layer
from minicnn.progress import create_progress_bar

MIN_MINED_LOGIT = -1.6
MAX_BACKGROUND_IOU = 0.3
EASY_PROBABILITY = 0.85
# The upper limit keeps objects that no detector could find from dominating.
OBJECT_WEIGHT_RANGE = 0.03, 0.6
EXAMPLE_DTYPE = np.dtype(
    [("image", int), ("centre", float, 2), ("zoom", float), ("scale", float), ("weight", float)]
)


class HardExample(NamedTuple):
    image_index: int
    centre: np.ndarray  # In the stored image.
    zoom: float  # Of the pyramid level on which the detector sees it.


class HardExamples:
    """Weighted examples, with an equal total weight for the objects and for the false positives."""

    def __init__(self, objects: np.ndarray, false_positives: np.ndarray) -> None:
        groups = objects, false_positives
        examples = np.concatenate(groups)
        examples["weight"] = np.concatenate([group["weight"] / group["weight"].sum() for group in groups])
        self._examples = examples[np.argsort(examples["scale"], kind="stable")]
        self._scales = self._examples["scale"].copy()
        self._cumulative_weights = np.cumulative_sum(self._examples["weight"], include_initial=True)

    def sample(self, rng: np.random.Generator, min_scale: float, max_scale: float) -> HardExample | None:
        """Sample among the examples whose scale, on their pyramid level, is in a range. None if none is."""
        start, stop = np.searchsorted(self._scales, [min_scale, max_scale])
        if start >= stop:
            return None
        position = rng.uniform(self._cumulative_weights[start], self._cumulative_weights[stop])
        example = self._examples[min(np.searchsorted(self._cumulative_weights, position, "right"), stop) - 1]
        return HardExample(example["image"], example["centre"], example["zoom"])


def mine_hard_examples(
    network: Layer, zoom: float, images: Sequence[StoredImage], progress: bool
) -> HardExamples:
    """Search every image, at `zoom` times its original size, and collect the errors."""
    detector = CNNDetector(network, zero_logit=MIN_LOGIT + 1)  # So a score is the logit less a constant.
    errors = []
    for index, image in enumerate(create_progress_bar(images, "mining", leave=False, disable=not progress)):
        detector.zoom = min(zoom * image.reduction, max(zoom, 1))
        errors.append(_find_errors(detector, image, index))
    return HardExamples(*map(np.concatenate, zip(*errors, strict=True)))


def _find_errors(detector: CNNDetector, image: StoredImage, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the examples for an image's objects, and those for its false positives."""
    boxes, scores = detector.detect(image.pixels, MIN_MINED_LOGIT - detector.zero_logit)
    probabilities = compute_probabilities(scores + detector.zero_logit)
    matches, overlaps = find_best_overlaps(boxes, image.boxes)
    is_match, is_false_positive = overlaps >= MATCH_IOU, overlaps < MAX_BACKGROUND_IOU
    object_probabilities = np.zeros(len(image.boxes))
    np.maximum.at(object_probabilities, matches[is_match], probabilities[is_match])
    object_weights = np.clip(EASY_PROBABILITY - object_probabilities, *OBJECT_WEIGHT_RANGE)
    # Weak false positives are far more numerous than strong ones, hence the cube.
    return (
        _build_examples(index, detector.zoom, image.boxes[~image.ignored], object_weights[~image.ignored]),
        _build_examples(
            index, detector.zoom, boxes[is_false_positive], probabilities[is_false_positive] ** 3
        ),
    )


def _build_examples(index: int, zoom: float, boxes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centres, extents = to_centres_and_extents(boxes)
    scales = compute_scales(extents)
    levels = np.ceil(np.log(scales * zoom / MAX_SCALE) / np.log(LEVEL_FACTOR)).clip(0)
    examples = np.empty(len(boxes), EXAMPLE_DTYPE)
    examples["image"], examples["centre"], examples["weight"] = index, centres, weights
    examples["zoom"] = zoom / LEVEL_FACTOR**levels
    examples["scale"] = scales * examples["zoom"]
    return examples
