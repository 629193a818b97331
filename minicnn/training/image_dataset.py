"""A classification data set, from a directory with one subdirectory per class or from arrays."""

import copy
import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from minicnn.augmentation import Augment
from minicnn.checks import Array, as_bounded_float, as_integer
from minicnn.images import (
    IMAGE_SUFFIXES,
    ImageLike,
    Mode,
    has_colour,
    list_image_files,
    load_pixels,
    read_image_size,
)
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT
from minicnn.kernels.warp import MAX_PLANE_PIXELS
from minicnn.progress import create_progress_bar
from minicnn.training.crop_cache import CropCache, EpochRenderer
from minicnn.warping import Size, as_crop_size, crop

type Images = Sequence[ImageLike] | Array

MAX_CLASS_COUNT = 1_000_000
RANGE_TOLERANCE = 0.01  # Float pixels may exceed 0..1 by this much, from rounding or resampling.


class ImageDataset:
    """Images with class labels and optional augmentation, for `fit`.

    Each image is read once, resized to `size` without cropping, and cached with 8 bits per value. A cache
    above 512 MiB is kept in a temporary file. Where augmentation samples beyond an image, its border repeats.

    Args:
        source: A directory with one subdirectory per class, which is searched recursively, without hidden
            files. Or a pair `(images, labels)`: an array (N, H, W) or (N, H, W, C), or a list of images or
            paths, with a class index or a class name for each. Pixels are uint8, uint16, or floats in 0..1.
        size: The inputs' (height, width), or one number for a square. By default, the size of the images,
            which must then be equal.
        augment: The random transformations, which `fit` samples again for each epoch. By default, none.
        mode: "grey" or "rgb". By default, "rgb" if any image is stored in colour.
        class_names: The class names in index order. By default, the sorted names in `source`. Give a
            validation or test set the training set's `class_names`, so that the indices agree.

    Attributes:
        class_names: The name of each class index.
        labels: The class index of each sample: (N,).
        shape: The shape (H, W, C) of one input.

    Shape:
        An input is float32 (H, W, C) from 0 to 1, and its target is a class index.

    Raises:
        FileNotFoundError: If the directory does not exist or contains no images.
        OSError: If an image cannot be decoded.
        ValueError: If an image is outside the class subdirectories, a label is invalid, float pixels are
            outside 0..1, or the images differ in size and `size` is None.

    Example:
        >>> images = np.zeros((3, 8, 8), np.uint8)
        >>> data = nn.ImageDataset((images, ["dog", "cat", "dog"]), augment=nn.Augment(shift=0.1))
        >>> data.class_names, data.labels.tolist(), data.batch()[0].shape
        (['cat', 'dog'], [1, 0, 1], (3, 8, 8, 1))
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | tuple[Images, ArrayLike],
        size: Size | None = None,
        augment: Augment | None = None,
        *,
        mode: Mode | None = None,
        class_names: Iterable[str] | None = None,
    ) -> None:
        if mode not in (None, "grey", "rgb"):
            raise ValueError(f"mode is {mode!r}; expected 'grey', 'rgb' or None.")
        if not isinstance(augment, Augment | None):
            raise TypeError(f"augment is {augment!r}; expected None, or one such as nn.Augment(shift=0.1).")
        images, labels = _read_source(source)
        self.labels, self.class_names = _encode_labels(labels, class_names)
        self.augment = augment or Augment()
        self.mode: Mode = mode or ("rgb" if any(map(has_colour, images)) else "grey")
        self.size = as_crop_size(_find_common_size(images) if size is None else size)
        if math.prod(self.size) > MAX_PLANE_PIXELS:
            raise ValueError(f"size is {self.size}; the limit is {MAX_PLANE_PIXELS:,} pixels.")
        self.shape = (*self.size, 3 if self.mode == "rgb" else 1)
        self._cache = self._read_images(images)
        self._cache_rows = np.arange(len(images))
        self.set_epoch(0)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Array, int]:
        x, y = self.batch([index])
        return x[0], int(y[0])

    def __repr__(self) -> str:
        return f"<ImageDataset: {len(self)} images of shape {self.shape}, in {len(self.class_names)} classes>"

    def set_epoch(self, epoch: int) -> None:
        """Sample every image's augmentation for an epoch. `fit` calls this.

        Args:
            epoch: The epoch's index, from 0. With `augment.seed`, it determines the result.
        """
        parameters = self.augment.sample_parameters(epoch, len(self._cache.pixels))
        matrices = self.augment.compute_matrices(parameters, self.size)
        self._renderer = EpochRenderer(self._cache, self.augment, parameters, matrices)

    def batch(self, indices: Sequence[int] | Array | slice = slice(None)) -> tuple[Array, Array]:
        """Return the current epoch's inputs (n, H, W, C) and class indices (n,).

        Args:
            indices: The samples to return. By default, all.

        Raises:
            IndexError: If an index is out of range.
        """
        rows = self._cache_rows[indices].ravel()
        return self._renderer.render(rows, self.shape), self.labels[indices].flatten()

    def get_fingerprint(self) -> str:
        """Return a checksum of the images, labels and settings, by which a checkpoint recognises them."""
        return self._cache.compute_fingerprint(self._cache_rows, self.augment, [self.shape, self.labels])

    def split(self, validation: float = 0.2, seed: int = 0) -> tuple[Self, Self]:
        """Split the samples at random, with the same class proportions in both parts.

        Args:
            validation: The fraction of each class to hold out. Every class keeps at least one training image.
            seed: The seed of the random selection.

        Returns:
            The training set, and the validation set, which is not augmented. Both share this set's cache.

        Raises:
            ValueError: If `validation` is outside 0..1, or too small to hold out any image.
        """
        fraction = as_bounded_float("validation", validation, 0, 1)
        order = np.random.default_rng(as_integer("seed", seed, minimum=0)).permutation(len(self))
        order = order[np.argsort(self.labels[order], stable=True)]
        is_held_out = np.zeros(len(self), bool)
        for rows in np.split(order, np.flatnonzero(np.diff(self.labels[order])) + 1):
            is_held_out[rows[: min(round(fraction * len(rows)), len(rows) - 1)]] = True
        if not is_held_out.any():
            raise ValueError(
                f"validation is {validation}, which holds out none of the {len(self)} images; "
                "expected a larger fraction, or more images in each class."
            )
        return self._select_samples(~is_held_out, self.augment), self._select_samples(is_held_out, Augment())

    def preprocess(self, images: Images) -> Array:
        """Convert new images to this data set's size, mode and range, for a network's `predict`.

        Args:
            images: An array (N, H, W) or (N, H, W, C), or a list of images or paths.

        Returns:
            Inputs (N, H, W, C) from 0 to 1, without augmentation.

        Raises:
            OSError: If an image cannot be decoded.
            ValueError: If `images` is empty, or float pixels are outside 0..1.
        """
        _check_images(images)
        return np.concatenate([self._resize(_load_checked_pixels(image, self.mode)) for image in images])

    def _select_samples(self, mask: Array, augment: Augment) -> Self:
        subset = copy.copy(self)
        subset.labels, subset._cache_rows, subset.augment = self.labels[mask], self._cache_rows[mask], augment
        subset.set_epoch(0)
        return subset

    def _resize(self, pixels: Array) -> Array:
        """Return the image (H, W, C) as a batch of one input."""
        return crop(pixels, [[0, 0, pixels.shape[1], pixels.shape[0]]], self.size).clip(0, 1)

    def _read_images(self, images: Images) -> CropCache:
        cache = CropCache(len(images), self.shape[2], self.size)

        def read_image(row: int) -> None:
            pixels = _load_checked_pixels(images[row], self.mode)
            cache.record_source([row], pixels)
            if pixels.dtype == np.uint8 and pixels.shape == self.shape:
                cache.pixels[row] = pixels.transpose(2, 0, 1)
            else:
                cache.store([row], self._resize(pixels), is_8_bit=pixels.dtype == np.uint8)

        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            rows = range(len(images))
            # Threads pay off for decoding, which releases the GIL, but not for copying rows of an array.
            jobs = map(read_image, rows) if isinstance(images, np.ndarray) else executor.map(read_image, rows)
            list(create_progress_bar(jobs, "reading images", len(rows), leave=False, delay=2, disable=None))
        return cache


def _read_source(source: str | os.PathLike[str] | tuple[Images, ArrayLike]) -> tuple[Images, Array]:
    """Return the images, and the class index or name of each."""
    if isinstance(source, str | os.PathLike):
        return _list_class_directories(Path(source))
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise TypeError(
            f"source is a {type(source).__name__}; expected a directory, or a pair (images, labels)."
        )
    images, labels = source[0], np.asarray(source[1])
    _check_images(images)
    if labels.shape != (len(images),):
        raise ValueError(f"labels has shape {labels.shape}; expected ({len(images)},), one for each image.")
    return images, labels


def _list_class_directories(directory: Path) -> tuple[list[Path], Array]:
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a directory; expected one subdirectory per class in it.")
    paths = []
    for entry in sorted(directory.iterdir()):
        if entry.name.startswith(".") or entry.name == "__MACOSX":  # macOS adds the latter to ZIP archives.
            continue
        if entry.is_dir():
            paths += list_image_files(entry)
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            raise ValueError(f"{entry} has no class; expected it in a subdirectory of {directory}.")
    if not paths:
        raise FileNotFoundError(f"{directory} contains no images; expected one subdirectory per class.")
    return paths, np.array([path.relative_to(directory).parts[0] for path in paths])


def _check_images(images: Images) -> None:
    if isinstance(images, str) or not isinstance(images, Sequence | np.ndarray):
        raise TypeError(f"images is a {type(images).__name__}; expected a list of images, or an array.")
    if isinstance(images, np.ndarray) and images.dtype.kind in "biuf" and images.ndim not in (3, 4):
        raise ValueError(f"images has shape {images.shape}; expected (N, H, W) or (N, H, W, C).")
    if len(images) == 0:
        raise ValueError("images is empty; expected at least one image.")


def _encode_labels(labels: Array, class_names: Iterable[str] | None) -> tuple[Array, list[str]]:
    """Return the class index of each label, and the name of each class."""
    if isinstance(class_names, str):
        raise TypeError(f"class_names is {class_names!r}; expected a list of names.")
    names = None if class_names is None else list(map(str, class_names))
    if names is not None and len(set(names)) < len(names):
        raise ValueError(f"class_names is {names}; expected each name once.")
    if labels.dtype.kind == "O":  # As from a pandas column.
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "biuf":
        class_count = MAX_CLASS_COUNT if names is None else len(names)
        if (invalid := labels[~((labels >= 0) & (labels < class_count) & (labels == np.floor(labels)))]).size:
            raise ValueError(f"labels contains {invalid[0]}; expected integers 0 to {class_count - 1}.")
        return labels.astype(np.int64), names or list(map(str, range(int(labels.max()) + 1)))
    label_names = labels.astype(str).tolist()
    names = sorted(set(label_names)) if names is None else names
    indices = {name: index for index, name in enumerate(names)}
    if unknown_names := sorted(set(label_names) - indices.keys()):
        raise ValueError(f"source has the classes {unknown_names}, which are not in class_names, {names}.")
    return np.array([indices[name] for name in label_names], np.int64), names


def _find_common_size(images: Images) -> tuple[int, int]:
    size = read_image_size(images[0])
    if not isinstance(images, np.ndarray) or images.ndim == 1:
        for image in images:
            if (other_size := read_image_size(image)) != size:
                raise ValueError(
                    f"size is None, but the images have different sizes, such as {size} and {other_size}; "
                    "pass size=(height, width)."
                )
    return size


def _load_checked_pixels(image: ImageLike, mode: Mode) -> Array:
    """Return the pixels as (H, W, C). Clipping standardized floats to 0..1 would discard half of them."""
    pixels = np.atleast_3d(load_pixels(image, mode))
    if pixels.dtype != np.uint8 and (pixels.min() < -RANGE_TOLERANCE or pixels.max() > 1 + RANGE_TOLERANCE):
        raise ValueError(
            f"An image has values from {pixels.min():g} to {pixels.max():g}; expected floats from 0 to 1. "
            "To standardize them, start the network with nn.Normalize."
        )
    return pixels
