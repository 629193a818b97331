"""The weight gradient of a Winograd convolution.

It has the three steps of `winograd.py`, with x and dy as the inputs: each plane's GEMM reduces over the
tiles, (C, tiles) @ (tiles, K), and the sums are transformed back into the filters' taps.
"""

import math
from typing import Any

import numpy as np

from minicnn.checks import Array
from minicnn.kernels.convolution.cook_toom import FILTER_GRADIENT, OUTPUT_GRADIENT
from minicnn.kernels.convolution.direct import ConvolutionGeometry
from minicnn.kernels.convolution.tile_transforms import (
    RUN_FLOATS,
    TILE_FLOATS,
    transform_pixels,
    transform_tile,
)
from minicnn.kernels.convolution.winograd import fill_range, get_filter_plane, locate_tile, transform_inputs
from minicnn.kernels.convolution.winograd_plan import CHANNEL_BLOCK, Plan, Tile, build_plan
from minicnn.kernels.elementwise import NO_CLAMP, sum_partials
from minicnn.kernels.gemm.microkernel import CACHE_LINE_FLOATS, ceil_div, multiply_panel
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import allocate_on_stack, get_pointer, load, prefetch, store
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT, get_thread_index, parallel, parallel_range


def compute_weight_gradient(
    geometry: ConvolutionGeometry, tile: Tile, x: Array, dy: Array, dw: Array
) -> None:
    """Overwrite `dw` with the weight gradient."""
    plan = build_plan(geometry, tile, True)
    inputs = ceil_div(geometry.x[3], plan.pitch) * plan.input_plane
    sums = math.prod(tile.filter_terms) * (CHANNEL_BLOCK * plan.width + CACHE_LINE_FLOATS)
    scratch = workspace.empty((THREAD_COUNT, math.prod(tile.terms) * (inputs + plan.output_plane) + sums))
    tables = np.empty((THREAD_COUNT, plan.block + 2 * CHANNEL_BLOCK + 8), np.int64)
    partials = dw[None] if plan.partitions == 1 else workspace.empty((plan.partitions, *dw.shape))
    _accumulate_weight_gradient(tuple(plan), x, dy, partials, scratch, tables)
    if plan.partitions > 1:
        sum_partials(partials, dw)


