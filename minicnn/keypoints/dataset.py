"""A data set of crops and their keypoints, for `fit`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike

from minicnn.annotations.samples import Samples
from minicnn.augmentation import Augment
from minicnn.checks import as_bounded_float, as_float64_array
from minicnn.images import MID_GREY, Mode, check_images_exist, has_colour, load_pixels, read_image_size
from minicnn.images.exposure import apply_gains, estimate_gains
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT
from minicnn.kernels.warp import MAX_PLANE_PIXELS
from minicnn.keypoints.layouts import resolve_mirror_order
from minicnn.progress import create_progress_bar
from minicnn.training.crop_cache import CropCache, EpochRenderer
from minicnn.warping import (
    Size,
    as_crop_size,
    compose_matrices,
    compute_box_matrices,
    invert_matrices,
    to_crop,
    to_image,
    warp,
)

CROP_BATCH_SIZE = 32


def encode_points(points: np.ndarray, size: Size) -> np.ndarray:
    """Encode a crop's points as regression targets.

    Args:
        points: Points (N, K, 2), in crop pixels.
        size: The crop's (height, width), or one integer for both.

    Returns:
        float32 targets (N, 2K): x, y, x, y, ..., as fractions of the crop's width and height.

    Example:
        >>> encode_points(np.array([[[9.5, 9.5]]]), (20, 40)).tolist()
        [[0.25, 0.5]]
    """
    fractions = (points + 0.5) / as_crop_size(size)[::-1]
    return fractions.reshape(len(points), 2 * points.shape[1]).astype(np.float32)


def decode_points(outputs: ArrayLike, size: Size) -> np.ndarray:
    """Decode a network's outputs to points in the crop: the inverse of `encode_points`.

    Args:
        outputs: Outputs (N, 2K), as fractions of the crop's width and height.
        size: The crop's (height, width), or one integer for both.

    Returns:
        Points (N, K, 2), in crop pixels.

    Raises:
        ValueError: If `outputs` has another shape.

    Example:
        >>> decode_points([[0.25, 0.5]], (20, 40)).tolist()
        [[[9.5, 9.5]]]
    """
    outputs = as_float64_array("outputs", outputs)
    if outputs.ndim != 2 or outputs.shape[1] % 2:
        raise ValueError(f"The outputs have shape {outputs.shape}; expected (N, 2K).")
    return outputs.reshape(len(outputs), outputs.shape[1] // 2, 2) * as_crop_size(size)[::-1] - 0.5


class KeypointDataset:
    """A data set for `fit`: a crop of each sample's box, with its keypoints as the target.

    Each image is read once. Only a small uint8 copy of each box is kept, with the margin that `augment`
    needs. A large set of copies is kept in a temporary file.

    Args:
        samples: The images, boxes and points.
        size: The crops' (height, width), or one integer for both.
        augment: Random augmentation, resampled in each epoch.
        mode: "grey" or "rgb".
        detail: Resolution of the copies relative to the crops', from 1 to 2. A higher value gives sharper
            augmented crops, and takes longer.
        matrices: Affine matrices (N, 2, 3), as for `warp`, to use instead of the boxes.
        normalize_exposure: Whether to brighten dark crops before augmentation, as a `Predictor` does.

    Shape:
        An input is (H, W, C), from -0.5 to 0.5. A target is (2K,), as `encode_points` returns.

    Raises:
        FileNotFoundError: If an image file is missing.
        ValueError: If `samples` is empty, a box has no area, or a setting is out of range.
    """

    def __init__(
        self,
        samples: Samples,
        size: Size,
        augment: Augment | None = None,
        *,
        mode: Mode = "grey",
        detail: float = 1,
        matrices: np.ndarray | None = None,
        normalize_exposure: bool = False,
    ) -> None:
        if mode not in ("grey", "rgb"):
            raise ValueError(f"mode is {mode!r}; expected 'grey' or 'rgb'.")
        as_bounded_float("detail", detail, 1, 2)
        if len(samples) == 0:
            raise ValueError("There are no samples; a data set needs at least one.")
        check_images_exist(samples.images)
        self.samples, self.size, self.augment = samples, as_crop_size(size), augment or Augment()
        self.channels = 3 if mode == "rgb" else 1
        # From the unaugmented crops to the images.
        self.matrices = compute_box_matrices(samples.boxes, self.size) if matrices is None else matrices
        self.points = to_crop(samples.points, self.matrices)  # In the unaugmented crops.
        self._mirror_order = resolve_mirror_order(self.points.shape[1], self.augment.mirror) or slice(None)
        self._crop_to_copy, copy_size = self._plan_copies(detail if augment else 1, matrices is None)
        needs_colour = mode == "rgb" or (self.augment.saturation > 0 and any(map(has_colour, samples.images)))
        to_images = compose_matrices(self.matrices, invert_matrices([self._crop_to_copy]))
        self._cache = self._read_copies(
            to_images, copy_size, "rgb" if needs_colour else "grey", normalize_exposure
        )
        self._rows, self._copy_settings = np.arange(len(samples)), [copy_size, bool(normalize_exposure)]
        self.set_epoch(0)

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        shape = (*self.size, self.channels)
        return f"<KeypointDataset: {len(self)} crops of shape {shape}, with {self.points.shape[1]} points>"

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = self.batch([index])
        return x[0], y[0]

    def set_epoch(self, epoch: int) -> None:
        """Sample every crop's augmentation for an epoch. `fit` calls this.

        Args:
            epoch: Index of the epoch. The same index gives the same augmentations.
        """
        parameters = self.augment.sample_parameters(epoch, len(self))
        augmentations = self.augment.compute_matrices(parameters, self.size)
        points, flips = to_crop(self.points, augmentations), self.augment.compute_flip_mask(parameters)
        points[flips] = points[flips][:, self._mirror_order]
        self._targets = encode_points(points, self.size)
        matrices = compose_matrices(self._crop_to_copy, augmentations)
        self._renderer = EpochRenderer(self._cache, self.augment, parameters, matrices)

    def batch(
        self, indices: Sequence[int] | np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a batch, with the current epoch's augmentation.

        Args:
            indices: Indices or a slice of the samples. The default is all of them.

        Returns:
            float32 inputs (n, H, W, C) and targets (n, 2K).
        """
        rows = self._rows[indices].ravel()  # NumPy checks the bounds, which the kernel does not.
        x = self._renderer.render(rows, (*self.size, self.channels))
        x -= MID_GREY
        return x, self._targets[rows]

    def get_fingerprint(self) -> str:
        """Return a checksum of the images, labels and settings, by which a checkpoint recognises them."""
        # This drops the bits in which CPUs differ: the last digits, and the signs of NaN and of 0.
        geometry = [
            np.nan_to_num(np.round(array, 4), nan=np.inf) + 0 for array in (self.matrices, self.points)
        ]
        settings = [self.size, self.channels, *self._copy_settings, *geometry]
        return self._cache.compute_fingerprint(self._rows, self.augment, settings)

    def to_image(self, outputs: ArrayLike) -> np.ndarray:
        """Decode a network's outputs to points in the original images.

        Args:
            outputs: Outputs (N, 2K) for all the crops, unaugmented and in order.

        Returns:
            Points (N, K, 2), in image pixels.
        """
        return to_image(decode_points(outputs, self.size), self.matrices)

    def _plan_copies(self, detail: float, uses_boxes: bool) -> tuple[np.ndarray, tuple[int, int]]:
        """Return the matrix from an unaugmented crop to its copy, and the size of the copies."""
        inner_size = np.rint(detail * np.array(self.size)).astype(int)
        margin = np.ceil(detail * self.augment.compute_margin(self.size)).astype(int)
        pairs = zip(self.samples.images, self.samples.boxes, strict=True)
        if (
            uses_boxes
            and margin.any()
            and all(tuple(box) == (0, 0, *read_image_size(image)[::-1]) for image, box in pairs)
        ):
            margin[:] = 0  # Every box is its entire image, so a margin would hold no data.
        height, width = (inner_size + 2 * margin).tolist()
        if height * width > MAX_PLANE_PIXELS:
            raise ValueError(
                f"With the augmentation's margin, the crops take {height}×{width} pixels; the limit is 4096²."
            )
        inner_box = [*margin[::-1], *(margin + inner_size)[::-1]]
        return compute_box_matrices([inner_box], self.size)[0], (height, width)

    def _read_copies(
        self, matrices: np.ndarray, size: tuple[int, int], mode: Mode, normalize_exposure: bool
    ) -> CropCache:
        """Cache a crop for each matrix. Each thread holds one image at a time."""
        cache = CropCache(len(self), 3 if mode == "rgb" else 1, size)
        rows_by_image = self.samples.group_rows_by_image()

        def read_image_copies(rows: list[int]) -> None:
            pixels = np.atleast_3d(load_pixels(self.samples.images[rows[0]], mode))
            cache.record_source(rows, pixels)
            for start in range(0, len(rows), CROP_BATCH_SIZE):
                batch_rows = rows[start : start + CROP_BATCH_SIZE]
                crops = warp(pixels, matrices[batch_rows], size).clip(0, 1)
                if normalize_exposure:  # Prediction sees the crop alone, without its surroundings.
                    apply_gains(crops, estimate_gains(warp(pixels, self.matrices[batch_rows], self.size)))
                cache.store(batch_rows, crops, is_8_bit=pixels.dtype == np.uint8)

        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            jobs = executor.map(read_image_copies, rows_by_image)
            list(
                create_progress_bar(
                    jobs, "reading images", len(rows_by_image), leave=False, delay=2, disable=None
                )
            )
        return cache
