"""Winograd's filter transform, into the panels that the GEMM reads.

The result has the axes (panel, plane row, plane column, channel × filter of the panel).
"""

from typing import Any, NamedTuple

import numpy as np

from minicnn.checks import Array, Shape
from minicnn.kernels.convolution.cook_toom import FILTER
from minicnn.kernels.convolution.tile_transforms import RUN_FLOATS, TILE_FLOATS, transform_tile
from minicnn.kernels.convolution.winograd_plan import Tile
from minicnn.kernels.gemm.microkernel import CACHE_LINE_FLOATS, ceil_div
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import subroutine
from minicnn.kernels.runtime.simd import allocate_on_stack, get_pointer, load, prefetch, store
from minicnn.kernels.runtime.thread_pool import parallel, parallel_range

CHANNELS_PER_JOB = 16
MAX_PACKINGS = 3  # A frozen layer keeps its transformed filters for this many tile shapes, the latest ones.


class _PackingKey(NamedTuple):
    tile: Tile
    width: int


def compute_panel_shape(tile: Tile, channels: int, width: int) -> Shape:
    return *tile.filter_terms, channels * width + CACHE_LINE_FLOATS


def pack_filters(tile: Tile, weight: Array, width: int, packed_weights: dict[object, Any] | None) -> Array:
    """Return all of `weight`, transformed into panels of `width` filters, and cached in `packed_weights`."""
    transformed = None if packed_weights is None else packed_weights.get(_PackingKey(tile, width))
    if transformed is None:
        allocate = workspace.empty if packed_weights is None else workspace.allocate_persistent
        _, _, channels, filters = weight.shape
        transformed = allocate((ceil_div(filters, width), *compute_panel_shape(tile, channels, width)))
        _transform_filters(tile.filterings, weight, width, transformed)
        if packed_weights is not None:
            keys = [key for key in list(packed_weights) if isinstance(key, _PackingKey)]
            for key in keys[: 1 - MAX_PACKINGS]:
                packed_weights.pop(key, None)
            packed_weights[_PackingKey(tile, width)] = transformed
    return transformed


@parallel
def _transform_filters(
    worker_slot: int, filterings: Any, weight: Array, width: int, transformed: Array
) -> None:
    _, _, channels, filters = weight.shape
    for job in parallel_range(worker_slot, -(-channels // CHANNELS_PER_JOB)):
        first = CHANNELS_PER_JOB * job
        for k in range(0, filters, width):
            region = first, min(CHANNELS_PER_JOB, channels - first), k, width
            transform_filter_block(filterings, weight, region, transformed, (k // width, first))


@subroutine
def transform_filter_block(
    filterings: Any, weight: Array, region: Any, transformed: Array, position: Any
) -> None:
    """Transform a `region` of `weight`: its first channel and their count, and likewise its filters.

    `position` is the panel and the channel of `transformed` at which the result starts.
    """
    (height, kernel_width, channels, filters), (_, rows, columns, plane) = weight.shape, transformed.shape
    (first_channel, channel_count, k, width), (panel, panel_channel) = region, position
    taps, run = allocate_on_stack(TILE_FLOATS, np.float32), RUN_FLOATS // width
    for first in range(0, channel_count, run):
        count = min(run, channel_count - first)
        for tap in range(height * kernel_width):
            for c in range(count):
                offset = (tap * channels + first_channel + first + c) * filters + k
                for lane in range(0, width, LANES):
                    prefetch(weight, offset + lane + run * filters)
                    values = load(weight, offset + lane, filters - k - lane)
                    store(taps, tap * RUN_FLOATS + c * width + lane, values)
        source = taps, kernel_width * RUN_FLOATS, np.int64(RUN_FLOATS)
        start = get_pointer(transformed, panel * rows * columns * plane + (panel_channel + first) * width)
        transform_tile(FILTER, filterings, source, (start, columns * plane, plane), count * width)
