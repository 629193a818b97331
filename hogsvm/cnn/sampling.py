"""Training crops: mosaics (Bochkovskiy et al., 2020) of tiles, each cut around an object at a random scale.

Most of an image is easy background. Tiles around objects put many positives into each training pixel, and
tiles around mined errors many hard examples.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hogsvm.boxes import compute_areas
from hogsvm.cnn.assignment import IGNORED
from hogsvm.cnn.augmentation import augment_photometry, occlude_box, sample_log_uniform
from hogsvm.cnn.box_coding import MAX_SCALE, MIN_SCALE, compute_scales, to_centres_and_extents, to_corners
from hogsvm.cnn.image_store import THUMBNAIL_FACTOR, StoredImage
from hogsvm.cnn.mining import HardExamples
from minicnn.images import MID_GREY
from minicnn.warping import warp

FADE_FACTOR = 1.4  # A label's confidence falls from 1 at MAX_SCALE to 0 at this multiple of it.
MIN_VISIBLE, MIN_LABELLED = 0.15, 0.45  # Of a box's area. Between the two, a cut object is ignored.
MIN_ZOOM = 1 / 10
MIN_OCCLUDED_SIDE = 20
CUT_JITTER = 0.2  # Of a tile's mean side.
HARD_ZOOM_JITTER = 1.3
HARD_SCALE_RANGE = 0.1, 0.7  # Of a tile's shorter side: the hard examples that it has room for.


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the training crops are sampled. The defaults suit WIDER FACE."""

    crop_size: int = 256
    min_scale: float = 8  # Of the object around which a tile is cut, in the tile's pixels.
    max_scale: float = 180
    max_zoom: float = 1.5
    min_background_zoom: float = 0.25
    mirror: bool = True
    max_rotation: float = 70  # In degrees.
    rotation_probability: float = 0.25
    grid_probabilities: tuple[float, ...] = (0.3, 0.7)  # Of a crop of 1×1 tiles, of 2×2, and so on.
    hard_probability: float = 0  # Of a tile around a mined example.
    background_probability: float = 0.15  # Of a tile at a random position.
    occlusion_probability: float = 0.12


class View(NamedTuple):
    """The part of an image that a tile shows."""

    image: StoredImage
    centre: np.ndarray
    zoom: float  # The tile's pixels to one of the image's.


