"""Faces and their 68 keypoints, with the pretrained models."""

from functools import cache

import numpy as np

from hogsvm.cnn.detector import CNNDetector
from hogsvm.faces.results import Faces
from minicnn.checks import as_bounded_float
from minicnn.images import ImageLike, load_reduced_pixels
lazy from minicnn.keypoints import Predictor

KEYPOINT_FACE_SIZE = 128  # A larger face has more pixels than the keypoint network's crop can use.


def find_faces(
    image: ImageLike,
    threshold: float = 0.0,
    min_size: float | None = None,
    max_size: float | None = None,
    *,
    keypoints: bool = True,
) -> Faces:
    """Find faces with `CNNDetector.pretrained()`, and their 68 points with `Predictor.pretrained()`.

    A box runs from forehead to chin and from cheek to cheek, as in WIDER FACE, and lies within the image.

    Args:
        image: A path, bytes, a binary file, a Pillow image or an array.
        threshold: Only higher scores are kept. -1 gives the whole low-scoring tail.
        min_size: The smallest shorter side of a box, in pixels. A value of 32 or more saves time.
            None finds faces from about 8 pixels up, in an image of any size.
        max_size: The largest shorter side of a box. None means no limit.
        keypoints: Whether to locate the keypoints too, which also gives their uncertainty and the head poses.

    Returns:
        The faces, best first.

    Raises:
        ValueError: If an argument is out of range, or the image exceeds the pixel limit.
        OSError: If the image cannot be read.

    Example:
        >>> from matplotlib import cbook
        >>> find_faces(cbook.get_sample_data("grace_hopper.jpg", False)).keypoints.shape
        (1, 68, 2)
    """
    if not keypoints:
        boxes, scores = load_detector().detect(image, threshold, min_size, max_size)
        return Faces(boxes, scores, np.empty((len(boxes), 0, 2), np.float32))
    min_scale = 1 if min_size is None else KEYPOINT_FACE_SIZE / as_bounded_float("min_size", min_size, 1)
    reduced = load_reduced_pixels(image, min_scale, "rgb")
    boxes, scores = load_detector()._detect_reduced(reduced, threshold, min_size, max_size)
    pixels, scale, offset, _ = reduced
    points, errors = load_predictor().predict_with_uncertainty(pixels, (boxes - np.tile(offset, 2)) * scale)
    return Faces(boxes, scores, ((points + 0.5) / scale - 0.5 + offset).astype(np.float32), errors / scale)


@cache
def load_detector() -> CNNDetector:
    return CNNDetector.pretrained()


@cache
def load_predictor() -> Predictor:
    return Predictor.pretrained()
