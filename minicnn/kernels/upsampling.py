"""Upsampling by integer factors, and its gradient.

Both are separable linear maps: an output row is a weighted sum of a few consecutive input rows, and likewise
for columns. One kernel applies such a map. The gradient is the same kernel with the transposed matrices.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minicnn.checks import Array, Pair, Shape
from minicnn.kernels.elementwise import CHUNK_SIZE, EMPTY_ARRAY, NO_CLAMP
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import get_pointer, load, maximum, store
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT, get_thread_index, parallel, parallel_range


class _BandMatrix(NamedTuple):
    """Row i has counts[i] nonzero entries from column starts[i] on, whose values begin weights[i]."""

    starts: Array
    counts: Array
    weights: Array


@lru_cache(maxsize=256)
def _build_band_matrix(size: int, factor: int, bilinear: bool, transposed: bool) -> _BandMatrix:
    """The interpolation matrix (size * factor, size) of one axis, or its transpose."""
    outputs = np.arange(size * factor)
    positions = np.clip((outputs + 0.5) / factor - 0.5, 0, size - 1) if bilinear else outputs // factor
    lower, fractions = positions.astype(np.int64), positions % 1
    rows, columns = outputs.repeat(2), np.column_stack([lower, lower + 1]).ravel()
    values = np.column_stack([1 - fractions, fractions]).ravel()
    rows, columns, values = rows[values > 0], columns[values > 0], values[values > 0]
    if transposed:
        rows, columns = columns, rows
    counts = np.bincount(rows)
    starts = columns[np.unique(rows, return_index=True)[1]]
    weights = np.zeros((len(counts), counts.max()), np.float32)
    weights[rows, columns - starts[rows]] = values
    return _BandMatrix(starts, counts, weights)


def upsample(x: Array, factors: Pair, bilinear: bool, residual: Array, clamp_min: float) -> Array:
    """Return max(upsampled x + residual, clamp_min)."""
    return _apply_matrices(x, x.shape, factors, bilinear, False, residual, clamp_min)


def compute_input_gradient(dy: Array, x_shape: Shape, factors: Pair, bilinear: bool) -> Array:
    """Return dx, of shape `x_shape`."""
    return _apply_matrices(dy, x_shape, factors, bilinear, True, EMPTY_ARRAY, NO_CLAMP)


def _apply_matrices(
    source: Array,
    x_shape: Shape,
    factors: Pair,
    bilinear: bool,
    transposed: bool,
    residual: Array,
    clamp_min: float,
) -> Array:
    vertical, horizontal = (
        _build_band_matrix(x_shape[1 + axis], factors[axis], bilinear, transposed) for axis in (0, 1)
    )
    n, _, width, channels = source.shape
    target = workspace.empty((n, len(vertical.starts), len(horizontal.starts), channels))
    scratch = workspace.empty((THREAD_COUNT, width * channels + 4 * LANES))  # Threads share no cache line.
    _resample(source, tuple(vertical), tuple(horizontal), residual.ravel(), clamp_min, scratch, target)
    return target


@inline_kernel
def _write_weighted_sums(source: Any, size: int, weights: Any, tap_count: int, output: Any) -> None:
    """Combine `tap_count` consecutive runs of `size` floats into one."""
    target, offset, residual, clamp_min = output
    for lane in range(0, size, LANES):
        count = size - lane
        total = load(source, lane, count) * weights[0]
        for tap in range(1, tap_count):
            total += load(source, tap * size + lane, count) * weights[tap]
        if residual.size:
            total += load(residual, offset + lane, count)
        store(target, offset + lane, maximum(total, clamp_min), count)


@inline_kernel
def _apply_matrix_row(matrix: Any, row: int, source: Any, size: int, output: Any) -> None:
    starts, counts, all_weights = matrix
    source, weights = (
        get_pointer(source, starts[row] * size),
        get_pointer(all_weights, row * all_weights.shape[1]),
    )
    # With a constant tap count, the compiler unrolls the innermost loop. A plain literal would make
    # Numba compile the helper again for each.
    if counts[row] == 1:
        _write_weighted_sums(source, size, weights, np.int64(1), output)
    elif counts[row] == 2:
        _write_weighted_sums(source, size, weights, np.int64(2), output)
    else:
        _write_weighted_sums(source, size, weights, counts[row], output)


@parallel
def _resample(
    worker_slot: int,
    source: Array,
    vertical: Any,
    horizontal: Any,
    residual: Array,
    clamp_min: float,
    scratch: Array,
    target: Array,
) -> None:
    (n, height, width, channels), source_row_size = target.shape, source.shape[2] * source.shape[3]
    rows_per_job = max(1, CHUNK_SIZE // max(width * channels, source_row_size))
    blended_row = get_pointer(scratch, get_thread_index(worker_slot) * scratch.shape[1])
    for job in parallel_range(worker_slot, -(-n * height // rows_per_job)):
        for row in range(job * rows_per_job, min((job + 1) * rows_per_job, n * height)):
            image = get_pointer(source, row // height * source.shape[1] * source_row_size)
            _apply_matrix_row(
                vertical,
                row % height,
                image,
                source_row_size,
                (blended_row, np.int64(0), residual[:0], NO_CLAMP),
            )
            for column in range(width):
                output = get_pointer(target, 0), (row * width + column) * channels, residual, clamp_min
                _apply_matrix_row(horizontal, column, blended_row, channels, output)
