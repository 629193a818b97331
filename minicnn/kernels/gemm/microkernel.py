"""The GEMM microkernel: one tile of a matrix product, accumulated entirely in SIMD registers.

    out[out_rows[r] + c] = sum over d of a[a_rows[r] + a_depth[d]] * b[d * b_stride + c]

`depth` is the length of the reduction dimension d (K in BLAS). Each iteration over d is a rank-1 update: it
loads a few vectors from one row of b, broadcasts one scalar of a for each row of the tile, and issues rows ×
vectors fused multiply-adds. That is enough arithmetic per load to saturate the FMA units.

The rows and columns of a are addressed through offset tables, so a may be a matrix, its transpose, or the
overlapping windows of an image, without a copy. The epilogue adds the bias and the residual and applies the
ReLU while the tile is still in registers.

References:
    Van Zee and van de Geijn, "BLIS: A Framework for Rapidly Instantiating BLAS Functionality", 2015.
    Dukhan, "The Indirect Convolution Algorithm", 2019.
"""

from functools import lru_cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minicnn.kernels.runtime.cpu import LANES, REGISTER_COUNT
from minicnn.kernels.runtime.jit import inline_kernel, subroutine
from minicnn.kernels.runtime.simd import (
    FLOAT_VECTOR,
    Register,
    emit_call,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    get_pointer,
)

# A tile's row count, by its width in vectors. Each accumulator needs a register, and a and b need a few.
# With more rows, LLVM spills accumulators to the stack: `python -m benchmarks instructions` counts that.
MICROKERNEL_ROWS = {1: 8, 2: 7, 3: 6, 4: 6} if REGISTER_COUNT == 32 else {1: 7, 2: 6, 3: 4}
MAX_VECTORS = max(MICROKERNEL_ROWS)
CACHE_LINE_FLOATS = 16

_TILES = {
    vectors: Register(f"tile{vectors}", ir.ArrayType(ir.ArrayType(FLOAT_VECTOR, vectors), rows))
    for vectors, rows in MICROKERNEL_ROWS.items()
}
_FLOATS, _OFFSETS = types.CPointer(types.float32), types.CPointer(types.int64)


def _emit_row_addresses(builder: Any, tile: Register, memory: Any, table: Any, count: Any) -> list[Any]:
    """Return each row's address. The last row repeats beyond `count`, so edge tiles need no special case."""
    last = builder.sub(count, count.type(1))
    rows = [count.type(row) for row in range(tile.llvm_type.count)]
    rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
    return [builder.gep(memory, [builder.load(builder.gep(table, [row]))]) for row in rows]


def _iter_vector_addresses(builder: Any, tile: Register, rows: list[Any], columns: Any) -> Any:
    """Yield each vector's index in the tile, its address, and its lane count if it ends a row (or None)."""
    vectors = tile.llvm_type.element.count
    last_lane_count = builder.sub(columns, columns.type((vectors - 1) * LANES))
    for vector in range(vectors):
        for row, start in enumerate(rows):
            address = builder.gep(start, [columns.type(vector * LANES)])
            yield [row, vector], address, last_lane_count if vector == vectors - 1 else None


@intrinsic(prefer_literal=True)
def _sum_products(
    _: Any,
    vectors: Any,
    a: Any,
    a_rows: Any,
    rows: Any,
    a_depth: Any,
    depth: Any,
    b: Any,
    b_stride: Any,
    prefetched: Any,
) -> Any:
    """Accumulate one tile of a @ b, and prefetch along `prefetched`: (pointer, stride per step of depth)."""
    tile = _TILES[vectors.literal_value]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, a, a_rows, rows, a_depth, depth, b, b_stride, prefetched = args
        prefetch_start, prefetch_stride = cgutils.unpack_tuple(builder, prefetched)
        starts = _emit_row_addresses(builder, tile, a, a_rows, rows)
        sums = cgutils.alloca_once_value(builder, tile.llvm_type(None))

        def emit_step(index: Any, prefetches: bool) -> None:
            if prefetches:
                emit_prefetch(builder, builder.gep(prefetch_start, [builder.mul(index, prefetch_stride)]))
            else:  # A barrier like the prefetch: LLVM would otherwise hoist loads, and run out of registers.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
            offset = builder.load(builder.gep(a_depth, [index]))
            b_row = builder.gep(b, [builder.mul(index, b_stride)])
            lanes = range(0, vectors.literal_value * LANES, LANES)
            b_vectors = [emit_load(builder, builder.gep(b_row, [depth.type(lane)])) for lane in lanes]
            for row, start in enumerate(starts):
                factor = emit_splat(builder, builder.load(builder.gep(start, [offset])))
                for vector, b_vector in enumerate(b_vectors):
                    accumulator = cgutils.gep_inbounds(builder, sums, 0, row, vector)
                    terms = factor, b_vector, builder.load(accumulator)
                    builder.store(
                        emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, *terms), accumulator
                    )

        even_depth = builder.and_(depth, depth.type(-2))  # Unrolled by two, which halves the loop's overhead.
        with cgutils.for_range_slice(builder, depth.type(0), even_depth, depth.type(2)) as (index, _):
            emit_step(index, True)
            emit_step(builder.add(index, depth.type(1)), False)
        with builder.if_then(builder.icmp_signed("<", even_depth, depth)):
            emit_step(even_depth, False)
        return builder.load(sums)

    integer = types.int64
    return tile(vectors, _FLOATS, _OFFSETS, integer, _OFFSETS, integer, _FLOATS, integer, prefetched), emit


