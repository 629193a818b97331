"""The uint8 crops from which a data set renders its augmented batches."""

import json
import math
import tempfile
import zlib
from typing import Any

import numpy as np

from minicnn.augmentation import Augment, RandomValues
from minicnn.checks import Array
from minicnn.images.exposure import MAX_GAIN
from minicnn.kernels.warp import jitter_colour_and_warp
from minicnn.training.fingerprints import fingerprint_value
from minicnn.warping import compute_spreads

MAX_BYTES_IN_MEMORY = 512 << 20


class CropCache:
    """Crops as uint8 (N, C, H, W): in memory or, above `MAX_BYTES_IN_MEMORY`, in a temporary file."""

    def __init__(self, count: int, channel_count: int, size: tuple[int, int]) -> None:
        self.pixels = _allocate_pixels((count, channel_count, *size))
        self.white_levels = np.ones(count)  # The pixel value that 255 represents in each crop.
        self.checksums = np.zeros(count, np.uint32)  # Of the image that each crop is from.

    def compute_fingerprint(self, rows: Array, augment: Augment, settings: list[Any]) -> str:
        """Identify a data set by its inputs. The rounding of its crops differs between CPUs and versions."""
        defaults = vars(Augment())  # Omitting them keeps the result when `Augment` gains a field.
        changed = {
            name: value for name, value in vars(augment).items() if not np.array_equal(value, defaults[name])
        }
        return json.dumps(fingerprint_value([self.checksums[rows], changed, *settings]))

    def record_source(self, rows: list[int], pixels: Array) -> None:
        self.checksums[rows] = zlib.crc32(np.ascontiguousarray(pixels).data, pixels.shape[1])

    def store(self, rows: list[int], crops: Array, is_8_bit: bool) -> None:
        """Quantize `crops` (n, H, W, C), whose values are 0 to 1, into `rows`."""
        if not is_8_bit:  # At full range, 10-bit data in uint16 would keep 5 levels.
            self.white_levels[rows] = crops.max(axis=(1, 2, 3)).clip(min=1 / MAX_GAIN)
            crops = crops / self.white_levels[rows, None, None, None]
        self.pixels[rows] = np.rint(crops * 255).transpose(0, 3, 1, 2)


class EpochRenderer:
    """Applies one epoch's augmentation. `matrices` (N, 2, 3) map each output's points to its cached crop."""

    def __init__(self, cache: CropCache, augment: Augment, parameters: RandomValues, matrices: Array) -> None:
        self.cache, self.augment, self.parameters = cache, augment, parameters
        colour_factors = augment.compute_colour_factors(parameters)
        colour_factors[:, 0] *= cache.white_levels
        self.colour_factors, self.matrices, self.spreads = (
            np.ascontiguousarray(part, np.float32)
            for part in (colour_factors, matrices, compute_spreads(matrices))
        )

    def render(self, rows: Array, shape: tuple[int, int, int]) -> Array:
        """Return float32 (len(rows), *shape) from 0 to 1. The kernel does not check that `rows` are valid."""
        x = jitter_colour_and_warp(
            self.cache.pixels, rows, self.colour_factors, self.matrices, self.spreads, shape
        )
        self.augment.apply_photometric(x, self.parameters, rows)
        return x


def _allocate_pixels(shape: tuple[int, ...]) -> Array:
    if math.prod(shape) <= MAX_BYTES_IN_MEMORY:
        return np.empty(shape, np.uint8)
    with tempfile.TemporaryFile() as file:  # The mapping outlives the file's handle.
        # Written here, a full disk raises OSError. Written through the mapping, it would raise SIGBUS.
        file.writelines(bytes(math.prod(shape[1:])) for _ in range(shape[0]))
        file.flush()
        return np.asarray(np.memmap(file, np.uint8, "r+", shape=shape))