@parallel
def _accumulate_weight_gradient(
    worker_slot: int, fields: Any, x: Array, dy: Array, partials: Array, scratch: Array, tables: Array
) -> None:
    plan = Plan(*fields)
    tile, channels, filters = Tile(*plan.tile), x.shape[3], dy.shape[3]
    (rows, columns), sum_plane = tile.terms, CHANNEL_BLOCK * plan.width + CACHE_LINE_FLOATS
    inputs = get_pointer(scratch, get_thread_index(worker_slot) * scratch.shape[1])
    gradients = get_pointer(inputs, -(-channels // plan.pitch) * rows * columns * plan.input_plane)
    sums = get_pointer(gradients, rows * columns * plan.output_plane)
    depth = get_pointer(tables, get_thread_index(worker_slot) * tables.shape[1])
    input_rows, sum_rows = get_pointer(depth, plan.block), get_pointer(depth, plan.block + CHANNEL_BLOCK)
    blocks = -(-plan.tile_count // plan.block)
    for job in parallel_range(worker_slot, plan.partitions * -(-filters // plan.filters_per_job)):
        partition, first_filter = job % plan.partitions, job // plan.partitions * plan.filters_per_job
        fill_range(depth, plan.block, plan.pitch)
        fill_range(input_rows, CHANNEL_BLOCK, np.int64(1))
        fill_range(sum_rows, CHANNEL_BLOCK, plan.width)
        first_block = blocks * partition // plan.partitions
        for block in range(first_block, blocks * (partition + 1) // plan.partitions):
            first = block * plan.block
            count = min(plan.block, plan.tile_count - first)
            transform_inputs(plan, x, first, count, inputs)
            for k in range(first_filter, min(first_filter + plan.filters_per_job, filters), plan.width):
                width = min(plan.width, filters - k)
                for t in range(count):
                    image, row, column = locate_tile(plan, first + t)
                    corner = image, row * tile.size[0], column * tile.size[1], k
                    _prefetch_next_tile(tile, dy, corner, width)
                    start = get_pointer(gradients, t * plan.width)
                    target = start, columns * plan.output_plane, plan.output_plane
                    transform_pixels(OUTPUT_GRADIENT, tile.filterings, dy, corner, target, width)
                for c in range(0, channels, CHANNEL_BLOCK):
                    channel_count = min(CHANNEL_BLOCK, channels - c)
                    start = get_pointer(inputs, c // CHANNEL_BLOCK * rows * columns * plan.input_plane)
                    a = start, input_rows, channel_count, depth, count
                    _multiply_planes(plan, a, gradients, (sums, sum_rows, width + -width % LANES), sum_plane)
                    terms = sums, tile.filter_terms[1] * sum_plane, sum_plane
                    region = c, channel_count, k, width
                    _write_taps(plan, terms, partials[partition], region, block > first_block)


@inline_kernel
def _prefetch_next_tile(tile: Tile, dy: Array, corner: Any, width: int) -> None:
    """Prefetch `width` filters of the tile to the right of `corner`, which is as in `transform_pixels`."""
    (_, rows, columns, filters), (image, top, left, first_filter) = dy.shape, corner
    for row in range(top, top + tile.size[0]):
        first_pixel = (image * rows + row) * columns + left + tile.size[1]
        for pixel in range(first_pixel, first_pixel + tile.size[1]):
            prefetch(dy, pixel * filters + first_filter)
            prefetch(dy, pixel * filters + first_filter + width - 1)


@inline_kernel
def _multiply_planes(plan: Plan, a: Any, gradients: Any, out: Any, sum_plane: int) -> None:
    """Reduce each plane over its tiles. `a` and `out` are as in `multiply_panel`, for plane 0."""
    (inputs, input_rows, channel_count, depth, count), (sums, sum_rows, width) = a, out
    tile = Tile(*plan.tile)
    for row in range(tile.terms[0]):
        for column in range(tile.terms[1]):
            target = get_pointer(sums, get_filter_plane(tile, row, column) * sum_plane)
            is_shared = (row >= tile.filter_terms[0]) | (column >= tile.filter_terms[1])
            next_inputs = get_pointer(inputs, plan.input_plane)
            multiply_panel(
                (inputs, input_rows, channel_count, depth, count),
                (gradients, plan.width),
                (target, sum_rows, width),
                (False, target, is_shared, target, NO_CLAMP),
                (next_inputs, plan.input_plane),
            )
            inputs, gradients = next_inputs, get_pointer(gradients, plan.output_plane)


@inline_kernel
def _write_taps(plan: Plan, sums: Any, dw: Array, region: Any, accumulates: bool) -> None:
    """Transform `sums` into a `region` of dw: its first channel and their count, and likewise its filters."""
    (height, kernel_width, channels, filters), (first_channel, channel_count, k, width) = dw.shape, region
    taps, run = allocate_on_stack(TILE_FLOATS, np.float32), RUN_FLOATS // plan.width
    for first in range(0, channel_count, run):
        count = min(run, channel_count - first)
        source = get_pointer(sums[0], first * plan.width), sums[1], sums[2]
        target = taps, kernel_width * RUN_FLOATS, np.int64(RUN_FLOATS)
        transform_tile(FILTER_GRADIENT, Tile(*plan.tile).filterings, source, target, count * plan.width)
        for tap in range(height * kernel_width):
            for c in range(count):
                offset = (tap * channels + first_channel + first + c) * filters + k
                for lane in range(0, width, LANES):
                    values = load(taps, tap * RUN_FLOATS + c * plan.width + lane)
                    prefetch(dw, offset + lane + plan.width)
                    if accumulates:
                        values += load(dw, offset + lane, width - lane)
                    store(dw, offset + lane, values, width - lane)
