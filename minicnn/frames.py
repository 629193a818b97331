"""Frames: similarity transforms (translation, uniform scale and rotation) from crops to an image.

With a point written as the complex number x + iy, rotation and scaling are one multiplication. So a frame is
two complex numbers, and it maps the point p, relative to the crop's centre, to

    centre + scale * p

A frame does not depend on the crop's size. `compute_matrices(size)` converts it to the affine matrix of
`minicnn.warping`, whose origin is the crop's top left pixel. For a 1×1 crop the two origins coincide.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minicnn.warping import Size, as_crop_size, as_nonempty_boxes


def as_complex(points: np.ndarray) -> np.ndarray:
    """Convert points (..., 2) to complex numbers x + iy."""
    return points[..., 0] + 1j * points[..., 1]


def as_points(values: np.ndarray) -> np.ndarray:
    """Convert complex numbers x + iy to points (..., 2)."""
    points = np.empty((*values.shape, 2), values.real.dtype)  # Several times faster than np.stack.
    points[..., 0], points[..., 1] = values.real, values.imag
    return points


def make_rotation(degrees: ArrayLike) -> np.ndarray:
    """Return the complex factor that rotates a frame clockwise by `degrees`."""
    return np.exp(1j * np.radians(degrees))


class Frames(NamedTuple):
    """A batch of similarity transforms from crops to an image.

    Attributes:
        centres: Complex (N,): each crop's centre in the image, with integers at pixel centres.
        scales: Complex (N,): the displacement in the image for one crop pixel in x.

    Example:
        >>> Frames.of_boxes([[0, 0, 10, 10]], 5).scaled(2).boxes(5)
        array([[-5., -5., 15., 15.]])
    """

    centres: np.ndarray
    scales: np.ndarray

    @classmethod
    def of_boxes(cls, boxes: ArrayLike, size: Size) -> Frames:
        """Create unrotated frames with the centres and areas of boxes.

        Args:
            boxes: Boxes (N, 4), as x0, y0, x1, y1.
            size: The crops' (height, width), or one integer for both.

        Raises:
            ValueError: If a box is invalid or has no area.
        """
        start, end = as_nonempty_boxes(boxes).reshape(-1, 2, 2).swapaxes(0, 1)
        scales = np.sqrt((end - start).prod(axis=1) / math.prod(as_crop_size(size)))
        return cls(as_complex((start + end) / 2 - 0.5), scales + 0j)

    @classmethod
    def fit_procrustes(cls, shape: np.ndarray, points: np.ndarray) -> Frames:
        """Fit the frames that map a shape to each set of points with the least squared error.

        Args:
            shape: Points (K, 2), relative to the crop's centre.
            points: Points (N, K, 2) in the image. NaN points are excluded from the fit.

        Returns:
            N frames. With fewer than two known points, a frame's scale is NaN.
        """
        targets, source = as_complex(points), as_complex(shape)
        known = ~np.isnan(targets + source)
        targets, source = np.where(known, targets, 0), np.where(known, source, 0)
        with np.errstate(invalid="ignore", divide="ignore"):
            target_mean, source_mean = (
                values.sum(axis=1) / known.sum(axis=1) for values in (targets, source)
            )
            centred_points = known * (source - source_mean[:, None])
            scales = (targets * centred_points.conj()).sum(axis=1) / np.square(np.abs(centred_points)).sum(
                axis=1
            )
            return cls(target_mean - scales * source_mean, scales)

    def scaled(self, factor: ArrayLike) -> Frames:
        """Return the frames with `scales` multiplied by `factor`. A complex factor also rotates them."""
        return Frames(self.centres, self.scales * factor)

    def select(self, rows: ArrayLike) -> Frames:
        """Return the frames at `rows`, which are indices or a boolean mask."""
        return Frames(self.centres[np.asarray(rows)], self.scales[np.asarray(rows)])

    def compute_matrices(self, size: Size) -> np.ndarray:
        """Return the affine matrices (N, 2, 3) that `warp` takes, for crops of `size`."""
        height, width = as_crop_size(size)
        corners = self.centres - self.scales * complex(width - 1, height - 1) / 2
        return as_points(np.array([self.scales, 1j * self.scales, corners])).transpose(1, 2, 0).copy()

    def boxes(self, size: Size) -> np.ndarray:
        """Return the boxes (N, 4) that crops of `size` cover, ignoring their rotation."""
        centres = as_points(self.centres) + 0.5
        half_sides = np.abs(self.scales)[:, None] * as_crop_size(size)[::-1] / 2
        return np.hstack([centres - half_sides, centres + half_sides])

    def to_image(self, points: np.ndarray) -> np.ndarray:
        """Map `points` (N, K, 2), relative to the crops' centres, to image coordinates."""
        return as_points(self.centres[:, None] + self.scales[:, None] * as_complex(points))

    def to_crop(self, points: np.ndarray) -> np.ndarray:
        """Map `points` (N, K, 2) in the image to coordinates relative to the crops' centres."""
        with np.errstate(invalid="ignore", divide="ignore"):  # A degenerate frame gives NaN.
            return as_points((as_complex(points) - self.centres[:, None]) / self.scales[:, None])