@intrinsic
def _add_rows(_: Any, tile: Any, memory: Any, table: Any, rows: Any, columns: Any) -> Any:
    """Add rows from `memory` to `tile`. If `table` is None, one row is broadcast to all rows."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        starts = [args[1]] * tile.llvm_type.count
        if table != types.none:
            starts = _emit_row_addresses(builder, tile, *args[1:4])
        for index, address, lanes in _iter_vector_addresses(builder, tile, starts, args[4]):
            value = builder.fadd(builder.extract_value(sums, index), emit_load(builder, address, lanes))
            sums = builder.insert_value(sums, value, index)
        return sums

    return tile(tile, _FLOATS, table, types.int64, types.int64), emit


@intrinsic
def _store_tile(_: Any, tile: Any, memory: Any, table: Any, rows: Any, columns: Any, clamp_min: Any) -> Any:
    """Store max(tile, clamp_min)."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        starts, clamp_min = _emit_row_addresses(builder, tile, *args[1:4]), emit_splat(builder, args[5])
        for index, address, lanes in _iter_vector_addresses(builder, tile, starts, args[4]):
            value = builder.extract_value(args[0], index)
            value = builder.select(builder.fcmp_ordered("<", value, clamp_min), clamp_min, value)
            emit_store(builder, value, address, lanes)

    return types.void(tile, _FLOATS, _OFFSETS, types.int64, types.int64, types.float32), emit


def _make_panel_multiplier(vectors: int) -> Any:
    height = MICROKERNEL_ROWS[vectors]

    @subroutine
    def multiply(a: Any, b: Any, out: Any, epilogue: Any, next_panel: Any) -> None:
        a_values, a_rows, rows, a_depth, depth = a
        b_values, b_stride = b
        out_values, out_rows, columns = out
        has_bias, bias, has_residual, residual, clamp_min = epilogue
        # The prefetches are spread over all tiles: a burst would fill the miss queue, and stall the FMAs.
        next_values, next_count = next_panel
        prefetch_stride = -(-next_count // (-(-rows // height) * depth))
        for row in range(0, rows, height):
            remaining_rows, target_rows = rows - row, get_pointer(out_rows, row)
            tile = _sum_products(
                vectors,
                a_values,
                get_pointer(a_rows, row),
                remaining_rows,
                a_depth,
                depth,
                b_values,
                b_stride,
                (next_values, prefetch_stride),
            )
            next_values = get_pointer(next_values, depth * prefetch_stride)
            if has_bias:
                tile = _add_rows(tile, bias, None, remaining_rows, columns)
            if has_residual:
                tile = _add_rows(tile, residual, target_rows, remaining_rows, columns)
            _store_tile(tile, out_values, target_rows, remaining_rows, columns, clamp_min)

    return multiply


_MULTIPLIERS = {vectors: _make_panel_multiplier(vectors) for vectors in MICROKERNEL_ROWS}
_MULTIPLY_1, _MULTIPLY_2, _MULTIPLY_3, _MULTIPLY_WIDEST = (
    _MULTIPLIERS[vectors] for vectors in (1, 2, 3, MAX_VECTORS)
)


@inline_kernel
def multiply_panel(a: Any, b: Any, out: Any, epilogue: Any, next_panel: Any) -> None:
    """Compute out = max(a @ b + bias + residual, clamp_min), for a panel of b at most one tile wide.

    Args:
        a: (pointer, row offsets, row count, column offsets, depth).
        b: (pointer, row stride). Each row must be readable up to a multiple of LANES.
        out: (pointer, row offsets, column count).
        epilogue: (has_bias, bias, has_residual, residual, clamp_min). `residual` has the layout of `out`.
        next_panel: (pointer, element count) of data to prefetch for the next call.
    """
    columns = out[2]
    if columns > (MAX_VECTORS - 1) * LANES:
        _MULTIPLY_WIDEST(a, b, out, epilogue, next_panel)
    elif MAX_VECTORS > 3 and columns > 2 * LANES:
        _MULTIPLY_3(a, b, out, epilogue, next_panel)
    elif columns > LANES:
        _MULTIPLY_2(a, b, out, epilogue, next_panel)
    else:
        _MULTIPLY_1(a, b, out, epilogue, next_panel)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def estimate_panel_cycles(rows: int, vectors: int) -> float:
    """Estimate the clock cycles per unit of depth, assuming two FMAs and two loads per cycle."""
    height = MICROKERNEL_ROWS[vectors]
    return ceil_div(rows, height) * (max(height * vectors, height + vectors + 2) + 1) / 2


@lru_cache(maxsize=4096)
def select_panel_width(rows: int, columns: int, threads: int = 1) -> tuple[int, float]:
    """Return the fastest panel width, in floats, and its estimated cycles per unit of depth.

    If several `threads` share the panels, the cycles are those of the thread that has the most.
    """

    def estimate_cycles(vectors: int) -> float:
        share = ceil_div(ceil_div(columns, vectors * LANES), threads) * vectors
        panels, remainder = divmod(min(share, ceil_div(columns, LANES)), vectors)
        return panels * estimate_panel_cycles(rows, vectors) + (
            estimate_panel_cycles(rows, remainder) if remainder else 0
        )

    vectors = min(reversed(range(1, min(MAX_VECTORS, ceil_div(columns, LANES)) + 1)), key=estimate_cycles)
    return vectors * LANES, estimate_cycles(vectors)
