"""The soft-argmax with offsets, with the vector lanes along the points.

The NumPy reference, with the derivation, is `keypoints.network.SoftArgmax`. The backward pass recomputes the
softmax, which takes less time than saving it.
"""

import math
from typing import Any

from minicnn.checks import Array
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import load, maximum, splat, store
from minicnn.kernels.runtime.simd_math import exp
from minicnn.kernels.runtime.thread_pool import parallel, parallel_range

MIN_LOGIT = -30  # Relative to the maximum. Lower ones would lead to denormal numbers, which are slow.


def compute_means(x: Array) -> Array:
    """Return the expected positions (N, 2, K), in cells, for x (N, H, W, 3K)."""
    means = workspace.empty((len(x), 2, x.shape[3] // 3))
    _compute_means(x, means)
    return means


def compute_input_gradient(x: Array, dmeans: Array) -> Array:
    """Return dx, given the gradient (N, 2, K) of the result of `compute_means`."""
    dx = workspace.empty(x.shape)
    _compute_input_gradient(x, dmeans, dx)
    return dx


@inline_kernel
def _load_cell(x: Array, start: int, count: int, row: int, column: int, largest: Any) -> tuple[Any, Any, Any]:
    """Return a cell's unnormalized weight, and the x and y that it predicts, for `count` points."""
    offset, point_count = start + (row * x.shape[2] + column) * x.shape[3], x.shape[3] // 3
    weight = exp(maximum(load(x, offset, count) - largest, MIN_LOGIT))
    vx, vy = load(x, offset + point_count, count), load(x, offset + 2 * point_count, count)
    return weight, vx + (column + 0.5), vy + (row + 0.5)


@inline_kernel
def _reduce_heatmaps(x: Array, start: int, count: int) -> tuple[Any, Any, Any, Any]:
    """Return the largest logit, the sum of the weights, and the mean x and y, for `count` points."""
    _, height, width, channels = x.shape
    largest = splat(-math.inf)
    for offset in range(start, start + height * width * channels, channels):
        largest = maximum(largest, load(x, offset, count))
    total = sum_x = sum_y = splat(0)
    for row in range(height):
        row_total = row_x = row_y = splat(0)  # Per-row sums limit the rounding error of a large heatmap.
        for column in range(width):
            weight, vx, vy = _load_cell(x, start, count, row, column, largest)
            row_total, row_x, row_y = row_total + weight, row_x + weight * vx, row_y + weight * vy
        total, sum_x, sum_y = total + row_total, sum_x + row_x, sum_y + row_y
    return largest, total, sum_x / total, sum_y / total


@parallel
def _compute_means(worker_slot: int, x: Array, means: Array) -> None:
    n, _, point_count = means.shape
    vectors = -(-point_count // LANES)
    for job in parallel_range(worker_slot, n * vectors):
        image, first = job // vectors, job % vectors * LANES
        count = point_count - first
        _, _, mean_x, mean_y = _reduce_heatmaps(x, image * (x.size // n) + first, count)
        store(means, 2 * image * point_count + first, mean_x, count)
        store(means, (2 * image + 1) * point_count + first, mean_y, count)


@parallel
def _compute_input_gradient(worker_slot: int, x: Array, dmeans: Array, dx: Array) -> None:
    (n, height, width, channels), point_count = x.shape, dmeans.shape[2]
    for image in parallel_range(worker_slot, n):
        for first in range(0, point_count, LANES):
            start, count = image * (x.size // n) + first, point_count - first
            largest, total, mean_x, mean_y = _reduce_heatmaps(x, start, count)
            factor_x = load(dmeans, 2 * image * point_count + first, count) / total
            factor_y = load(dmeans, (2 * image + 1) * point_count + first, count) / total
            for row in range(height):
                for column in range(width):
                    weight, vx, vy = _load_cell(x, start, count, row, column, largest)
                    dvx, dvy, offset = (
                        weight * factor_x,
                        weight * factor_y,
                        start + (row * width + column) * channels,
                    )
                    store(dx, offset, dvx * (vx - mean_x) + dvy * (vy - mean_y), count)
                    store(dx, offset + point_count, dvx, count)
                    store(dx, offset + 2 * point_count, dvy, count)
