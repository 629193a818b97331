"""Affine warps by inverse mapping and bilinear interpolation, with antialiasing.

Each output pixel is mapped into the source by a 2×3 matrix and sampled there. To reduce an image, `warp`
first applies a box filter over blocks of pixels, which leaves a scale below 2. A nonzero `spread` then
averages four samples at (±spread_x, ±spread_y), which is 2×2 supersampling.

Both kernels first convert their source region to a planar float32 patch that fits the cache, using contiguous
vector loads. The expensive gathers thus read one channel of one dtype, and fetch two adjacent pixels per
load.

The NumPy references are `warping.warp_reference` and `augmentation.jitter_colour_reference`.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from minicnn.images import LUMA
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import (
    FLOAT_VECTOR,
    INT32,
    INT_VECTOR,
    emit_address,
    emit_shuffle,
    floor,
    gather,
    get_lane_indices,
    load,
    maximum,
    minimum,
    splat,
    store,
    vector_type,
)
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT, get_thread_index, parallel, parallel_range

TILE_SIZE = 48  # One job computes a square tile of this size in one crop.
# The scale is below 2, and a tile rotated by 45° spans √2 times its side. The margin covers the spread, the
# bilinear neighbours and the last partial vector.
PATCH_SIZE = math.ceil(2 * math.sqrt(2) * TILE_SIZE) + 8 + LANES
MAX_PLANE_PIXELS = 2**24  # Offsets into a patch are float32, and must be exact.
RED, GREEN, BLUE = LUMA


def warp(
    image: np.ndarray, blocks: np.ndarray, matrices: np.ndarray, spreads: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Return crops (N, *size, C) of a uint8 or float32 image (H, W, C).

    Each crop has a box filter size (x, y) in `blocks`, a matrix from its pixels to the filtered image in
    `matrices`, and a supersampling offset (x, y) in `spreads`.
    """
    _, width, channels = image.shape
    # One compilation serves both dtypes, of which the other array is empty, and read-only images too.
    pixels = [np.require(image if image.dtype == dtype else [], dtype, ["C", "A"]).ravel() for dtype in "Bf"]
    pixels[0].flags.writeable = pixels[1].flags.writeable = False
    planes = np.empty((len(matrices), channels, *size), np.float32)
    sums = np.empty((THREAD_COUNT, 2 * width * channels + LANES), np.float32)
    patches = np.zeros((THREAD_COUNT, channels, PATCH_SIZE, PATCH_SIZE), np.float32)
    geometry = map(np.ascontiguousarray, (blocks, matrices, spreads))
    _warp((image.shape, *pixels), *geometry, sums, patches, planes)
    return _interleave_channels(planes)


def jitter_colour_and_warp(
    sources: np.ndarray,
    indices: np.ndarray,
    colour_factors: np.ndarray,
    matrices: np.ndarray,
    spreads: np.ndarray,
    shape: tuple[int, int, int],
) -> np.ndarray:
    """A batch (len(indices), *shape) from uint8 sources (N, C, H, W).

    Each source has a row in `colour_factors` (brightness, saturation), in `matrices` and in `spreads`.
    """
    planes = np.empty((len(indices), shape[2], *shape[:2]), np.float32)
    patches = np.empty((THREAD_COUNT, shape[2], sources[0, 0].size + 2 * LANES), np.float32)
    _jitter_colour_and_warp(sources, indices, colour_factors, matrices, spreads, patches, planes)
    return _interleave_channels(planes)


def _interleave_channels(planes: np.ndarray) -> np.ndarray:
    """Convert (N, C, H, W) to (N, H, W, C). A copy per channel keeps NumPy's inner loop long."""
    return planes[:, 0, :, :, None] if planes.shape[1] == 1 else np.stack([*planes.swapaxes(0, 1)], axis=-1)


