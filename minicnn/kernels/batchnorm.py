"""Batch normalization, fused with the residual addition and the ReLU that follow it.

The forward and backward passes are each a per-channel reduction and then an elementwise affine map. The maps'
coefficients are the rows of one table, with a column per channel:

    y  = (x - MEAN) * SCALE + SHIFT
    dx = dy * SCALE + (x - MEAN) * SLOPE + OFFSET

The last two terms of dx are the gradient through the batch's mean and variance; the `BatchNorm` layer derives
them. The backward kernels recompute y to find the ReLU's mask. The variance is computed per block by the
two-pass algorithm, and the blocks are merged in float64 as by Chan et al.

References:
    Ioffe and Szegedy, "Batch Normalization: Accelerating Deep Network Training by Reducing Internal Covariate
        Shift", 2015.
    Chan, Golub and LeVeque, "Algorithms for Computing the Sample Variance", 1983.
"""

from typing import Any

import numpy as np

from minicnn.checks import Array
from minicnn.kernels.elementwise import count_rows_per_job, sum_rows
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel, kernel
from minicnn.kernels.runtime.simd import load, maximum, prefetch, splat, store, where
from minicnn.kernels.runtime.thread_pool import parallel, parallel_range

# The rows of the coefficient table.
MEAN, SCALE, SHIFT, SLOPE, OFFSET = range(5)


def build_channel_table(mean: Array, scale: Array, shift: Array) -> Array:
    """Return the coefficient table, with SLOPE and OFFSET zero and rows padded to a multiple of LANES."""
    table = np.zeros((5, len(mean) + -len(mean) % LANES), np.float32)
    table[MEAN, : len(mean)], table[SCALE, : len(mean)], table[SHIFT, : len(mean)] = mean, scale, shift
    return table


@inline_kernel
def load_coefficients(table: Array, row: int, lane: int) -> Any:
    return load(table, row * table.shape[1] + lane)


@inline_kernel
def _scale_and_shift(centred: Any, table: Array, lane: int) -> Any:
    return centred * load_coefficients(table, SCALE, lane) + load_coefficients(table, SHIFT, lane)


@inline_kernel
def compute_statistics_gradient(x: Any, table: Array, lane: int) -> Any:
    """Return the term of dx that flows through the batch's mean and variance."""
    return (x - load_coefficients(table, MEAN, lane)) * load_coefficients(
        table, SLOPE, lane
    ) + load_coefficients(table, OFFSET, lane)


