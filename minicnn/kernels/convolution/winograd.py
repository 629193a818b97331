"""Winograd convolution, for square filters with a stride of 1, and for 3 × 3 filters with a stride of 2.

The output is partitioned into tiles. With the matrices of `cook_toom.py`:

    1. Transform each filter and each input tile into a grid of terms per channel.
    2. For each position in that grid, called a plane, run one GEMM: (tiles, C) @ (C, K).
    3. Transform each tile's products back into pixels, add the bias and the residual, and clamp.

A 4 × 4 tile of a 3 × 3 filter thus needs 36 multiplications where the direct algorithm needs 144. A job takes
one block of tiles through all three steps, so the intermediate values stay in the cache.

With few tiles and many filters, writing the transformed filters to memory would take as long as the GEMMs.
A fused plan instead transforms each block of filters into the cache, just before it is multiplied.

Reference:
    Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

import math
from typing import Any

import numpy as np

from minicnn.checks import Array
from minicnn.kernels.convolution.cook_toom import INPUT, OUTPUT
from minicnn.kernels.convolution.direct import ConvolutionGeometry
from minicnn.kernels.convolution.tile_transforms import (
    RUN_FLOATS,
    TILE_FLOATS,
    transform_pixels,
    transform_tile,
)
from minicnn.kernels.convolution.winograd_filters import (
    compute_panel_shape,
    pack_filters,
    transform_filter_block,
)
from minicnn.kernels.convolution.winograd_plan import Plan, Tile, build_plan
from minicnn.kernels.copying import reverse_lanes
from minicnn.kernels.elementwise import NO_CLAMP
from minicnn.kernels.gemm.microkernel import ceil_div, multiply_panel
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import allocate_on_stack, get_pointer, load, maximum, prefetch, splat, store
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT, get_thread_index, parallel, parallel_range


def convolve(
    geometry: ConvolutionGeometry,
    tile: Tile,
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    clamp_min: float,
    packed_weights: dict[object, Any] | None,
) -> Array:
    """Return max(convolution + bias + residual, clamp_min), with arguments as in `selection.convolve`."""
    channels, plan = geometry.x[3], build_plan(geometry, tile, False, frozen=packed_weights is not None)
    if plan.fused:
        transformed = workspace.empty((THREAD_COUNT, *compute_panel_shape(tile, plan.pitch, plan.width)))
    else:
        transformed = pack_filters(tile, weight, plan.width, packed_weights)
    inputs = ceil_div(channels, plan.pitch) * plan.input_plane
    scratch = workspace.empty((THREAD_COUNT, math.prod(tile.terms) * (inputs + plan.output_plane)))
    tables, y = np.empty((THREAD_COUNT, 2 * plan.block + channels + 8), np.int64), workspace.empty(geometry.y)
    taps = weight if plan.fused else None  # With None, Numba does not compile the fused transform.
    _convolve(tuple(plan), x, taps, transformed, y, bias, residual.ravel(), clamp_min, scratch, tables)
    return y


@inline_kernel
def fill_range(table: Any, count: int, stride: int) -> None:
    for index in range(count):
        table[index] = index * stride


@inline_kernel
def locate_tile(plan: Plan, tile_index: int) -> tuple[int, int, int]:
    """Return a tile's image index, and its row and column among that image's tiles."""
    row = tile_index // plan.tile_columns
    return row // plan.tile_rows, row % plan.tile_rows, tile_index % plan.tile_columns


@inline_kernel
def get_filter_plane(tile: Tile, row: int, column: int) -> int:
    """The plane of the filter terms that a plane of input terms uses. With a stride of 2, some share one."""
    rows, columns = tile.filter_terms
    return min(row, rows - 1) * columns + min(column, columns - 1)


@inline_kernel
def transform_inputs(plan: Plan, x: Array, first: int, count: int, inputs: Any) -> None:
    """Transform `count` tiles of x, from tile `first`, into `inputs` (channel set, plane, tile, channel)."""
    tile, channels, run = Tile(*plan.tile), x.shape[3], min(plan.pitch, RUN_FLOATS)
    row_stride = tile.terms[1] * plan.input_plane
    run_stride = run if plan.pitch >= channels else tile.terms[0] * row_stride
    for t in range(count):
        image, row, column = locate_tile(plan, first + t)
        top, left, offset = row * tile.step[0] - plan.top, column * tile.step[1] - plan.left, t * plan.pitch
        for c in range(0, channels, run):
            target = get_pointer(inputs, offset), row_stride, plan.input_plane
            transform_pixels(INPUT, tile.filterings, x, (image, top, left, c), target, min(run, channels - c))
            offset += run_stride


@parallel
def _convolve(
    worker_slot: int,
    fields: Any,
    x: Array,
    taps: Array | None,
    transformed: Array,
    y: Array,
    bias: Array,
    residual: Array,
    clamp_min: float,
    scratch: Array,
    tables: Array,
) -> None:
    plan, thread = Plan(*fields), get_thread_index(worker_slot)
    tile, channels, filters = Tile(*plan.tile), x.shape[3], y.shape[3]
    products = get_pointer(scratch, thread * scratch.shape[1])
    planes = tile.terms[0] * tile.terms[1]
    inputs = get_pointer(products, planes * plan.output_plane)
    input_rows = get_pointer(tables, thread * tables.shape[1])
    product_rows, depth = get_pointer(input_rows, plan.block), get_pointer(input_rows, 2 * plan.block)
    for job in parallel_range(worker_slot, plan.partitions * -(-filters // plan.filters_per_job)):
        first = job % plan.partitions * plan.block
        count = min(plan.block, plan.tile_count - first)
        transform_inputs(plan, x, first, count, inputs)
        fill_range(input_rows, count, plan.pitch)
        fill_range(product_rows, count, plan.group)
        fill_range(depth, channels, np.int64(1))
        first_filter = job // plan.partitions * plan.filters_per_job
        end_filter = min(first_filter + plan.filters_per_job, filters)
        for group_start in range(first_filter, end_filter, plan.group):
            size = min(plan.group, end_filter - group_start)
            panel = thread if plan.fused else group_start // plan.width
            for c in range(0, channels, plan.pitch):  # Only a fused plan has several sets of channels.
                channel_count = min(plan.pitch, channels - c)
                if taps is not None:
                    region = c, channel_count, group_start, plan.width
                    transform_filter_block(tile.filterings, taps, region, transformed, (panel, 0))
                start = get_pointer(inputs, c // plan.pitch * planes * plan.input_plane)
                a = start, input_rows, count, depth, channel_count
                _multiply_planes(plan, a, (transformed, panel), (products, product_rows, size), c > 0)
            for t in range(count):
                for k in range(0, size, RUN_FLOATS):
                    start = get_pointer(products, t * plan.group + k)
                    terms = start, tile.terms[1] * plan.output_plane, plan.output_plane
                    run = group_start + k, min(RUN_FLOATS, size - k)
                    _write_outputs(plan, terms, first + t, run, y, (bias, residual, clamp_min))


@inline_kernel
def _multiply_planes(plan: Plan, a: Any, b: Any, out: Any, accumulates: bool) -> None:
    """Multiply each plane of inputs by its filters.

    `a` and `out` are as in `multiply_panel`, for plane 0. `b` is the transformed filters and a panel's index.
    """
    (inputs, input_rows, count, depth, channels), (products, product_rows, size) = a, out
    transformed, first_panel = b
    tile, (_, filter_rows, filter_columns, weight_plane) = Tile(*plan.tile), transformed.shape
    for row in range(tile.terms[0]):
        for column in range(tile.terms[1]):
            filter_plane = first_panel * filter_rows * filter_columns + get_filter_plane(tile, row, column)
            for k in range(0, size, plan.width):
                panel = get_pointer(transformed, filter_plane * weight_plane)
                target = get_pointer(products, k)
                prefetched = get_pointer(panel, weight_plane), channels * plan.width
                if plan.fused:  # The filters are in the cache already.
                    prefetched = get_pointer(inputs, plan.input_plane), plan.input_plane
                multiply_panel(
                    (inputs, input_rows, count, depth, channels),
                    (panel, plan.width),
                    (target, product_rows, min(plan.width, size - k + -size % LANES)),
                    (False, target, accumulates, target, NO_CLAMP),
                    prefetched,
                )
                filter_plane += filter_rows * filter_columns
            inputs, products = get_pointer(inputs, plan.input_plane), get_pointer(products, plan.output_plane)


@inline_kernel
def _write_outputs(plan: Plan, products: Any, tile_index: int, run: Any, y: Array, epilogue: Any) -> None:
    """Transform a tile's `products` into y, for a `run` of filters: its first index and its length."""
    tile, (_, rows, columns, filters) = Tile(*plan.tile), y.shape
    (first_filter, size), (bias, residual, clamp_min) = run, epilogue
    pixels, (image, row, column) = allocate_on_stack(TILE_FLOATS, np.float32), locate_tile(plan, tile_index)
    top, left, row_stride = row * tile.size[0], column * tile.size[1], tile.size[1] * RUN_FLOATS
    transform_tile(OUTPUT, tile.filterings, products, (pixels, row_stride, np.int64(RUN_FLOATS)), size)
    row_size = min(tile.size[1], columns - left) * filters
    for i in range(min(tile.size[0], rows - top)):
        start = ((image * rows + top + i) * columns + left) * filters + first_filter
        # With all filters in the run, a pixel's last vector spills into the next pixel, which saves a partial
        # store. The lanes run backwards, so that pixel's own values follow.
        for lane in reverse_lanes(size):
            bias_values = load(bias, first_filter + lane, size - lane) if bias.size else splat(0)
            element = i * row_stride + lane
            for offset in range(start + lane, start + row_size, filters):
                count = start + row_size - offset if size == filters else size - lane
                values, element = load(pixels, element) + bias_values, element + RUN_FLOATS
                prefetch(y, offset + row_size)
                if residual.size:
                    prefetch(residual, offset + row_size)
                    values += load(residual, offset, count)
                store(y, offset, maximum(values, clamp_min), count)