class CropDataset:
    """A data set for `fit`: crops (H, W, 3) with labels (M, 5), as `assign_cells` takes them.

    A crop depends only on the seed, the epoch and its index, so a resumed run sees the same ones.
    """

    def __init__(
        self,
        images: Sequence[StoredImage],
        checksum: int,
        sampling: Sampling,
        length: int,
        seed: int,
        hard_examples: HardExamples | None = None,
    ) -> None:
        self.images, self.checksum, self.sampling = images, checksum, sampling
        self.length, self.seed, self.epoch = length, seed, 0
        self.hard_examples = hard_examples
        # An image of a crowd is sampled more often, but far less than in proportion.
        weights = np.clip([len(image.boxes) for image in images], 1, 100) ** 0.45
        self._boundaries = np.cumsum(weights)[:-1] / weights.sum()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rng, size = np.random.default_rng([self.seed, self.epoch, index]), self.sampling.crop_size
        tile_count = 1 + rng.multinomial(1, self.sampling.grid_probabilities).argmax()  # Along each axis.

        def sample_cuts() -> list[int]:
            cuts = [index + rng.uniform(-CUT_JITTER, CUT_JITTER) for index in range(1, tile_count)]
            return [0, *(int(cut * size / tile_count) for cut in cuts), size]

        crop, labels = np.empty((size, size, 3), np.float32), []
        for top, bottom in pairwise(sample_cuts()):
            for left, right in pairwise(sample_cuts()):
                tile, tile_labels = self._sample_tile(rng, np.array([right - left, bottom - top]))
                np.subtract(tile, MID_GREY, out=crop[top:bottom, left:right])
                labels.append(tile_labels + np.array([left, top, left, top, 0]))
        return crop, np.concatenate(labels)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def get_fingerprint(self) -> str:
        return f"{self.checksum} {self.sampling} {self.seed}"

    def batch(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        crops, labels = zip(*(self[index] for index in indices), strict=True)
        padded = np.full((len(labels), max(map(len, labels)), 5), np.nan)
        for rows, crop_labels in zip(padded, labels, strict=True):
            rows[: len(crop_labels)] = crop_labels
        return np.stack(crops), padded

    def _sample_tile(self, rng: np.random.Generator, extent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        image, centre, zoom = self._sample_hard_view(rng, extent) or self._sample_view(rng, extent)
        image_extent = np.array(image.pixels.shape[1::-1])
        margin = np.minimum(extent / 2 / zoom, image_extent / 2)
        centre = centre.clip(margin, image_extent - margin)
        to_image = self._sample_distortion(rng) / zoom
        pixels, factor = (image.pixels, 1)
        if zoom <= 1 / THUMBNAIL_FACTOR:
            pixels, factor = image.thumbnail, THUMBNAIL_FACTOR
        origin = (centre - to_image @ (extent / 2 - 0.5)) / factor - 0.5
        tile = warp(pixels, np.column_stack([to_image / factor, origin])[None], (extent[1], extent[0]))[0]
        labels = _transform_labels(image, centre, np.linalg.inv(to_image), extent)
        for label in labels[to_centres_and_extents(labels[:, :4])[1].min(axis=1) >= MIN_OCCLUDED_SIDE]:
            if rng.random() < self.sampling.occlusion_probability:
                occlude_box(rng, tile, label[:4])
        augment_photometry(rng, tile, is_sharp=zoom < 0.9)
        return tile, labels

    def _sample_hard_view(self, rng: np.random.Generator, extent: np.ndarray) -> View | None:
        if self.hard_examples is None or rng.random() >= self.sampling.hard_probability:
            return None
        if (example := self.hard_examples.sample(rng, *extent.min() * np.array(HARD_SCALE_RANGE))) is None:
            return None
        zoom = example.zoom * sample_log_uniform(rng, 1 / HARD_ZOOM_JITTER, HARD_ZOOM_JITTER)
        centre = example.centre + rng.uniform(-0.2, 0.2, 2) * extent / zoom
        return View(self.images[example.image_index], centre, zoom)

    def _sample_view(self, rng: np.random.Generator, extent: np.ndarray) -> View:
        image = self.images[int(np.searchsorted(self._boundaries, rng.random()))]
        sampling, image_extent = self.sampling, np.array(image.pixels.shape[1::-1])
        covering_zoom = max(MIN_ZOOM, 0.8 * (extent / image_extent).max())
        if len(image.boxes) == 0 or rng.random() < sampling.background_probability:
            zoom = max(covering_zoom, sample_log_uniform(rng, sampling.min_background_zoom, 1.2))
            centre = rng.random(2) * image_extent
        else:
            centre, box_extent = to_centres_and_extents(image.boxes[rng.integers(len(image.boxes))])
            scale = max(MIN_SCALE, float(compute_scales(box_extent)))
            # Only a whole crop has room for a large object, so it leaves the smallest ones to the mosaics.
            min_scale = sampling.min_scale * (3 if (extent == sampling.crop_size).all() else 1)
            high = min(sampling.max_zoom, min(sampling.max_scale, 0.9 * extent.min()) / scale)
            zoom = sample_log_uniform(rng, min(high, max(covering_zoom, min_scale / scale)), high)
            centre = centre + rng.uniform(-1, 1, 2) * np.maximum(0, extent / 2 / zoom - 0.3 * scale)
        return View(image, centre, zoom)

    def _sample_distortion(self, rng: np.random.Generator) -> np.ndarray:
        """A matrix (2, 2) that stretches, mirrors and rotates."""
        angle = math.radians(self.sampling.max_rotation) * rng.uniform(-1, 1) * math.sqrt(rng.random())
        angle *= rng.random() < self.sampling.rotation_probability
        stretch = sample_log_uniform(rng, 0.93, 1.07)
        sign = -1 if self.sampling.mirror and rng.random() < 0.5 else 1
        cos, sin = math.cos(angle), math.sin(angle)
        return np.array([[cos, -sin], [sin, cos]]) * (sign * stretch, 1 / stretch)


def _transform_labels(
    image: StoredImage, centre: np.ndarray, to_tile: np.ndarray, extent: np.ndarray
) -> np.ndarray:
    """The labels (M, 5) of the objects that a tile shows, clipped to it."""
    centres, extents = to_centres_and_extents(image.boxes)
    extents = np.sqrt(extents**2 @ (to_tile**2).T)  # The bounding box of the transformed inscribed ellipse.
    boxes = to_corners((centres - centre) @ to_tile.T + extent / 2, extents).clip(0, np.tile(extent, 2))
    visible, scales = compute_areas(boxes) / extents.prod(axis=1), compute_scales(extents)
    confidences = 1 - np.log(scales / MAX_SCALE).clip(0) / math.log(FADE_FACTOR)
    is_kept = (visible > MIN_VISIBLE) & ((confidences > 0) | image.ignored)
    confidences[image.ignored | (visible < MIN_LABELLED) | (scales < MIN_SCALE)] = IGNORED
    return np.column_stack([boxes, confidences])[is_kept]
