"""Elementwise kernels and per-channel sums, each a single pass over memory.

They implement ReLU, dropout, residual addition and bias gradients where no other kernel fuses them. A
parallel reduction writes one partial sum per job and adds these in a fixed order, so its result does not
depend on which thread ran which job.
"""

import math

import numpy as np

from minicnn.checks import Array
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel, kernel
from minicnn.kernels.runtime.simd import load, maximum, splat, store, where
from minicnn.kernels.runtime.thread_pool import parallel, parallel_range

EMPTY_ARRAY = np.empty(0, np.float32)  # Replaces None, which would compile a second specialization.
NO_CLAMP = -math.inf  # max(y, clamp_min) is a ReLU for clamp_min = 0, and the identity for this value.
CHUNK_SIZE = 8192  # Floats per job, sized for the L1 cache.


@inline_kernel
def count_chunks(size: int) -> int:
    return -(-size // CHUNK_SIZE)


def add_and_clamp(x: Array, residual: Array = EMPTY_ARRAY, clamp_min: float = NO_CLAMP) -> Array:
    """Return max(x + residual, clamp_min)."""
    y = workspace.empty(x.shape)
    _add_and_clamp(x.ravel(), residual.ravel(), clamp_min, y.ravel())
    return y


@parallel
def _add_and_clamp(worker_slot: int, x: Array, residual: Array, clamp_min: float, y: Array) -> None:
    for job in parallel_range(worker_slot, count_chunks(x.size)):
        for offset in range(job * CHUNK_SIZE, min((job + 1) * CHUNK_SIZE, x.size), LANES):
            values = load(x, offset, x.size - offset)
            if residual.size:
                values += load(residual, offset, x.size - offset)
            store(y, offset, maximum(values, clamp_min), x.size - offset)


def apply_mask(x: Array, mask: Array, scale: float = 1.0) -> Array:
    """Return x * scale where mask > 0, and 0 elsewhere."""
    y = workspace.empty(x.shape)
    _apply_mask(x.ravel(), mask.ravel(), scale, y.ravel())
    return y


@parallel
def _apply_mask(worker_slot: int, x: Array, mask: Array, scale: float, y: Array) -> None:
    for job in parallel_range(worker_slot, count_chunks(x.size)):
        for offset in range(job * CHUNK_SIZE, min((job + 1) * CHUNK_SIZE, x.size), LANES):
            is_positive = load(mask, offset, x.size - offset) > 0
            store(y, offset, where(is_positive, load(x, offset, x.size - offset) * scale, 0), x.size - offset)


def sum_partials(partials: Array, out: Array) -> None:
    """Sum `partials` over its first axis into `out`, in a fixed order."""
    _sum_partials(partials.ravel(), out.ravel())


@parallel
def _sum_partials(worker_slot: int, partials: Array, out: Array) -> None:
    for job in parallel_range(worker_slot, count_chunks(out.size)):
        for offset in range(job * CHUNK_SIZE, min((job + 1) * CHUNK_SIZE, out.size), LANES):
            sums = splat(0)
            for start in range(offset, partials.size, out.size):
                sums += load(partials, start, out.size - offset)
            store(out, offset, sums, out.size - offset)


def count_rows_per_job(channels: int) -> int:
    """Return the row count of a job, for kernels that reduce each channel over a block of rows."""
    return max(32, CHUNK_SIZE // max(channels, LANES))


def apply_mask_and_sum(x: Array, mask: Array, sums: Array) -> Array:
    """Return x, masked as in `apply_mask` unless `mask` is empty. Write its per-channel sums to `sums`."""
    channels, y = len(sums), workspace.empty(x.shape) if mask.size else x
    # With few channels, a row spans several pixels so that it fills its vectors.
    target_width = 4 * LANES if channels < 2 * LANES else LANES
    width = channels * math.gcd(x.size // channels, target_width // math.gcd(channels, target_width))
    block = count_rows_per_job(width) * width
    partials = workspace.empty((-(-x.size // block), width))
    _apply_mask_and_sum(x.ravel(), mask.ravel(), block, y.ravel(), partials)
    sum_rows(partials.ravel(), totals := np.zeros(channels))
    sums[:] = totals
    return y


@parallel
def _apply_mask_and_sum(
    worker_slot: int, x: Array, mask: Array, block: int, y: Array, partials: Array
) -> None:
    width = partials.shape[1]
    for job in parallel_range(worker_slot, len(partials)):
        for lane in range(0, width, LANES):
            store(partials, job * width + lane, 0, width - lane)
        for row in range(job * block, min((job + 1) * block, x.size), width):
            for lane in range(0, width, LANES):
                count, sum_offset = width - lane, job * width + lane
                values = load(x, row + lane, count)
                if mask.size:
                    values = where(load(mask, row + lane, count) > 0, values, 0)
                    store(y, row + lane, values, count)
                store(partials, sum_offset, load(partials, sum_offset, count) + values, count)


@kernel
def sum_rows(values: Array, totals: Array) -> None:
    """Add each consecutive row of `values` to the float64 `totals`."""
    for start in range(0, len(values), len(totals)):
        row = values[start : start + len(totals)]
        for channel in range(len(totals)):
            totals[channel] += row[channel]
