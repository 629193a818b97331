"""Aligned face crops, in the five-point layout of recognition models (Deng et al., 2019: ArcFace)."""

import numpy as np
from numpy.typing import ArrayLike

from hogsvm.faces.results import Face, Faces
from minicnn.checks import as_float64_array, as_integer
from minicnn.frames import Frames, as_complex
from minicnn.images import ImageLike, load_pixels, to_uint8
from minicnn.warping import to_image, warp

TEMPLATE_SIZE = 112
MAX_SIZE = 4096
# The eyes' centres, the nose's tip and the mouth's corners, each from the image's left to its right.
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
TEMPLATE_PARTS = range(36, 42), range(42, 48), [30], [48], [54]


def align_faces(image: ImageLike, faces: Faces | Face | ArrayLike, size: int = TEMPLATE_SIZE) -> np.ndarray:
    """Crop each face upright, with its eyes, nose and mouth as near as possible to fixed positions.

    Args:
        image: The image in which the faces were found, in any form that `find_faces` accepts.
        faces: The result of `find_faces`, one face of it, or keypoints (n, 68, 2).
        size: The side of a crop. The layout scales with it.

    Returns:
        uint8 RGB crops (n, size, size, 3). What lies outside the image is black.

    Raises:
        ValueError: If the faces have no keypoints, or `size` is not from 1 to 4,096.

    Example:
        >>> from matplotlib import cbook
        >>> from hogsvm import find_faces
        >>> image = cbook.get_sample_data("grace_hopper.jpg", False)
        >>> align_faces(image, find_faces(image)).shape
        (1, 112, 112, 3)
    """
    if as_integer("size", size) > MAX_SIZE:
        raise ValueError(f"size is {size}; the limit is {MAX_SIZE:,}.")
    frames = _fit_template(_get_keypoints(faces)).scaled(TEMPLATE_SIZE / size)
    pixels, crops = load_pixels(image, "rgb"), np.empty((len(frames.scales), size, size, 3), np.uint8)
    grid, extent = np.indices((size, size)).reshape(2, -1).T[None, :, ::-1], np.array(pixels.shape[1::-1])
    for crop, matrix in zip(crops, frames.compute_matrices(size)[:, None], strict=True):
        crop[:] = to_uint8(warp(pixels, matrix, size)[0])
        x_outside, y_outside = (np.abs(to_image(grid, matrix)[0] + 0.5 - extent / 2) > extent / 2).T
        crop[(x_outside | y_outside).reshape(size, size)] = 0
    return crops


def _get_keypoints(faces: Faces | Face | ArrayLike) -> np.ndarray:
    if isinstance(faces, Face):
        faces = faces.keypoints[None]
    points = as_float64_array("faces", faces.keypoints if isinstance(faces, Faces) else faces)
    if points.shape[1:] != (68, 2):
        raise ValueError(
            f"The keypoints have shape {points.shape}; expected (n, 68, 2), as find_faces gives with "
            "keypoints=True."
        )
    return points


def _fit_template(keypoints: np.ndarray) -> Frames:
    """Least squares in the crop's pixels, not the image's, as in the training of recognition models."""
    points = np.column_stack([as_complex(keypoints[:, part]).mean(axis=1) for part in TEMPLATE_PARTS])
    template = as_complex(TEMPLATE - (TEMPLATE_SIZE - 1) / 2)
    centred = points - points.mean(axis=1, keepdims=True)
    correlations = (centred.conj() * template).sum(axis=1)
    if not (is_valid := np.abs(correlations) > 0).all():
        raise ValueError(f"The keypoints of face {is_valid.argmin()} are NaN, or all at one position.")
    scales = np.square(np.abs(centred)).sum(axis=1) / correlations
    return Frames(points.mean(axis=1) - scales * template.mean(), scales)
