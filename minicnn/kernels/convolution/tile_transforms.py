"""Winograd's transforms of one tile, in which each element is a run of channels.

A two-dimensional transform is a vertical pass and then a horizontal one. Each pass multiplies by a matrix of
`cook_toom.py`, whose coefficients are constants in the generated code. One kernel contains the loops of all
FILTERINGS and selects them at run time, so a further tile shape costs no compilation.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minicnn.checks import Array
from minicnn.kernels.convolution.cook_toom import Filtering, build_transform_matrices
from minicnn.kernels.copying import fill_zeros
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel, subroutine
from minicnn.kernels.runtime.simd import (
    FLOAT_VECTOR,
    FMA_FLAGS,
    allocate_on_stack,
    emit_load,
    emit_store,
    get_pointer,
    load,
    store,
)

# Kernels identify a filtering by its index here.
FILTERINGS = [
    *(Filtering(m, 3) for m in (2, 4, 5, 6, 7)),
    *(Filtering(4, 2), Filtering(5, 2), Filtering(4, 5), Filtering(2, 7)),
    *(Filtering(m, 3, 2, transposed) for m in (3, 4, 7) for transposed in (False, True)),
]
# The rows and columns of each matrix, indexed by filtering and transform.
SHAPES = np.array([[matrix.shape for matrix in build_transform_matrices(f).values()] for f in FILTERINGS])
RUN_FLOATS = 64  # The maximum number of channels in one transform, which keeps its buffers in the L1 cache.
TILE_FLOATS = (int(SHAPES.max()) ** 2 + 1) * RUN_FLOATS  # With a margin for whole vectors.


def _emit_matrix_vector_product(builder: Any, matrix: Array, values: list[Any]) -> list[Any]:
    """Emit matrix @ values, unrolled. The rows or columns of the points ±p share their subexpressions."""
    matrix, values = matrix.copy(), list(values)
    for j in range(matrix.shape[1] - 1):
        left, right = matrix[:, j].copy(), matrix[:, j + 1].copy()
        if np.count_nonzero(left) > 2 and np.allclose(abs(left), abs(right)):
            matrix[:, j], matrix[:, j + 1] = (left + right) / 2, (left - right) / 2
            values[j : j + 2] = (
                builder.fadd(*values[j : j + 2], flags=FMA_FLAGS),
                builder.fsub(*values[j : j + 2], flags=FMA_FLAGS),
            )

    def emit_linear_combination(factors: Array) -> Any:
        terms = [(float(f), value) for f, value in zip(factors, values, strict=True) if abs(f) > 1e-12]
        total = None
        for factor, value in sorted(terms, key=lambda term: term[0] != 1):
            term = (
                value if factor == 1 else builder.fmul(FLOAT_VECTOR([factor] * LANES), value, flags=FMA_FLAGS)
            )
            total = term if total is None else builder.fadd(total, term, flags=FMA_FLAGS)
        return total

    results: list[Any] = []
    while (i := len(results)) < len(matrix):
        if i + 1 < len(matrix) and np.allclose(abs(matrix[i]), abs(matrix[i + 1])) and matrix[i].any():
            even, odd = (
                emit_linear_combination((matrix[i] + matrix[i + 1]) / 2),
                emit_linear_combination((matrix[i] - matrix[i + 1]) / 2),
            )
            results += [builder.fadd(even, odd, flags=FMA_FLAGS), builder.fsub(even, odd, flags=FMA_FLAGS)]
        else:
            results.append(emit_linear_combination(matrix[i]))
    return results


def _emit_lines(builder: Any, matrix: Array, lines: Any, size: Any, source: Any, target: Any) -> None:
    def emit_address(operand: Any, element: int) -> Any:
        start, element_stride, line_stride = operand
        offset = builder.add(builder.mul(line.index, line_stride), lane)
        return builder.gep(start, [builder.add(offset, builder.mul(element_stride, size.type(element)))])

    with (
        cgutils.for_range(builder, lines) as line,
        cgutils.for_range_slice(builder, size.type(0), size, size.type(LANES)) as (lane, _),
    ):
        values = [emit_load(builder, emit_address(source, element)) for element in range(matrix.shape[1])]
        for element, value in enumerate(_emit_matrix_vector_product(builder, matrix, values)):
            emit_store(builder, value, emit_address(target, element))


@intrinsic(prefer_literal=True)
def _transform_lines(
    _: Any, transform: Any, filtering: Any, lines: Any, size: Any, source: Any, target: Any
) -> Any:
    """Compute target = matrix @ source for each line. Both are (pointer, element stride, line stride)."""
    matrices = [build_transform_matrices(each)[transform.literal_value] for each in FILTERINGS]
    indices_by_matrix = defaultdict(list)  # Filterings with equal matrices share one loop.
    for index, matrix in enumerate(matrices):
        indices_by_matrix[matrix.shape, matrix.tobytes()].append(index)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        operands = [cgutils.unpack_tuple(builder, operand) for operand in args[4:]]
        end = builder.append_basic_block()
        switch = builder.switch(args[1], end)
        for indices in indices_by_matrix.values():
            builder.position_at_end(builder.append_basic_block())
            for index in indices:
                switch.add_case(index, builder.block)
            _emit_lines(builder, matrices[indices[0]], *args[2:4], *operands)
            builder.branch(end)
        builder.position_at_end(end)

    operand = types.Tuple([types.CPointer(types.float32), types.int64, types.int64])
    return types.void(transform, types.int64, types.int64, types.int64, operand, operand), emit


@subroutine
def transform_tile(transform: int, filterings: Any, source: Any, target: Any, size: int) -> None:
    """Compute target = vertical matrix @ source @ horizontal matrix^T.

    Args:
        transform: A compile-time constant, such as INPUT.
        filterings: The vertical and the horizontal index into FILTERINGS.
        source: (pointer, row stride, column stride).
        target: Likewise.
        size: The floats in an element, at most RUN_FLOATS. It is rounded up to a multiple of LANES.
    """
    buffer, size = allocate_on_stack(TILE_FLOATS, np.float32), size + -size % LANES
    columns, (start, row_stride, column_stride) = SHAPES[filterings[1], transform, 1], source
    # Elements without gaps between them are a single line for the vertical pass.
    is_dense = column_stride <= size
    pitch = column_stride if is_dense else size
    lines, line_size = (1, (columns - 1) * pitch + size) if is_dense else (columns, size)
    buffer_row = columns * size
    pass_source, pass_target = (start, row_stride, column_stride), (buffer, buffer_row, pitch)
    for filtering in filterings:  # As a loop, so that both passes share their code.
        _transform_lines(transform, filtering, lines, line_size, pass_source, pass_target)
        lines, line_size = SHAPES[filtering, transform, 0], size
        pass_source, pass_target = (buffer, pitch, buffer_row), (target[0], target[2], target[1])


@inline_kernel
def transform_pixels(transform: int, filterings: Any, x: Array, corner: Any, target: Any, size: int) -> None:
    """`transform_tile` on x (N, H, W, C), which is zero beyond its edges.

    `corner` is the image, row, column and channel of the tile's first float.
    """
    (_, height, width, channels), (image, top, left, channel) = x.shape, corner
    rows, columns = SHAPES[filterings[0], transform, 1], SHAPES[filterings[1], transform, 1]
    start = ((image * height + top) * width + left) * channels + channel
    source = get_pointer(x, start), width * channels, channels
    end = start + ((rows - 1) * width + columns - 1) * channels + size + 2 * LANES  # Of whole vectors.
    if (top < 0) | (left < 0) | (top + rows > height) | (left + columns > width) | (end > x.size):
        patch = allocate_on_stack(TILE_FLOATS, np.float32)
        fill_zeros(patch, 0, rows * columns * size + 2 * LANES)
        first, count = max(-left, 0), min(columns, width - left) - max(-left, 0)
        runs, run_size = (1, count * size) if size == channels else (count, size)
        for i in range(max(-top, 0), min(rows, height - top)):
            for j in range(first, first + runs):
                pixel, element = start + (i * width + j) * channels, (i * columns + j) * size
                for lane in range(0, run_size, LANES):
                    store(patch, element + lane, load(x, pixel + lane, run_size - lane))
        source = patch, columns * size, size
    transform_tile(transform, filterings, source, target, size)
