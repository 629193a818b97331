"""Cache-blocked, multithreaded GEMM around the microkernel, on operands with arbitrary strides.

    out (rows, columns) = a (rows, depth) @ b (depth, columns)

The output is partitioned into blocks, one per job. A job iterates over blocks of the reduction dimension,
`depth`. In each, it packs a panel of b (one microkernel wide) into contiguous memory, and multiplies all its
rows of a by that panel while both are in the cache. If the output is small and `depth` is large, as in a
weight gradient, the jobs also partition `depth` and their partial results are summed (split-K).

Unlike in a BLAS, a is never packed. An `Operand` describes each matrix axis as up to three nested loops, so
the im2col matrix of a convolution is read in place (implicit GEMM).

Reference:
    Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication", 2008.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minicnn.checks import Array
from minicnn.kernels.elementwise import EMPTY_ARRAY, NO_CLAMP, sum_partials
from minicnn.kernels.gemm.microkernel import (
    MAX_VECTORS,
    MICROKERNEL_ROWS,
    ceil_div,
    multiply_panel,
    round_up,
    select_panel_width,
)
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import L2_FLOATS, LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import allocate_on_stack, get_pointer, load, prefetch, store
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT, parallel, parallel_range

DEPTH_BLOCK = 256  # A panel of this depth, and the rows of a that multiply it, fit the L2 cache.
ROW_BLOCK = 336  # A multiple of every tile height, so a rounded-up row block never exceeds it.
PANEL_FLOATS = DEPTH_BLOCK * MAX_VECTORS * LANES
MIN_JOB_CYCLES = 20_000  # A smaller job would not repay its dispatch to a thread.


class Axis(NamedTuple):
    """One matrix axis, as the counts and strides of three nested loops. The outer count is implicit."""

    outer_stride: int
    middle_count: int = 1
    middle_stride: int = 0
    inner_count: int = 1
    inner_stride: int = 0


class Operand(NamedTuple):
    """A matrix's memory layout: element (i, j) is at offset start + row_axis[i] + column_axis[j]."""

    start: int
    row_axis: Axis
    column_axis: Axis = Axis(1)


class GemmPlan(NamedTuple):
    """The layouts, sizes and blocking of out (rows, columns) = a (rows, depth) @ b (depth, columns).

    The columns of b and out are contiguous. `width` is the panel width. Each of the `partitions` reduces over
    one range of `depth`.
    """

    a: tuple[Any, ...]  # Each an Operand, as plain tuples: Numba takes a microsecond to type a named one.
    b: tuple[Any, ...]
    out: tuple[Any, ...]
    rows: int
    depth: int
    columns: int
    width: int
    row_block: int
    depth_block: int
    column_block: int
    partitions: int


