"""A region of an image as the CNN detector's input: scaled, saturated, centred and padded in one pass."""

from typing import Any

import numpy as np

from minicnn.images import MID_GREY, to_float
from minicnn.kernels.copying import fill_zeros
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.simd import load, minimum, store
from minicnn.kernels.runtime.thread_pool import parallel, parallel_range

ROWS_PER_JOB = 16

type Pair = tuple[int, int]


def build_input(pixels: np.ndarray, origin: Pair, size: Pair, padded_size: Pair, gain: float) -> np.ndarray:
    """Return a batch (1, *padded_size, 3) that starts with the `size` pixels at `origin`, each as y, x."""
    room = np.minimum(np.subtract(pixels.shape[:2], origin), padded_size)
    if min(*origin, *size) < 0 or (room < size).any():
        raise ValueError(f"The region of {size} at {origin} exceeds {pixels.shape[:2]} or {padded_size}.")
    batch = workspace.empty((1, *padded_size, pixels.shape[2]))
    factor = gain / 255 if pixels.dtype == np.uint8 else float(gain)
    _build_input(np.require(pixels, requirements=["C", "A", "W"]), *origin, *size, factor, batch[0])
    return batch


def build_input_reference(
    pixels: np.ndarray, origin: Pair, size: Pair, padded_size: Pair, gain: float
) -> np.ndarray:
    region = pixels[origin[0] : origin[0] + size[0], origin[1] : origin[1] + size[1]]
    padding = [(0, padded_size[0] - size[0]), (0, padded_size[1] - size[1]), (0, 0)]
    return np.pad(np.minimum(gain * to_float(region), 1) - MID_GREY, padding)[None]


@parallel
def _build_input(
    worker_slot: int, pixels: Any, top: int, left: int, height: int, width: int, factor: float, out: Any
) -> None:
    row_count, pitch = len(out), out.shape[1] * out.shape[2]
    for job in parallel_range(worker_slot, -(-row_count // ROWS_PER_JOB)):
        for row in range(job * ROWS_PER_JOB, min((job + 1) * ROWS_PER_JOB, row_count)):
            count = width * out.shape[2] if row < height else 0
            source = ((top + row) * pixels.shape[1] + left) * out.shape[2]
            for offset in range(0, count, LANES):
                values = minimum(load(pixels, source + offset, count - offset) * factor, 1)
                store(out, row * pitch + offset, values - MID_GREY, count - offset)
            fill_zeros(out, row * pitch + count, (row + 1) * pitch)
