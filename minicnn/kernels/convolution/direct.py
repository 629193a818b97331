"""Direct convolution as an implicit GEMM: the im2col matrix is addressed in place, and never built.

    y (N*OH*OW, K) = windows (N*OH*OW, KH*KW*C) @ weight (KH*KW*C, K),    dweight = windows^T @ dy

Each row of `windows` is one window of the padded input. The vector lanes run along the K filters, so a layer
with few filters would leave most lanes unused. It therefore treats `group` horizontally adjacent windows as
one wide window with group × K wide filters: the real filters at each shift, zero-padded. (This is unrelated
to a grouped convolution.) The input gradient of a strided convolution is computed by polyphase decomposition.

References:
    Chellapilla, Puri and Simard, "High Performance Convolutional Neural Networks for Document Processing",
        2006.
    Chetlur et al., "cuDNN: Efficient Primitives for Deep Learning", 2014.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from minicnn.checks import Array, Pair, Shape
from minicnn.kernels.copying import pad_or_crop
from minicnn.kernels.gemm.matmul import (
    Axis,
    GemmPlan,
    Operand,
    get_packing_key,
    pack_panels,
    plan_gemm,
    run_gemm,
)
from minicnn.kernels.gemm.microkernel import ceil_div, select_panel_width
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES

CALL_CYCLES = 100_000  # The Python overhead of one GEMM call, during which all threads wait.
ROW_CYCLES = 8  # The cost of the offsets of one window and its output.
PADDING_CYCLES = 0.5  # For each value of x.


class ConvolutionGeometry(NamedTuple):
    """A convolution's sizes: x (N, H, W, C) and weight (KH, KW, C, K)."""

    x: Shape
    weight: Shape
    stride: Pair
    padding: Pair
    padded: Pair
    y: Shape


