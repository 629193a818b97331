"""Max and average pooling and their gradients, with the vector lanes along the channels.

Max pooling saves each window's argmax as a row-major index within the window. The backward pass, `unpool`,
routes dy to that index. Two neighbouring layers can be fused:

    ReLU: a clamped output gets the index height * width, which matches no input and so gets no gradient.
    Batch norm before the pooling: it is monotonic in each channel, so x is pooled first (by its minimum where
        the scale is negative), and only the pooled values need to be normalized.

Partial vectors are slow to store. So a pixel's last vector spills into the next pixels of its row, whose own
values are stored afterwards: where the loop over lanes is the outer one, it runs backwards.
"""

from typing import Any, NamedTuple

import numpy as np

from minicnn.checks import Array, Shape
from minicnn.kernels.batchnorm import SCALE, compute_statistics_gradient, load_coefficients
from minicnn.kernels.copying import fill_zeros, reverse_lanes
from minicnn.kernels.elementwise import CHUNK_SIZE, EMPTY_ARRAY, NO_CLAMP
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import load, maximum, prefetch, splat, store, where
from minicnn.kernels.runtime.thread_pool import parallel, parallel_range

NO_TABLE = np.empty((0, 0), np.float32)
NO_MAX_INDICES = np.empty(0, np.uint8)
BYTE_VALUES = 256  # A window with fewer elements stores its argmax as uint8.


class PoolingWindow(NamedTuple):
    """A pooling window's size, its strides, and the padding at the top and left.

    Kernels receive it as a plain tuple, which Numba types much faster.
    """

    height: int
    width: int
    stride_y: int
    stride_x: int
    top: int
    left: int


@inline_kernel
def _clip_window(origin: int, side: int, size: int, padding: int) -> tuple[int, int]:
    """Return the range of a window's indices that lie inside the image, along one axis."""
    return (max(-origin, 0), min(side, size - origin)) if padding else (0, side)