def _partition_rows(x: Array) -> tuple[int, int]:
    """Return the number of floats per job, and the number of jobs."""
    block = count_rows_per_job(x.shape[-1]) * x.shape[-1]
    return block, -(-x.size // block)


def compute_statistics(x: Array) -> Array:
    """Return each channel's mean and biased variance, as (2, C) float64."""
    (block, jobs), channels = _partition_rows(x), x.shape[-1]
    partials, statistics = workspace.empty((jobs, 2, channels)), np.zeros((2, channels))
    _compute_block_statistics(x.ravel(), block, partials)
    _merge_statistics(partials, block // channels, x.size // channels, statistics)
    return statistics


@parallel
def _compute_block_statistics(worker_slot: int, x: Array, block: int, partials: Array) -> None:
    # Two passes over a cached block: E[x²] - E[x]² suffers catastrophic cancellation when the mean is large.
    channels = partials.shape[2]
    for job in parallel_range(worker_slot, len(partials)):
        start, end = job * block, min((job + 1) * block, x.size)
        for lane in range(0, channels, LANES):
            count, first = channels - lane, load(x, start + lane, channels - lane)
            sums = squares = splat(0)
            for offset in range(start + lane, end, channels):
                prefetch(x, offset + block)
                sums += load(x, offset, count) - first
            mean = first + sums / ((end - start) // channels)
            for offset in range(start + lane, end, channels):
                centred = load(x, offset, count) - mean
                squares += centred * centred
            store(partials, 2 * job * channels + lane, mean, count)
            store(partials, (2 * job + 1) * channels + lane, squares, count)


@kernel
def _merge_statistics(partials: Array, block_rows: int, rows: int, statistics: Array) -> None:
    jobs, _, channels = partials.shape
    for job in range(jobs):
        weight = min(block_rows, rows - job * block_rows) / rows
        for c in range(channels):
            statistics[0, c] += weight * partials[job, 0, c]
    for job in range(jobs):
        weight = min(block_rows, rows - job * block_rows) / rows
        for c in range(channels):
            mean_difference = partials[job, 0, c] - statistics[0, c]
            statistics[1, c] += partials[job, 1, c] * (1 / rows) + weight * mean_difference * mean_difference


def apply_batch_norm(x: Array, table: Array, residual: Array, clamp_min: float) -> Array:
    """Return max(normalized x + residual, clamp_min)."""
    y = workspace.empty(x.shape)
    _apply_batch_norm(
        x.ravel(), x.shape[-1], *_partition_rows(x), table, residual.ravel(), clamp_min, y.ravel()
    )
    return y


@parallel
def _apply_batch_norm(
    worker_slot: int,
    x: Array,
    channels: int,
    block: int,
    jobs: int,
    table: Array,
    residual: Array,
    clamp_min: float,
    y: Array,
) -> None:
    for job in parallel_range(worker_slot, jobs):
        for row in range(job * block, min((job + 1) * block, x.size), channels):
            for lane in range(0, channels, LANES):
                offset, count = row + lane, channels - lane
                values = _scale_and_shift(
                    load(x, offset, count) - load_coefficients(table, MEAN, lane), table, lane
                )
                if residual.size:
                    values += load(residual, offset, count)
                store(y, offset, maximum(values, clamp_min), count)


def compute_gradient_sums(dy: Array, x: Array, table: Array, clamp_min: float) -> Array:
    """Return sum(dy) and sum(dy * (x - mean)) per channel, over the outputs above `clamp_min`."""
    block, jobs = _partition_rows(x)
    partials = workspace.empty((jobs, 2, x.shape[-1]))
    _compute_gradient_sums(dy.ravel(), x.ravel(), block, table, clamp_min, partials)
    sum_rows(partials.ravel(), (sums := np.zeros(partials.shape[1:])).ravel())
    return sums


@parallel
def _compute_gradient_sums(
    worker_slot: int, dy: Array, x: Array, block: int, table: Array, clamp_min: float, partials: Array
) -> None:
    channels = partials.shape[2]
    for job in parallel_range(worker_slot, len(partials)):
        for lane in range(0, channels, LANES):
            count, sums, products = channels - lane, splat(0), splat(0)
            for offset in range(job * block + lane, min((job + 1) * block, x.size), channels):
                prefetch(x, offset + block)
                prefetch(dy, offset + block)
                centred = load(x, offset, count) - load_coefficients(table, MEAN, lane)
                masked_dy = where(
                    _scale_and_shift(centred, table, lane) <= clamp_min, 0, load(dy, offset, count)
                )
                sums += masked_dy
                products += masked_dy * centred
            store(partials, 2 * job * channels + lane, sums, count)
            store(partials, (2 * job + 1) * channels + lane, products, count)


def compute_input_gradient(dy: Array, x: Array, table: Array, clamp_min: float) -> Array:
    dx = workspace.empty(x.shape)
    _compute_input_gradient(
        dy.ravel(), x.ravel(), x.shape[-1], *_partition_rows(x), table, clamp_min, dx.ravel()
    )
    return dx


@parallel
def _compute_input_gradient(
    worker_slot: int,
    dy: Array,
    x: Array,
    channels: int,
    block: int,
    jobs: int,
    table: Array,
    clamp_min: float,
    dx: Array,
) -> None:
    for job in parallel_range(worker_slot, jobs):
        for row in range(job * block, min((job + 1) * block, x.size), channels):
            for lane in range(0, channels, LANES):
                offset, count = row + lane, channels - lane
                values = load(x, offset, count)
                is_clamped = (
                    _scale_and_shift(values - load_coefficients(table, MEAN, lane), table, lane) <= clamp_min
                )
                direct = where(is_clamped, 0, load(dy, offset, count)) * load_coefficients(table, SCALE, lane)
                store(dx, offset, direct + compute_statistics_gradient(values, table, lane), count)
