"""A convolution and its gradients, each by the algorithm that a cost model selects for its geometry.

The candidates are implicit GEMM (`direct`), Winograd with each supported tile (`winograd`) and, for the
weight gradient before max pooling, `sparse`. The model estimates clock cycles from the shapes. It uses no
run-time timing, so the selection, and with it the rounding error, is reproducible.
"""

import math
from functools import lru_cache
from typing import Any

from minicnn.checks import Array, Shape
from minicnn.kernels.convolution import direct, sparse, winograd, winograd_gradient, winograd_plan
from minicnn.kernels.convolution.direct import ConvolutionGeometry, compute_geometry
from minicnn.kernels.convolution.winograd_plan import Tile, list_tiles, transpose_tile
from minicnn.kernels.copying import transpose
from minicnn.kernels.elementwise import EMPTY_ARRAY, NO_CLAMP
from minicnn.kernels.gemm.matmul import matmul
from minicnn.kernels.pooling import PoolingWindow

DIRECT = None


def _estimate_costs(geometry: ConvolutionGeometry, frozen: bool) -> dict[Tile | None, float]:
    tiles = list_tiles((geometry.weight[0], geometry.weight[1]), geometry.stride)
    costs = {DIRECT: direct.estimate_cycles(geometry, direct.select_group_size(geometry))}
    return costs | {tile: winograd_plan.estimate_cycles(geometry, tile, frozen) for tile in tiles}


@lru_cache(maxsize=1024)
def select_tile(geometry: ConvolutionGeometry, frozen: bool = False) -> Tile | None:
    """Return the fastest Winograd tile, or DIRECT. `frozen` means prepacked weights."""
    costs = _estimate_costs(geometry, frozen)
    return min(costs, key=costs.__getitem__)


@lru_cache(maxsize=1024)
def is_sparse_faster(
    geometry: ConvolutionGeometry, window: PoolingWindow, pooled: Shape, needs_dx: bool
) -> bool:
    """Return whether `sparse.compute_gradients` is estimated to be fastest before this max pooling."""
    # Only dense algorithms and dx need the unpooled dy.
    unpooling_cycles = 0 if needs_dx else math.prod(geometry.y)
    return (
        sparse.estimate_cycles(geometry, window, pooled)
        < min(_estimate_costs(geometry, False).values()) + unpooling_cycles
    )


def convolve(
    geometry: ConvolutionGeometry,
    x: Array,
    weight: Array,
    bias: Array = EMPTY_ARRAY,
    residual: Array = EMPTY_ARRAY,
    clamp_min: float = NO_CLAMP,
    packed_weights: dict[object, Any] | None = None,
) -> Array:
    """Return max(convolution + bias + residual, clamp_min).

    `packed_weights` is a dictionary that caches the packed form of constant weights, or None if they change.
    """
    if tile := select_tile(geometry, packed_weights is not None):
        return winograd.convolve(geometry, tile, x, weight, bias, residual, clamp_min, packed_weights)
    return direct.convolve(geometry, x, weight, bias, residual, clamp_min, packed_weights)


def compute_weight_gradient(geometry: ConvolutionGeometry, x: Array, dy: Array, dw: Array) -> None:
    """Overwrite `dw` with the weight gradient."""
    if tile := select_tile(geometry):
        winograd_gradient.compute_weight_gradient(geometry, tile, x, dy, dw)
    else:
        direct.compute_weight_gradient(geometry, x, dy, dw)


def compute_input_gradient(geometry: ConvolutionGeometry, dy: Array, weight: Array) -> Array:
    """Return dx, which is the convolution of dy with the spatially flipped and transposed filters."""
    height, width, channels, filters = geometry.weight
    pixels = dy.size // filters
    if (height, width, *geometry.stride, *geometry.padding) == (1, 1, 1, 1, 0, 0) and 2 * pixels < channels:
        # A linear layer has far more weights than activations, so transpose the activations instead.
        dx = matmul(weight.reshape(channels, filters), transpose(dy.reshape(1, pixels, filters))[0])
        return transpose(dx[None]).reshape(geometry.x)
    flipped = transpose(weight.reshape(-1, channels, filters), reverse=True).reshape(
        height, width, filters, -1
    )
    if geometry.stride != (1, 1):
        if geometry.padding == (1, 1) and (tile := select_tile(geometry)):
            # The transposed tile accounts for the stride and the padding.
            swapped = geometry._replace(x=geometry.y, weight=flipped.shape, padding=(0, 0), y=geometry.x)
            operands = dy, flipped, EMPTY_ARRAY, EMPTY_ARRAY, NO_CLAMP, None
            return winograd.convolve(swapped, transpose_tile(tile), *operands)
        return direct.compute_strided_input_gradient(geometry, dy, flipped)
    padding = height - 1 - geometry.padding[0], width - 1 - geometry.padding[1]
    return convolve(compute_geometry(dy.shape, flipped.shape, (1, 1), padding), dy, flipped)