def plan_gemm(
    a: Operand, b: Operand, out: Operand, rows: int, depth: int, columns: int, split_depth: bool = False
) -> GemmPlan:
    """Select the panel width and the block sizes for one GEMM.

    `split_depth` allows split-K. It requires a contiguous `out`, and no bias, residual or clamp.
    """
    width, cycles = select_panel_width(rows, columns)
    tile_rows, panels = MICROKERNEL_ROWS[width // LANES], ceil_div(columns, width)
    target_job_count = max(1, min(4 * THREAD_COUNT, int(cycles * (depth + 8)) // MIN_JOB_CYCLES))
    is_split = split_depth and depth > 4 * max(rows, DEPTH_BLOCK)
    # The L2 cache holds a block of a, the prefetched next one, and their outputs.
    is_cached = is_split or 4 * ROW_BLOCK * min(depth, DEPTH_BLOCK) <= L2_FLOATS
    row_blocks = ceil_div(rows, ROW_BLOCK if is_cached else ROW_BLOCK // 2)
    partitions = column_blocks = 1
    if is_split:
        partitions = min(ceil_div(target_job_count, row_blocks), depth // DEPTH_BLOCK)
    elif row_blocks < target_job_count:
        if row_blocks == 1:  # The threads get equally many panels.
            width = select_panel_width(rows, columns, THREAD_COUNT)[0]
            tile_rows, panels = MICROKERNEL_ROWS[width // LANES], ceil_div(columns, width)
        column_blocks = min(
            panels, THREAD_COUNT if rows <= 2 * tile_rows else ceil_div(target_job_count, row_blocks)
        )
        if row_blocks == 1 and column_blocks > THREAD_COUNT:  # So the jobs must divide a thread's share.
            while ceil_div(panels, THREAD_COUNT) % ceil_div(panels, column_blocks):
                column_blocks += 1
        if row_blocks * column_blocks < min(target_job_count, THREAD_COUNT) or panels == 1:
            row_blocks = ceil_div(target_job_count, column_blocks)
    if row_blocks > 1:
        row_blocks = round_up(row_blocks, THREAD_COUNT)
    row_block = round_up(ceil_div(rows, row_blocks), tile_rows)
    # With few rows, the time goes to reading b, which is fastest along a few of its rows at a time.
    depth_block = 32 if rows <= 2 * tile_rows and panels > 4 else DEPTH_BLOCK
    if is_split:  # Here a is transposed: a tile reads a cache line for each step of depth.
        depth_block = min(depth_block, DEPTH_BLOCK // 2)
    depth_block = ceil_div(depth, ceil_div(depth, depth_block))
    column_block = ceil_div(panels, column_blocks) * width
    a_fields, b_fields, out_fields = (
        (operand.start, tuple(operand.row_axis), tuple(operand.column_axis)) for operand in (a, b, out)
    )
    return GemmPlan(
        a_fields,
        b_fields,
        out_fields,
        rows,
        depth,
        columns,
        width,
        row_block,
        depth_block,
        column_block,
        partitions,
    )


def run_gemm(
    plan: GemmPlan,
    a: Array,
    b: Array,
    out: Array,
    bias: Array = EMPTY_ARRAY,
    residual: Array = EMPTY_ARRAY,
    clamp_min: float = NO_CLAMP,
    packed: bool = False,
) -> None:
    """Compute out = max(a @ b + bias + residual, clamp_min). If `packed`, b is from `pack_panels`."""
    target = out if plan.partitions == 1 else workspace.empty((plan.partitions, out.size))
    _run_gemm(tuple(plan), a.ravel(), b.ravel(), target.ravel(), bias, residual.ravel(), clamp_min, packed)
    if plan.partitions > 1:
        sum_partials(target, out)


def matmul(a: Array, b: Array) -> Array:
    """a @ b, for float32 matrices. The transpose of a contiguous `a` is read in place."""
    out, transposed = workspace.empty((len(a), b.shape[1])), not a.flags.c_contiguous
    run_gemm(_plan_matmul(*a.shape, b.shape[1], transposed), a.T if transposed else a, b, out)
    return out


@lru_cache(maxsize=1024)
def _plan_matmul(rows: int, depth: int, columns: int, transposed: bool) -> GemmPlan:
    matrix = Operand(0, Axis(columns))
    a = Operand(0, Axis(1), Axis(rows)) if transposed else Operand(0, Axis(depth))
    return plan_gemm(a, matrix, matrix, rows, depth, columns)


def get_packing_key(plan: GemmPlan) -> tuple[int, ...]:
    """Return a key that is equal for plans that can share a packed b."""
    return plan.depth, plan.columns, plan.width, plan.depth_block, plan.column_block


def pack_panels(plan: GemmPlan, b: Array) -> Array:
    """Pack a row-major matrix b into contiguous panels, in the order in which jobs read them."""
    b = np.pad(b.reshape(plan.depth, plan.columns), [(0, 0), (0, -plan.columns % plan.width)])
    packed, offset = workspace.allocate_persistent(b.size), 0
    for column in range(0, plan.columns, plan.column_block):
        for start in range(0, plan.depth, plan.depth_block):
            block = b[start : start + plan.depth_block, column : column + plan.column_block]
            panels = block.reshape(len(block), -1, plan.width).swapaxes(0, 1)
            packed[offset : offset + block.size].reshape(panels.shape)[...] = panels
            offset += block.size
    return packed


@inline_kernel
def fill_offset_table(table: Any, fields: Any, start: int, first: int, count: int) -> None:
    """Fill `table` with `start` plus the offsets of `count` elements of an Axis, from index `first`."""
    axis = Axis(*fields)
    quotient, inner = first // axis.inner_count, first % axis.inner_count
    outer, middle = quotient // axis.middle_count, quotient % axis.middle_count
    offset = start + outer * axis.outer_stride + middle * axis.middle_stride + inner * axis.inner_stride
    for index in range(count):
        table[index] = offset
        inner, offset = inner + 1, offset + axis.inner_stride
        if inner == axis.inner_count:
            inner, middle = 0, middle + 1
            if middle == axis.middle_count:
                middle, outer = 0, outer + 1
            offset = start + outer * axis.outer_stride + middle * axis.middle_stride


@inline_kernel
def _copy_panel(b: Any, b_depth: Any, depth: int, columns: int, panel: Any, width: int) -> None:
    for d in range(depth):
        for lane in range(0, columns, LANES):
            prefetch(b, b_depth[d] + lane + width)
            store(panel, d * width + lane, load(b, b_depth[d] + lane, columns - lane))


@parallel
def _run_gemm(
    worker_slot: int,
    fields: Any,
    a: Array,
    b: Array,
    out: Array,
    bias: Array,
    residual: Array,
    clamp_min: float,
    packed: bool,
) -> None:
    # Loop order: job, depth block, panel, tile. `out` accumulates the results of the depth blocks, so the
    # first block adds the bias and the residual, and the last one clamps.
    plan = GemmPlan(*fields)
    a_layout, b_layout, out_layout = Operand(*plan.a), Operand(*plan.b), Operand(*plan.out)
    panel = allocate_on_stack(PANEL_FLOATS, np.float32)
    a_rows, out_rows = allocate_on_stack(ROW_BLOCK, np.int64), allocate_on_stack(ROW_BLOCK, np.int64)
    a_depth, b_depth = allocate_on_stack(DEPTH_BLOCK, np.int64), allocate_on_stack(DEPTH_BLOCK, np.int64)
    row_blocks, column_blocks = -(-plan.rows // plan.row_block), -(-plan.columns // plan.column_block)
    for job in parallel_range(worker_slot, plan.partitions * column_blocks * row_blocks):
        partition, block = job // (column_blocks * row_blocks), job % (column_blocks * row_blocks)
        first_row, first_column = block % row_blocks * plan.row_block, block // row_blocks * plan.column_block
        rows = min(plan.row_block, plan.rows - first_row)
        end_column = min(first_column + plan.column_block, plan.columns)
        first_depth, end_depth = (
            plan.depth * partition // plan.partitions,
            plan.depth * (partition + 1) // plan.partitions,
        )
        fill_offset_table(a_rows, a_layout.row_axis, a_layout.start, first_row, rows)
        fill_offset_table(
            out_rows,
            out_layout.row_axis,
            out_layout.start + partition * plan.rows * plan.columns,
            first_row,
            rows,
        )
        packed_offset = first_column * plan.depth
        for start in range(first_depth, end_depth, plan.depth_block):
            depth = min(plan.depth_block, end_depth - start)
            is_first_block, is_last_block = start == first_depth, start + depth == end_depth
            fill_offset_table(a_depth, a_layout.column_axis, 0, start, depth)
            fill_offset_table(b_depth, b_layout.row_axis, b_layout.start, start, 0 if packed else depth)
            # The next block of a usually follows this one in memory, and so does that of b in split-K. Each
            # panel prefetches an equal share of them.
            next_a = a_rows[rows - 1] + a_depth[depth - 1]
            a_count = min(next_a - a_rows[0] - a_depth[0], rows * depth)
            b_count = depth * plan.columns if plan.partitions > 1 else 0
            share = (a_count + b_count) * plan.width // plan.column_block
            next_b = b_depth[depth - 1] if b_count else 0
            for column in range(first_column, end_column, plan.width):
                columns = min(plan.width, end_column - column)
                if packed:
                    panel, packed_offset = get_pointer(b, packed_offset), packed_offset + depth * plan.width
                    prefetched = get_pointer(b, packed_offset), depth * plan.width
                else:
                    if a_count >= b_count or plan.partitions == 1:
                        prefetched = get_pointer(a, next_a), share
                        next_a, a_count = next_a + share, a_count - share
                    else:
                        prefetched = get_pointer(b, next_b), share
                        next_b, b_count = next_b + share, b_count - share
                    _copy_panel(get_pointer(b, column), b_depth, depth, columns, panel, plan.width)
                multiply_panel(
                    (get_pointer(a, 0), a_rows, rows, a_depth, depth),
                    (panel, plan.width),
                    (get_pointer(out, column), out_rows, columns),
                    (
                        is_first_block and bias.size > 0,
                        get_pointer(bias, column),
                        not is_first_block or residual.size > 0,
                        get_pointer(residual, column) if is_first_block else get_pointer(out, column),
                        clamp_min if is_last_block else NO_CLAMP,
                    ),
                    prefetched,
                )