def compute_output_size(size: int, kernel_size: int, stride: int, padding: int, dilation: int = 1) -> int:
    """The number of windows that fit along one axis."""
    return (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1


@lru_cache(maxsize=1024)
def compute_geometry(x: Shape, weight: Shape, stride: Pair, padding: Pair) -> ConvolutionGeometry:
    height, width = x[1] + 2 * padding[0], x[2] + 2 * padding[1]
    rows, columns = map(compute_output_size, x[1:3], weight[:2], stride, padding, strict=False)
    return ConvolutionGeometry(x, weight, stride, padding, (height, width), (x[0], rows, columns, weight[3]))


class _Strip(NamedTuple):
    """The GEMM plans for a range of output columns, with `group` windows per row of the GEMM."""

    group: int
    forward: GemmPlan
    gradient: GemmPlan


def estimate_cycles(geometry: ConvolutionGeometry, group: int) -> float:
    """Estimate the clock cycles of the forward pass, with `group` windows per row of the GEMM."""
    (n, rows, columns, filters), (height, width, channels, _) = geometry.y, geometry.weight
    total = 0.0 if geometry.padding == (0, 0) else PADDING_CYCLES * math.prod(geometry.x) + CALL_CYCLES / 2
    for size, count in [(group, columns // group), (1, columns % group)]:
        if count:
            depth = height * (width + (size - 1) * geometry.stride[1]) * channels
            total += (depth + 8) * select_panel_width(n * rows * count, size * filters)[1]
            total += n * rows * count * ROW_CYCLES + CALL_CYCLES
    return total + (CALL_CYCLES if group > 1 else 0)


def select_group_size(geometry: ConvolutionGeometry) -> int:
    groups = range(1, min(LANES, geometry.y[2]) + 1) if geometry.weight[3] < 2 * LANES else [1]
    return min(groups, key=lambda group: estimate_cycles(geometry, group))


@lru_cache(maxsize=1024)
def _plan_strips(geometry: ConvolutionGeometry) -> list[_Strip]:
    group, columns = select_group_size(geometry), geometry.y[2]
    layouts = [(group, 0, columns // group), (1, columns - columns % group, columns % group)]
    return [_plan_strip(geometry, *layout) for layout in layouts if layout[2]]


def _plan_strip(geometry: ConvolutionGeometry, group: int, first: int, count: int) -> _Strip:
    (n, rows, columns, filters), (height, width, channels, _) = geometry.y, geometry.weight
    (stride_y, stride_x), row_stride = geometry.stride, geometry.padded[1] * channels
    window_row_size, wide_filters = (width + (group - 1) * stride_x) * channels, group * filters
    windows = Axis(
        geometry.padded[0] * row_stride, rows, stride_y * row_stride, count, group * stride_x * channels
    )
    taps, origin = Axis(0, height, row_stride, window_row_size, 1), first * stride_x * channels
    y = Operand(first * filters, Axis(rows * columns * filters, rows, columns * filters, count, wide_filters))
    weight = Operand(0, Axis(wide_filters))
    pixels, depth = n * rows * count, height * window_row_size
    return _Strip(
        group,
        plan_gemm(Operand(origin, windows, taps), weight, y, pixels, depth, wide_filters),
        plan_gemm(Operand(origin, taps, windows), y, weight, depth, pixels, wide_filters, split_depth=True),
    )


def _compute_wide_shape(geometry: ConvolutionGeometry, group: int) -> Shape:
    height, width, channels, filters = geometry.weight
    return height, width + (group - 1) * geometry.stride[1], channels, group, filters


def _get_shifted_view(geometry: ConvolutionGeometry, wide: Array) -> Array:
    """Return a view (group, KH, KW, C, K) of the real filters inside the wide filters."""
    row, column, channel, member, item = wide.strides
    strides = (geometry.stride[1] * column + member, row, column, channel, item)
    return np.ndarray((wide.shape[3], *geometry.weight), np.float32, wide, strides=strides)


def _widen_filters(
    geometry: ConvolutionGeometry, group: int, weight: Array, bias: Array
) -> tuple[Array, Array]:
    if group == 1:
        return weight, bias
    wide = np.zeros(_compute_wide_shape(geometry, group), np.float32)
    _get_shifted_view(geometry, wide)[...] = weight
    return wide, bias[None].repeat(group, axis=0).ravel()


def convolve(
    geometry: ConvolutionGeometry,
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    clamp_min: float,
    packed_weights: dict[object, tuple[Array, Array]] | None,
) -> Array:
    """Return max(convolution + bias + residual, clamp_min), with arguments as in `selection.convolve`."""
    x, y = pad_or_crop(x, geometry.padding, geometry.padded), workspace.empty(geometry.y)
    for group, plan, _ in _plan_strips(geometry):
        if packed_weights is None:
            wide, wide_bias = _widen_filters(geometry, group, weight, bias)
        else:
            if (key := get_packing_key(plan)) not in packed_weights:
                wide, wide_bias = _widen_filters(geometry, group, weight, bias)
                packed_weights[key] = pack_panels(plan, wide), wide_bias
            wide, wide_bias = packed_weights[key]
        run_gemm(plan, x, wide, y, wide_bias, residual, clamp_min, packed=packed_weights is not None)
    return y


def compute_weight_gradient(geometry: ConvolutionGeometry, x: Array, dy: Array, dw: Array) -> None:
    x = pad_or_crop(x, geometry.padding, geometry.padded)
    (group, _, plan), *other_strips = _plan_strips(geometry)
    if group == 1:
        run_gemm(plan, x, dy, dw)
        return
    wide = workspace.empty(_compute_wide_shape(geometry, group))
    run_gemm(plan, x, dy, wide)
    np.add.reduce(_get_shifted_view(geometry, wide), axis=0, out=dw)
    for strip in other_strips:
        partial = workspace.empty(dw.shape)
        run_gemm(strip.gradient, x, dy, partial)
        dw += partial


def compute_strided_input_gradient(geometry: ConvolutionGeometry, dy: Array, flipped: Array) -> Array:
    """Return dx, given the spatially flipped and transposed filters `flipped` (KH, KW, K, C).

    With stride s, only every s-th tap contributes to a given input pixel. The pixels thus fall into s × s
    phases, and each phase is a stride-1 convolution of dy with its own subset of the taps.
    """
    origin, size, plans = _plan_phases(geometry)
    dy, dx = pad_or_crop(dy, origin, size), workspace.empty(geometry.x)
    if geometry.weight[0] < geometry.stride[0] or geometry.weight[1] < geometry.stride[1]:
        dx.fill(0)  # No tap reaches some of the phases.
    for plan in plans:
        run_gemm(plan, dy, flipped, dx)
    return dx


class _Phase(NamedTuple):
    """On one axis, dx[first + stride * i] = sum over t < taps of dy[source + i + t] * w[tap + stride * t]."""

    first: int
    pixels: int
    source: int
    tap: int
    taps: int


def _compute_axis_phases(geometry: ConvolutionGeometry, axis: int) -> list[_Phase]:
    size, kernel = geometry.x[1 + axis], geometry.weight[axis]
    stride, padding = geometry.stride[axis], geometry.padding[axis]
    phases = []
    for first in range(min(stride, size)):
        last_source, lowest_tap = divmod(first + padding, stride)
        if (taps := ceil_div(kernel - lowest_tap, stride)) > 0:
            flipped_tap = kernel - 1 - lowest_tap - (taps - 1) * stride
            phases.append(
                _Phase(first, ceil_div(size - first, stride), last_source - taps + 1, flipped_tap, taps)
            )
    return phases


@lru_cache(maxsize=1024)
def _plan_phases(geometry: ConvolutionGeometry) -> tuple[Pair, Pair, list[GemmPlan]]:
    """Return the origin and size of the padded dy, and a GEMM plan for each phase."""
    (n, height, width, channels), (_, kernel_width, _, filters) = geometry.x, geometry.weight
    (stride_y, stride_x), axes = geometry.stride, [_compute_axis_phases(geometry, axis) for axis in (0, 1)]
    top, left = (-min((phase.source for phase in axis), default=0) for axis in axes)
    bottom, right = (max((p.source + p.pixels + p.taps - 1 for p in axis), default=1) for axis in axes)
    row_stride, tap_size, plans = (left + right) * filters, filters * channels, []
    for row in axes[0]:
        for column in axes[1]:
            dy = Operand(
                (top + row.source) * row_stride + (left + column.source) * filters,
                Axis((top + bottom) * row_stride, row.pixels, row_stride, column.pixels, filters),
                Axis(0, row.taps, row_stride, column.taps * filters, 1),
            )
            weight = Operand(
                (row.tap * kernel_width + column.tap) * tap_size,
                Axis(stride_y * kernel_width * tap_size, column.taps, stride_x * tap_size, filters, channels),
            )
            dx = Operand(
                (row.first * width + column.first) * channels,
                Axis(
                    height * width * channels,
                    row.pixels,
                    stride_y * width * channels,
                    column.pixels,
                    stride_x * channels,
                ),
            )
            pixels, depth = n * row.pixels * column.pixels, row.taps * column.taps * filters
            plans.append(plan_gemm(dy, weight, dx, pixels, depth, channels))
    return (top, left), (top + bottom, left + right), plans
