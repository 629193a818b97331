"""Data-movement kernels: zero padding, cropping, and a transpose in LANES × LANES register blocks."""

from minicnn.checks import Array, Pair
from minicnn.kernels.elementwise import CHUNK_SIZE
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import get_pointer, load, store, transpose_block
from minicnn.kernels.runtime.thread_pool import parallel, parallel_range


def pad_or_crop(x: Array, corner: Pair, size: Pair) -> Array:
    """Zero-pad or crop x (N, H, W, C) to `size`, with its first pixel at `corner` (top, left).

    Returns x itself if neither is needed.
    """
    if corner == (0, 0) and size == x.shape[1:3]:
        return x
    out = workspace.empty((len(x), *size, x.shape[3]))
    _pad_or_crop(x, *corner, out)
    return out


@inline_kernel
def fill_zeros(x: Array, start: int, end: int) -> None:
    for offset in range(start, end, LANES):
        store(x, offset, 0, end - offset)


@inline_kernel
def reverse_lanes(channels: int) -> range:
    """The offsets of a pixel's vectors, from the last to the first."""
    return range((channels - 1) // LANES * LANES, -1, -LANES)


@parallel
def _pad_or_crop(worker_slot: int, x: Array, top: int, left: int, out: Array) -> None:
    n, height, width, channels = out.shape
    first, end = min(max(left, 0), width) * channels, max(min(left + x.shape[2], width), 0) * channels
    rows = max(1, CHUNK_SIZE // (width * channels))
    for job in parallel_range(worker_slot, -(-n * height // rows)):
        for row in range(job * rows, min((job + 1) * rows, n * height)):
            source_row, target = row % height - top, row * width * channels
            if 0 <= source_row < x.shape[1]:
                source = ((row // height * x.shape[1] + source_row) * x.shape[2] - left) * channels
                fill_zeros(out, target, target + first)
                for offset in range(first, end, LANES):
                    store(out, target + offset, load(x, source + offset, end - offset), end - offset)
                fill_zeros(out, target + end, target + width * channels)
            else:
                fill_zeros(out, target, target + width * channels)


def transpose(matrices: Array, reverse: bool = False) -> Array:
    """Transpose (N, rows, columns) to (N, columns, rows). `reverse` also reverses the first axis."""
    n, rows, columns = matrices.shape
    if 1 in (rows, columns) and not reverse:
        return matrices.reshape(n, columns, rows)
    transposed = workspace.empty((n, columns, rows))
    _transpose(matrices, reverse, transposed)
    return transposed


@parallel
def _transpose(worker_slot: int, matrices: Array, reverse: bool, transposed: Array) -> None:
    n, rows, columns = matrices.shape
    bands = -(-columns // LANES)
    bands_per_job = max(1, CHUNK_SIZE // (rows * LANES))
    for job in parallel_range(worker_slot, -(-n * bands // bands_per_job)):
        for band in range(job * bands_per_job, min((job + 1) * bands_per_job, n * bands)):
            source = get_pointer(matrices, band // bands * rows * columns)
            target = get_pointer(
                transposed, (n - 1 - band // bands if reverse else band // bands) * rows * columns
            )
            first = band % bands * LANES
            end = min(first + LANES, columns)
            vectorized_rows = rows - rows % LANES if end - first == LANES else 0
            for row in range(0, vectorized_rows, LANES):
                transpose_block(
                    get_pointer(source, row * columns + first),
                    columns,
                    get_pointer(target, first * rows + row),
                    rows,
                )
            for column in range(first, end):
                for row in range(vectorized_rows, rows):
                    target[column * rows + row] = source[row * columns + column]
