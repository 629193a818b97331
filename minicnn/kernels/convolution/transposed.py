"""Transposed convolution, on the kernels of its adjoint: the ordinary convolution from y's shape to x's.

The forward pass of each is the input gradient of the other, and their weight gradients exchange x and dy.

The *sub-pixel* form is an alternative. On each axis,

    y[stride * q + r - padding] = sum over t of x[q - t] * weight[stride * t + r]

which is one convolution of stride 1 with a set of output channels for each phase r, and then a pixel
shuffle. It fills the vectors when there are few output channels. And it turns the usual 4×4 kernel of
stride 2 into a 2×2 kernel, to which Winograd's algorithm applies.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minicnn.checks import Array
from minicnn.kernels import batchnorm
from minicnn.kernels.convolution import direct, selection, winograd, winograd_gradient, winograd_plan
from minicnn.kernels.convolution.direct import ConvolutionGeometry, compute_geometry
from minicnn.kernels.convolution.winograd_plan import Tile, list_tiles
from minicnn.kernels.copying import pad_or_crop, transpose
from minicnn.kernels.elementwise import EMPTY_ARRAY, NO_CLAMP, add_and_clamp
from minicnn.kernels.gather import gather_pixels
from minicnn.kernels.gemm.microkernel import ceil_div
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES

SHUFFLE_CYCLES = 0.5  # For each value of y.


class _Plan(NamedTuple):
    adjoint: ConvolutionGeometry
    forward: ConvolutionGeometry  # The sub-pixel form: from x to the phases of y.
    backward: ConvolutionGeometry  # From the phases of dy to dx.
    forward_tile: Tile | None  # None where Winograd's algorithm is slower.
    backward_tile: Tile | None
    shuffle_tables: tuple[Array, Array]
    unshuffle_tables: tuple[Array, Array]


@lru_cache(maxsize=1024)
def _plan_subpixels(geometry: ConvolutionGeometry) -> _Plan:
    adjoint = compute_geometry(geometry.y, geometry.weight, geometry.stride, geometry.padding)
    (kernel_height, kernel_width, channels, in_channels), (stride_y, stride_x) = (
        geometry.weight,
        geometry.stride,
    )
    rows, columns = (np.arange(geometry.y[1 + axis]) + geometry.padding[axis] for axis in (0, 1))
    # `output_padding` can put the last output beyond the reach of the kernel, where zero taps must serve it.
    height = max(ceil_div(kernel_height, stride_y), int(rows[-1]) // stride_y + 2 - geometry.x[1])
    width = max(ceil_div(kernel_width, stride_x), int(columns[-1]) // stride_x + 2 - geometry.x[2])
    phase_channels, run = stride_y * stride_x * channels, stride_x * channels
    forward = compute_geometry(
        geometry.x, (height, width, in_channels, phase_channels), (1, 1), (height - 1, width - 1)
    )
    backward = compute_geometry(forward.y, (height, width, phase_channels, in_channels), (1, 1), (0, 0))
    _, phase_rows, phase_columns, _ = forward.y
    row_size = phase_columns * phase_channels
    shuffle_rows = rows // stride_y * row_size + rows % stride_y * run
    shuffle_columns = columns // stride_x * phase_channels + columns % stride_x * channels
    unshuffle_columns = np.add.outer(np.arange(phase_columns), np.arange(stride_y) * phase_columns) * run
    return _Plan(
        adjoint,
        forward,
        backward,
        _select_tile(forward, adjoint),
        _select_tile(backward, adjoint),
        (shuffle_rows, shuffle_columns[None]),
        (np.arange(phase_rows) * row_size, unshuffle_columns.reshape(1, -1)),
    )


def _select_tile(subpixel: ConvolutionGeometry, adjoint: ConvolutionGeometry) -> Tile | None:
    if (*adjoint.weight[:2], *adjoint.stride, *subpixel.weight[:2]) != (4, 4, 2, 2, 2, 2):
        return None
    costs: dict[Tile | None, float] = {
        tile: winograd_plan.estimate_cycles(subpixel, tile, False) + SHUFFLE_CYCLES * math.prod(adjoint.x)
        for tile in list_tiles((2, 2), (1, 1))
    }
    costs[None] = direct.estimate_cycles(adjoint, 1)
    return min(costs, key=costs.__getitem__)


def _split_phases(geometry: ConvolutionGeometry, plan: _Plan, weight: Array) -> Array:
    """Return the filters of `plan.backward`."""
    (height, width, _, _), (stride_y, stride_x) = plan.backward.weight, geometry.stride
    padded = pad_or_crop(
        weight.reshape(1, *weight.shape[:2], -1), (0, 0), (height * stride_y, width * stride_x)
    )
    return padded.reshape(height, stride_y, width, -1).swapaxes(1, 2).copy().reshape(plan.backward.weight)


def _unshuffle_pixels(geometry: ConvolutionGeometry, plan: _Plan, dy: Array) -> Array:
    (_, rows, columns, _), (stride_y, stride_x) = plan.backward.x, geometry.stride
    padded = pad_or_crop(dy, geometry.padding, (rows * stride_y, columns * stride_x))
    return gather_pixels(padded, *plan.unshuffle_tables, stride_x * dy.shape[3]).reshape(plan.backward.x)


def convolve(
    geometry: ConvolutionGeometry,
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    clamp_min: float,
    packed_weights: dict[object, Any] | None = None,
) -> Array:
    """Return max(transposed convolution + bias + residual, clamp_min)."""
    plan, channels = _plan_subpixels(geometry), geometry.y[3]
    is_narrow = channels < LANES and geometry.stride != (1, 1)
    if (is_narrow or plan.forward_tile) and not residual.size:
        phases = _split_phases(geometry, plan, weight)
        filters = transpose(phases.reshape(-1, *phases.shape[2:]), reverse=True).reshape(plan.forward.weight)
        operands = x, filters, np.tile(bias, plan.forward.y[3] // channels), EMPTY_ARRAY, clamp_min, None
        if plan.forward_tile:
            y = winograd.convolve(plan.forward, plan.forward_tile, *operands)
        else:
            y = selection.convolve(plan.forward, *operands)
        return gather_pixels(y, *plan.shuffle_tables, channels).reshape(geometry.y)
    y = selection.compute_input_gradient(plan.adjoint, x, weight)
    if bias.size:
        table = batchnorm.build_channel_table(np.zeros_like(bias), np.ones_like(bias), bias)
        return batchnorm.apply_batch_norm(y, table, residual, clamp_min)
    return add_and_clamp(y, residual, clamp_min) if residual.size or clamp_min != NO_CLAMP else y


def compute_input_gradient(geometry: ConvolutionGeometry, dy: Array, weight: Array) -> Array:
    """Return dx."""
    plan = _plan_subpixels(geometry)
    if not plan.backward_tile:
        return selection.convolve(plan.adjoint, dy, weight)
    operands = _unshuffle_pixels(geometry, plan, dy), _split_phases(geometry, plan, weight)
    return winograd.convolve(
        plan.backward, plan.backward_tile, *operands, EMPTY_ARRAY, EMPTY_ARRAY, NO_CLAMP, None
    )


def compute_weight_gradient(geometry: ConvolutionGeometry, x: Array, dy: Array, dw: Array) -> None:
    """Overwrite dw."""
    plan = _plan_subpixels(geometry)
    if not plan.backward_tile:
        selection.compute_weight_gradient(plan.adjoint, dy, x, dw)
        return
    phases, gradient = _unshuffle_pixels(geometry, plan, dy), workspace.empty(plan.backward.weight)
    winograd_gradient.compute_weight_gradient(plan.backward, plan.backward_tile, phases, x, gradient)
    dw.reshape(2, 2, 2, -1)[...] = gradient.reshape(2, 2, 2, -1).swapaxes(1, 2)
