"""The tiles that Winograd convolution supports, the estimated cost of each, and the partition into jobs."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from minicnn.checks import Pair
from minicnn.kernels.convolution.cook_toom import FILTER, INPUT, OUTPUT, Filtering
from minicnn.kernels.convolution.direct import CALL_CYCLES, ConvolutionGeometry
from minicnn.kernels.convolution.tile_transforms import FILTERINGS, RUN_FLOATS, SHAPES
from minicnn.kernels.gemm.microkernel import (
    CACHE_LINE_FLOATS,
    MICROKERNEL_ROWS,
    ceil_div,
    round_up,
    select_panel_width,
)
from minicnn.kernels.runtime.cpu import L2_FLOATS, LANES
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT

# The output tiles by filter size and stride. F(7, 3) on both axes would lose too much precision.
TILE_SHAPES = {
    (3, 1): [(2, 2), (4, 4), (5, 5), (6, 6), (7, 4), (7, 5)],
    (2, 1): [(4, 4), (5, 5)],
    (5, 1): [(4, 4)],
    (7, 1): [(2, 2)],
    (3, 2): [(3, 3), (4, 4), (7, 7)],
}
# The rounding error grows with the planes, and with the root of the channels. These keep it near 3e-5.
PRECISE_PLANES, MAX_LARGE_TILE_CHANNELS = 49, 512
CHANNEL_BLOCK = 48  # The weight gradient is transformed back for this many input channels at a time.
GROUP_FLOATS = 96  # About this many filters are multiplied by a plane of inputs while it is in the L1 cache.
CACHED_WEIGHTS = (
    8 * L2_FLOATS
)  # Transformed filters beyond this count come from main memory, not from the L3 cache.


class Tile(NamedTuple):
    """A vertical and a horizontal filtering. Each field is a pair, with a value for each."""

    filterings: Pair  # Indices into FILTERINGS.
    step: Pair  # The distance between tiles in x.
    size: Pair  # The pixels of y.
    terms: Pair
    filter_terms: Pair


class Plan(NamedTuple):
    """The padding, the partition into jobs, and the scratch strides in floats."""

    tile: tuple[Pair, ...]  # A Tile. Numba takes a microsecond to type a named tuple.
    top: int
    left: int
    tile_rows: int  # per image
    tile_columns: int
    tile_count: int
    block: int  # tiles per block
    partitions: int  # jobs along the tile axis
    width: int  # filters in a panel
    group: int  # filters that are transformed back together
    filters_per_job: int
    pitch: int  # The stride between transformed tiles. Further channels go in further sets of planes.
    input_plane: int
    output_plane: int
    fused: int  # Whether each job transforms its filters, one panel and one set of channels at a time.


def _build_tile(filterings: list[Filtering]) -> Tile:
    indices = [FILTERINGS.index(filtering) for filtering in filterings]
    step = [m if transposed else m * stride for m, _, stride, transposed in filterings]
    counts = (SHAPES[indices, transform, 0].tolist() for transform in (OUTPUT, INPUT, FILTER))
    return Tile(*((vertical, horizontal) for vertical, horizontal in (indices, step, *counts)))


@cache
def list_tiles(kernel_size: Pair, stride: Pair) -> list[Tile]:
    """Return the tiles that support these filters, if any."""
    is_square = kernel_size[0] == kernel_size[1] and stride[0] == stride[1]
    shapes = TILE_SHAPES.get((kernel_size[0], stride[0]), []) if is_square else []
    return [_build_tile([Filtering(m, kernel_size[0], stride[0]) for m in shape]) for shape in shapes]


@cache
def transpose_tile(tile: Tile) -> Tile:
    """Return the tile for the input gradient of a convolution with a stride of 2 and a padding of 1."""
    return _build_tile([FILTERINGS[index]._replace(transposed=True) for index in tile.filterings])


def _count_tiles(geometry: ConvolutionGeometry, tile: Tile) -> tuple[int, int, int]:
    """Return the rows and columns of tiles in an image, and the tiles in the batch."""
    rows, columns = ceil_div(geometry.y[1], tile.size[0]), ceil_div(geometry.y[2], tile.size[1])
    return rows, columns, geometry.y[0] * rows * columns


def estimate_cycles(geometry: ConvolutionGeometry, tile: Tile, frozen: bool) -> float:
    """Estimate the clock cycles of one pass, on the scale of `direct.estimate_cycles`."""
    (_, _, channels, filters), tile_count = geometry.weight, _count_tiles(geometry, tile)[2]
    if math.prod(tile.filter_terms) > PRECISE_PLANES and max(channels, filters) > MAX_LARGE_TILE_CHANNELS:
        return math.inf
    planes = math.prod(tile.terms)
    products = (channels + 4) * select_panel_width(tile_count, filters)[1]
    vectors = tile_count * (ceil_div(channels, LANES) + ceil_div(filters, LANES))
    # A longer transform costs more per term, but with a stride most terms are plain copies.
    arithmetic = planes * (products + vectors * (3 + 0.4 * sum(tile.terms) / math.prod(geometry.stride)))
    weight_count = math.prod(tile.filter_terms) * channels * filters
    is_cached = weight_count < CACHED_WEIGHTS
    if frozen:  # Reading the transformed filters overlaps with the arithmetic.
        return max(arithmetic, weight_count * (0.25 if is_cached else 1)) + 0.1 * weight_count + CALL_CYCLES
    return arithmetic + weight_count * (0.5 if is_cached else 2) + 2 * CALL_CYCLES


@lru_cache(maxsize=1024)
def build_plan(geometry: ConvolutionGeometry, tile: Tile, gradient: bool, frozen: bool = False) -> Plan:
    """Plan the forward pass or, with `gradient`, the weight gradient. `frozen` means prepacked weights."""
    (_, _, channels, filters), planes = geometry.weight, math.prod(tile.terms)
    tile_rows, tile_columns, tile_count = _count_tiles(geometry, tile)
    # With few tiles, partitioning the filters among the threads beats having each thread read them all.
    filter_jobs = THREAD_COUNT if tile_count < 2 * filters else 1
    gemm_rows = min(channels, CHANNEL_BLOCK) if gradient else tile_count
    width = select_panel_width(gemm_rows, filters, filter_jobs)[0]
    height, panels = MICROKERNEL_ROWS[width // LANES], ceil_div(filters, width)
    filter_jobs = min(panels, filter_jobs)
    filters_per_job = ceil_div(panels, filter_jobs) * width
    fused = not (gradient or frozen) and tile_count < min(channels, filters)
    group = width if gradient or fused else min(filters_per_job, round_up(GROUP_FLOATS, width))
    pitch = round_up(channels, LANES)
    pitch += CACHE_LINE_FLOATS if pitch % 128 == 0 else 0  # Avoids cache set conflicts between rows.
    if gradient or fused:  # Each GEMM then reads contiguous memory.
        pitch = min(pitch, CHANNEL_BLOCK if gradient else RUN_FLOATS)
    # Each block reads all the weights once (or adds to all of them), so it must not be too small.
    cached_tiles = L2_FLOATS // (planes * (channels + group))
    weight_count = math.prod(tile.filter_terms) * channels * filters
    min_tiles = 3 * LANES if weight_count < 4 * CACHED_WEIGHTS else 6 * LANES
    block = max(cached_tiles, 128 if gradient or fused else min_tiles)
    threads_per_filter_job = ceil_div(THREAD_COUNT, filter_jobs)
    blocks = round_up(ceil_div(tile_count, block), threads_per_filter_job)
    block = round_up(ceil_div(tile_count, blocks), 1 if gradient else height)
    blocks = ceil_div(tile_count, block)
    partitions = (
        min(blocks, threads_per_filter_job * (1 if tile_count < 8 * channels else 4)) if gradient else blocks
    )
    tiling = tuple(tile), *geometry.padding, tile_rows, tile_columns, tile_count
    plane_strides = block * pitch + CACHE_LINE_FLOATS, block * group + CACHE_LINE_FLOATS
    return Plan(*tiling, block, partitions, width, group, filters_per_job, pitch, *plane_strides, int(fused))
