"""Decoded training images in a memory-mapped temporary file, so that a large set need not fit in memory."""

import math
import tempfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from hogsvm.cnn.box_coding import compute_scales, to_centres_and_extents
from hogsvm.cnn.search import select_gains
from minicnn.annotations import LabelledImage
from minicnn.images import load_pixels, to_float, to_uint8
from minicnn.progress import create_progress_bar

THUMBNAIL_FACTOR = 3  # A crop that shrinks the image by this much reads a smaller copy, which is faster.
MAX_STORED_SCALE = 110  # An image is halved while three quarters of its objects are larger.


class StoredImage(NamedTuple):
    pixels: np.ndarray  # uint8 (H, W, 3)
    thumbnail: np.ndarray
    boxes: np.ndarray  # (n, 4), in the coordinates of `pixels`
    ignored: np.ndarray  # (n,)
    reduction: int  # The original's pixels to one of `pixels`, along each axis.


def store_images(images: Sequence[LabelledImage], progress: bool) -> tuple[list[StoredImage], int]:
    """Decode each image once. Returns the images, and a checksum of their pixels and labels."""
    layouts, labels, checksum = [], [], 0
    with tempfile.TemporaryFile() as file:  # The mapping outlives the file's handle.
        for image in create_progress_bar(images, "reading images", leave=False, disable=not progress):
            factor, pixels = _select_reduction(image), load_pixels(image.path, "rgb")
            gain = select_gains(pixels)[0]  # As in the search. Without it, 10-bit data would round to black.
            pixels = to_uint8(gain * to_float(pixels) if gain > 1 else pixels)
            reduced = Image.fromarray(pixels).reduce(factor)
            for copy in map(np.asarray, [reduced, reduced.reduce(THUMBNAIL_FACTOR)]):
                layouts.append((file.tell(), copy.shape))
                file.write(copy)
                checksum = zlib.crc32(copy, checksum)
            labels.append((image.boxes / factor, image.ignored, factor))
            for array in labels[-1][:2]:
                checksum = zlib.crc32(array.tobytes(), checksum)
        file.flush()
        memory = np.asarray(np.memmap(file, np.uint8, "r"))
    arrays = [memory[start : start + math.prod(shape)].reshape(shape) for start, shape in layouts]
    entries = zip(arrays[::2], arrays[1::2], labels, strict=True)
    return [StoredImage(pixels, thumbnail, *label) for pixels, thumbnail, label in entries], checksum


def _select_reduction(image: LabelledImage) -> int:
    if len(image.boxes) == 0:
        return 1
    lower_quartile = np.percentile(compute_scales(to_centres_and_extents(image.boxes)[1]), 25)
    return 2 ** max(0, math.ceil(math.log2(lower_quartile / MAX_STORED_SCALE)))