@intrinsic
def _gather_pairs(_: Any, memory: Any, offsets: Any) -> Any:
    """Gather memory[offsets] and memory[offsets + 1], with one 64-bit load per lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = emit_address(context, builder, memory, args[0], INT32(0))
        indices = builder.fptosi(args[1], INT_VECTOR)
        pairs = ir.VectorType(ir.DoubleType(), LANES)(None)
        for lane in map(INT32, range(LANES)):
            address = builder.gep(start, [builder.extract_element(indices, lane)])
            pair = builder.load(builder.bitcast(address, ir.DoubleType().as_pointer()), align=4)
            pairs = builder.insert_element(pairs, pair, lane)
        floats = builder.bitcast(pairs, ir.VectorType(FLOAT_VECTOR.element, 2 * LANES))
        halves = [
            emit_shuffle(builder, floats, floats, list(range(offset, 2 * LANES, 2))) for offset in (0, 1)
        ]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(vector_type, 2)(memory, vector_type), emit


@inline_kernel
def _sample_bilinear(patch: Any, extent: Any, x: Any, y: Any) -> Any:
    # The element after the end of a row is read with weight 0, so it must be finite.
    rows, columns, stride = extent
    x, y = minimum(maximum(x, 0), columns - 1), minimum(maximum(y, 0), rows - 1)
    left, top = floor(x), floor(y)
    upper, upper_right = _gather_pairs(patch, top * stride + left)
    lower, lower_right = _gather_pairs(patch, minimum(top + 1, rows - 1) * stride + left)
    upper += (x - left) * (upper_right - upper)
    lower += (x - left) * (lower_right - lower)
    return upper + (y - top) * (lower - upper)


@inline_kernel
def _sample_tile(
    patch: Any, extent: Any, matrix: Any, origin: Any, spread: Any, plane: Any, tile: Any
) -> None:
    """Fill a tile (top, left, rows, columns) of `plane`, whose first pixel lies at `origin` in the patch."""
    top, left, rows, columns = tile
    for row in range(rows):
        for column in range(0, columns, LANES):
            column_indices = get_lane_indices() + column
            x = column_indices * matrix[0, 0] + (row * matrix[0, 1] + origin[0])
            y = column_indices * matrix[1, 0] + (row * matrix[1, 1] + origin[1])
            if spread[0] == 0 and spread[1] == 0:
                values = _sample_bilinear(patch, extent, x, y)
            else:
                values = splat(0)
                for corner in range(4):
                    offset_x, offset_y = (corner % 2 * 2 - 1) * spread[0], (corner // 2 * 2 - 1) * spread[1]
                    values += 0.25 * _sample_bilinear(patch, extent, x + offset_x, y + offset_y)
            store(plane, (top + row) * plane.shape[1] + left + column, values, columns - column)


@inline_kernel
def _compute_footprint(matrix_row: Any, spread: float, tile: Any, block_count: int) -> tuple[int, int, float]:
    """Along one axis, return the first block that a tile reads, the block count, and the tile's origin."""
    top, left, rows, columns = tile
    start = matrix_row[0] * left + matrix_row[1] * top + matrix_row[2]
    span_x, span_y = matrix_row[0] * (columns - 1), matrix_row[1] * (rows - 1)
    first = int(min(max(start + min(span_x, 0) + min(span_y, 0) - spread, 0), block_count - 1))
    last = int(min(max(start + max(span_x, 0) + max(span_y, 0) + spread + 1, 0), block_count - 1))
    return first, last - first + 1, start - first


@inline_kernel
def _average_blocks(image: Any, block: Any, region: Any, sums: Any, patch: Any) -> None:
    """Fill `patch` (C, PATCH, PATCH) with the means of a region (top, left, rows, columns) of blocks."""
    (height, width, channels), uint8_pixels, float_pixels = image
    top, left, rows, columns = region
    pitch = block[0] * channels
    valid_count = min(columns * pitch, width * channels - left * pitch)
    weight = (1 / 255 if uint8_pixels.size else 1.0) / (block[0] * block[1])
    for row in range(rows):
        for offset in range(0, valid_count, LANES):  # Sum vertically first, which needs no gather.
            total = splat(0)
            for y in range((top + row) * block[1], (top + row + 1) * block[1]):
                start = min(y, height - 1) * width * channels + left * pitch + offset
                if uint8_pixels.size:
                    total += load(uint8_pixels, start, valid_count - offset)
                else:
                    total += load(float_pixels, start, valid_count - offset)
            if pitch == 1:
                store(patch, row * PATCH_SIZE + offset, total * weight)
            else:
                store(sums, offset, total * weight)
        if pitch == 1:
            continue
        for offset in range(valid_count, columns * pitch):
            sums[offset] = sums[offset - channels]
        for channel in range(channels):
            for column in range(0, columns, LANES):
                offsets, total = minimum(get_lane_indices() + column, columns - 1) * pitch, splat(0)
                for offset in range(channel, pitch, channels):
                    total += gather(sums, offset, offsets)
                store(patch, (channel * PATCH_SIZE + row) * PATCH_SIZE + column, total)