@inline_kernel
def _count_rows_per_job(x: Array) -> int:
    return max(1, CHUNK_SIZE // (x.shape[2] * max(x.shape[3], LANES)))


def max_pool(
    x: Array, window: PoolingWindow, shape: Shape, clamp_min: float, table: Array = NO_TABLE
) -> tuple[Array, Array]:
    """Return max(pooled x, clamp_min), and the argmax indices.

    With a batch norm's coefficient `table`, it selects the value of x whose normalized value is the maximum.
    """
    y, window_area = workspace.empty(shape), window.height * window.width
    max_indices = workspace.empty(y.size, np.uint8 if window_area < BYTE_VALUES else np.float32)
    _max_pool(x, tuple(window), clamp_min, table, y, max_indices)
    return y, max_indices


@inline_kernel
def _is_2x2_window(window: PoolingWindow) -> bool:
    """Whether this is the common 2×2 window of stride 2. Passed as constants, it unrolls the loops."""
    return window == (2, 2, 2, 2, 0, 0)


@parallel
def _max_pool(
    worker_slot: int,
    x: Array,
    fields: Any,
    clamp_min: float,
    table: Array,
    y: Array,
    max_indices: Array,
) -> None:
    window = PoolingWindow(*fields)
    row_count, rows_per_job = len(y) * y.shape[1], _count_rows_per_job(x)
    for job in parallel_range(worker_slot, -(-row_count // rows_per_job)):
        for row_index in range(job * rows_per_job, min((job + 1) * rows_per_job, row_count)):
            if _is_2x2_window(window):
                _max_pool_row(x, PoolingWindow(2, 2, 2, 2, 0, 0), clamp_min, table, y, max_indices, row_index)
            else:
                _max_pool_row(x, window, clamp_min, table, y, max_indices, row_index)


@inline_kernel
def _prefetch_next_row(x: Array, window: PoolingWindow, origin: int) -> None:
    """Prefetch the new pixels of the window below `origin`. The CPU does not predict these strided reads."""
    for i in range(max(window.height, window.stride_y), window.height + window.stride_y):
        for j in range(min(window.width, window.stride_x)):
            prefetch(x, origin + (i * x.shape[2] + j) * x.shape[3])


@inline_kernel
def _max_pool_row(
    x: Array,
    window: PoolingWindow,
    clamp_min: float,
    table: Array,
    y: Array,
    max_indices: Array,
    row_index: int,
) -> None:
    (_, height, width, channels), (_, rows, columns, _) = x.shape, y.shape
    image, top = row_index // rows, row_index % rows * window.stride_y - window.top
    first_i, end_i = _clip_window(top, window.height, height, window.top)
    for lane in reverse_lanes(channels):
        scale = load_coefficients(table, SCALE, lane) if table.size else splat(1)
        sign = where(scale > 0, 1, where(scale < 0, -1, 0))
        for column in range(columns):
            left = column * window.stride_x - window.left
            first_j, end_j = _clip_window(left, window.width, width, window.left)
            origin = ((image * height + top) * width + left) * channels + lane
            _prefetch_next_row(x, window, origin)
            max_keys = selected = splat(NO_CLAMP)
            max_index = splat(first_i * window.width + first_j)
            for i in range(first_i, end_i):
                index = splat(i * window.width + first_j)
                for j in range(first_j, end_j):
                    source = origin + (i * width + j) * channels
                    values = load(x, source, x.size - source)
                    keys = values * sign
                    is_new_max = (keys > max_keys) | (keys != keys)  # NaN propagates.
                    max_keys, selected = (
                        where(is_new_max, keys, max_keys),
                        where(is_new_max, values, selected),
                    )
                    max_index, index = where(is_new_max, index, max_index), index + 1
            offset, count = (
                (row_index * columns + column) * channels + lane,
                (columns - column) * channels - lane,
            )
            store(y, offset, maximum(selected, clamp_min), count)
            max_index = where(selected <= clamp_min, window.height * window.width, max_index)
            store(max_indices, offset, max_index, count)


def average_pool(x: Array, window: PoolingWindow, shape: Shape) -> Array:
    y = workspace.empty(shape)
    _reduce_windows(x, tuple(window), False, 0.0, y)
    return y


def compute_window_maxima(x: Array, window: PoolingWindow, shape: Shape, clamp_min: float) -> Array:
    """`max_pool` without the argmax indices, for prediction."""
    y = workspace.empty(shape)
    _reduce_windows(x, tuple(window), True, clamp_min, y)
    return y


@parallel
def _reduce_windows(
    worker_slot: int, x: Array, fields: Any, is_maximum: bool, initial: float, y: Array
) -> None:
    window = PoolingWindow(*fields)
    scale = 1 if is_maximum else 1 / (window.height * window.width)
    (n, height, width, channels), (_, rows, columns, _) = x.shape, y.shape
    rows_per_job = max(1, _count_rows_per_job(x) // window.height)
    for job in parallel_range(worker_slot, -(-n * rows // rows_per_job)):
        for row_index in range(job * rows_per_job, min((job + 1) * rows_per_job, n * rows)):
            image, top = row_index // rows, row_index % rows * window.stride_y - window.top
            first_i, end_i = _clip_window(top, window.height, height, window.top)
            for column in range(columns):
                left = column * window.stride_x - window.left
                first_j, end_j = _clip_window(left, window.width, width, window.left)
                origin = ((image * height + top) * width + left) * channels
                for lane in range(0, channels, LANES):
                    total = splat(initial)
                    for i in range(first_i, end_i):
                        # Reducing each row first limits the rounding error of a large window's sum.
                        source = origin + (i * width + first_j) * channels + lane
                        row_total = load(x, source, x.size - source)
                        for _ in range(first_j + 1, end_j):
                            source += channels
                            row_total = _combine(row_total, load(x, source, x.size - source), is_maximum)
                        total = _combine(total, row_total, is_maximum)
                    offset = (row_index * columns + column) * channels + lane
                    store(y, offset, total * scale, (columns - column) * channels - lane)


@inline_kernel
def _combine(total: Any, values: Any, is_maximum: bool) -> Any:
    """The maximum or the sum. A NaN in either argument propagates."""
    return where(values != values, values, maximum(total, values)) if is_maximum else total + values


def unpool(
    dy: Array,
    window: PoolingWindow,
    shape: Shape,
    max_indices: Array = NO_MAX_INDICES,
    x: Array = EMPTY_ARRAY,
    table: Array = NO_TABLE,
) -> Array:
    """Return dx: dy is routed to each window's argmax or, without `max_indices`, divided evenly over it.

    With `x` and a coefficient `table`, it also backpropagates through the batch norm before the pooling.
    """
    dx = workspace.empty(shape)
    _unpool(dy, tuple(window), max_indices, x.ravel(), table, dx)
    return dx


@parallel
def _unpool(
    worker_slot: int, dy: Array, fields: Any, max_indices: Array, x: Array, table: Array, dx: Array
) -> None:
    # Each job owns rows of dx and visits the windows that overlap them, so no two threads write one pixel.
    window = PoolingWindow(*fields)
    row_count, rows_per_job = len(dx) * dx.shape[1], _count_rows_per_job(dx)
    for job in parallel_range(worker_slot, -(-row_count // rows_per_job)):
        for row_index in range(job * rows_per_job, min((job + 1) * rows_per_job, row_count)):
            if _is_2x2_window(window):
                _unpool_row(dy, PoolingWindow(2, 2, 2, 2, 0, 0), max_indices, x, table, dx, row_index)
            else:
                _unpool_row(dy, window, max_indices, x, table, dx, row_index)


@inline_kernel
def _unpool_row(
    dy: Array, window: PoolingWindow, max_indices: Array, x: Array, table: Array, dx: Array, row_index: int
) -> None:
    (_, height, width, channels), (_, rows, columns, _) = dx.shape, dy.shape
    image, padded_row, start = (
        row_index // height,
        row_index % height + window.top,
        row_index * width * channels,
    )
    accumulates = window.stride_y < window.height or window.stride_x < window.width or table.size > 0
    if table.size:
        for pixel in range(start, start + width * channels, channels):
            for lane in range(0, channels, LANES):
                prefetch(x, pixel + lane + width * channels)
                prefetch(dx, pixel + lane + width * channels)
                values = compute_statistics_gradient(load(x, pixel + lane, channels - lane), table, lane)
                store(dx, pixel + lane, values, channels - lane)
    else:
        fill_zeros(dx, start, start + width * channels)
    for row in range(
        max(0, (padded_row - window.height) // window.stride_y + 1),
        min(rows, padded_row // window.stride_y + 1),
    ):
        first_index = (padded_row - row * window.stride_y) * window.width
        for lane in reverse_lanes(channels):
            count, scale = (
                channels - lane,
                splat(1 if max_indices.size else 1 / (window.height * window.width)),
            )
            scale = load_coefficients(table, SCALE, lane) if table.size else scale
            for column in range(columns):
                left = column * window.stride_x - window.left
                first_j, end_j = _clip_window(left, window.width, width, window.left)
                source = ((image * rows + row) * columns + column) * channels + lane
                prefetch(dy, source + columns * channels)
                gradient, index = load(dy, source, count) * scale, splat(first_index + first_j)
                # A full vector of bytes loads much faster, and the gradient is 0 beyond `count`.
                max_index = (
                    load(max_indices, source, max_indices.size - source) if max_indices.size else index
                )
                for j in range(first_j, end_j):
                    offset = start + (left + j) * channels + lane
                    values = where(max_index == index, gradient, 0) if max_indices.size else gradient
                    if accumulates:
                        store(dx, offset, values + load(dx, offset, count), count)
                    else:  # The lanes beyond `count` are 0.
                        store(dx, offset, values, start + width * channels - offset)
                    index += 1