@parallel
def _warp(
    worker_slot: int,
    image: Any,
    blocks: Any,
    matrices: Any,
    spreads: Any,
    sums: Any,
    patches: Any,
    out: Any,
) -> None:
    count, channels, height, width = out.shape
    image_height, image_width, _ = image[0]
    tile_rows, tile_columns = -(-height // TILE_SIZE), -(-width // TILE_SIZE)
    for job in parallel_range(worker_slot, count * tile_rows * tile_columns):
        n, y, x = (
            job // (tile_rows * tile_columns),
            job // tile_columns % tile_rows * TILE_SIZE,
            job % tile_columns * TILE_SIZE,
        )
        tile = y, x, min(TILE_SIZE, height - y), min(TILE_SIZE, width - x)
        block, matrix, spread, patch = (
            blocks[n],
            matrices[n],
            spreads[n],
            patches[get_thread_index(worker_slot)],
        )
        left, columns, start_x = _compute_footprint(matrix[0], spread[0], tile, -(-image_width // block[0]))
        top, rows, start_y = _compute_footprint(matrix[1], spread[1], tile, -(-image_height // block[1]))
        _average_blocks(image, block, (top, left, rows, columns), sums[get_thread_index(worker_slot)], patch)
        for c in range(channels):
            _sample_tile(
                patch[c], (rows, columns, PATCH_SIZE), matrix, (start_x, start_y), spread, out[n, c], tile
            )


@inline_kernel
def _adjust_brightness(source: Any, channel: int, offset: int, brightness: float) -> Any:
    area = source.shape[1] * source.shape[2]
    return minimum(load(source, channel * area + offset, area - offset) * (brightness / 255), 1)


@inline_kernel
def _adjust_saturation(values: Any, grey: Any, saturation: float) -> Any:
    return minimum(maximum(grey + saturation * (values - grey), 0), 1)


@inline_kernel
def _jitter_colour(source: Any, brightness: float, saturation: float, patch: Any) -> None:
    """Fill `patch` (1 or 3, more than H * W) from `source` (1 or 3, H, W), and end it with a zero."""
    for offset in range(0, source.shape[1] * source.shape[2] + 1, LANES):
        red = _adjust_brightness(source, 0, offset, brightness)
        if len(source) == 1:
            store(patch, offset, red)
            continue
        green, blue = (
            _adjust_brightness(source, 1, offset, brightness),
            _adjust_brightness(source, 2, offset, brightness),
        )
        grey = RED * red + GREEN * green + BLUE * blue
        red, green = _adjust_saturation(red, grey, saturation), _adjust_saturation(green, grey, saturation)
        blue = _adjust_saturation(blue, grey, saturation)
        if len(patch) == 1:
            store(patch, offset, RED * red + GREEN * green + BLUE * blue)
        else:
            store(patch[0], offset, red)
            store(patch[1], offset, green)
            store(patch[2], offset, blue)


@parallel
def _jitter_colour_and_warp(
    worker_slot: int,
    sources: Any,
    indices: Any,
    colour_factors: Any,
    matrices: Any,
    spreads: Any,
    patches: Any,
    out: Any,
) -> None:
    count, channels, height, width = out.shape
    extent = sources.shape[2], sources.shape[3], sources.shape[3]
    for job in parallel_range(worker_slot, count):
        n, patch = indices[job], patches[get_thread_index(worker_slot)]
        _jitter_colour(sources[n], colour_factors[n, 0], colour_factors[n, 1], patch)
        origin = matrices[n, 0, 2], matrices[n, 1, 2]
        for c in range(channels):
            _sample_tile(
                patch[c], extent, matrices[n], origin, spreads[n], out[job, c], (0, 0, height, width)
            )
