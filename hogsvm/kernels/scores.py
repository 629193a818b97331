"""Sliding-window scores: the cross-correlation of a HOG feature map with linear templates.

A detector has too few templates to fill a vector, so the lanes run along adjacent windows, and the feature
map is planar: (rows, 31, columns).

Vertically, Winograd's F(3, 6) computes a group of 3 score rows with 8 multiplications instead of 18. It
transforms 8 rows of cells and 6 rows of a template into 8 terms each, multiplies corresponding terms, and
transforms the products back. A taller template is a sum of 6-row segments.

Horizontally, each template column is scored separately, which is a GEMM over the features. A window's score
is the sum of these results, each shifted by its column index.

The groups are concatenated into one axis of positions, which is partitioned into equal jobs, so a narrow
pyramid level wastes no lanes.

Reference:
    Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

from typing import Any

import numpy as np

from minicnn.kernels.convolution.cook_toom import FILTER, OUTPUT, Filtering, build_transform_matrices
from minicnn.kernels.gemm.microkernel import MICROKERNEL_ROWS, ceil_div, multiply_panel, round_up
from minicnn.kernels.runtime import workspace
from minicnn.kernels.runtime.cpu import LANES
from minicnn.kernels.runtime.jit import inline_kernel
from minicnn.kernels.runtime.simd import get_pointer, load, splat, store
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT, get_thread_index, parallel, parallel_range

GROUP_ROWS, SEGMENT_ROWS, TERM_COUNT = 3, 6, 8
FILTER_TRANSFORM = build_transform_matrices(Filtering(GROUP_ROWS, SEGMENT_ROWS))[FILTER]
OUTPUT_TRANSFORM = build_transform_matrices(Filtering(GROUP_ROWS, SEGMENT_ROWS))[OUTPUT].astype(np.float32)
# The microkernel with 6 rows matches a template of 6 columns.
TILE_WIDTH = LANES * max(vectors for vectors, rows in MICROKERNEL_ROWS.items() if rows == 6)
MIN_JOB_POSITIONS = 128


class Scorer:
    """Scores windows with templates (T, rows, columns, features). Not thread-safe: it owns scratch memory."""

    def __init__(self, weights: np.ndarray, biases: np.ndarray) -> None:
        self.templates, self.rows, self.columns, _ = weights.shape
        self.weights, self.biases = _transform_templates(weights), np.array(biases, np.float32)
        _, depth, columns = self.weights.shape
        stride = round_up(max(MIN_JOB_POSITIONS, 16 * self.columns), TILE_WIDTH) + LANES
        # The microkernel's offset tables: the rows and the columns of a, and the rows of out.
        self.tables = np.arange(columns), np.arange(depth) * columns, np.arange(columns) * stride
        self.scratch = (
            workspace.empty((THREAD_COUNT, TERM_COUNT, depth, stride)),
            workspace.empty((THREAD_COUNT, columns, stride)),
            workspace.empty((THREAD_COUNT, self.templates, GROUP_ROWS, stride)),
        )

    def __call__(self, planes: np.ndarray, top: int, rows: int) -> np.ndarray:
        """Scores (T, rows, columns) of `rows` rows of windows in C-contiguous `planes`, from row `top` on."""
        scores = np.empty((self.templates, rows, planes.shape[2] - self.columns + 1), np.float32)
        _compute_scores(planes, top, self.weights, self.biases, scores, self.tables, *self.scratch)
        return scores


def _transform_templates(weights: np.ndarray) -> np.ndarray:
    """Apply the filter transform. The result is (term, segment and feature, template and column)."""
    templates, rows, columns, features = weights.shape
    padded = np.zeros((round_up(rows, SEGMENT_ROWS), features, templates, columns))
    padded[:rows] = weights.transpose(1, 3, 0, 2)
    segments = padded.reshape(ceil_div(rows, SEGMENT_ROWS), SEGMENT_ROWS, -1)
    terms = np.einsum("ti,pik->tpk", FILTER_TRANSFORM, segments)
    return terms.reshape(TERM_COUNT, -1, templates * columns).astype(np.float32, order="C")


@parallel
def _compute_scores(
    worker_slot: int,
    planes: Any,
    top: int,
    weights: Any,
    biases: Any,
    scores: Any,
    tables: Any,
    all_terms: Any,
    all_products: Any,
    all_sums: Any,
) -> None:
    thread_index, width = get_thread_index(worker_slot), planes.shape[2]
    terms, products, sums = all_terms[thread_index], all_products[thread_index], all_sums[thread_index]
    stride = terms.shape[2]
    overlap = width - scores.shape[2]  # A window reads this many cells to the right of its first.
    position_count, positions_per_job = (
        (scores.shape[1] + GROUP_ROWS - 1) // GROUP_ROWS * width,
        stride - LANES - overlap,
    )
    for job in parallel_range(worker_slot, (position_count + positions_per_job - 1) // positions_per_job):
        first = job * positions_per_job
        count = min(positions_per_job + overlap, position_count - first)
        _transform_cells(planes, top, first, count, terms)
        for term in range(TERM_COUNT):
            for j in range(0, count, TILE_WIDTH):
                _multiply_terms(
                    weights[term], get_pointer(terms[term], j), stride, get_pointer(products, j), tables
                )
            _apply_output_transform(products, term, overlap + 1, count - overlap, biases, sums)
        _store_scores(sums, first, count - overlap, width, scores)


@inline_kernel
def _transform_cells(planes: Any, top: int, first: int, count: int, terms: Any) -> None:
    """Fill `terms` (term, segment and feature, position) for `count` positions from `first`."""
    _, features, width = planes.shape
    _, depth, stride = terms.shape
    position = 0
    while position < count:
        group, x = divmod(first + position, width)
        run_length = min(width - x, count - position)
        for segment in range(depth // features):
            for k in range(features):
                offset = ((top + group * GROUP_ROWS + segment * SEGMENT_ROWS) * features + k) * width + x
                target = get_pointer(terms, (segment * features + k) * stride + position)
                for j in range(0, run_length, LANES):
                    remaining = planes.size - offset - j
                    _apply_input_transform(
                        get_pointer(planes, offset + j),
                        features * width,
                        remaining,
                        get_pointer(target, j),
                        depth * stride,
                    )
        position += run_length


@inline_kernel
def _apply_input_transform(cells: Any, row_stride: int, remaining: int, terms: Any, stride: int) -> None:
    """Transform 8 rows into 8 terms. Elements beyond the `remaining` in the array are read as zeros."""
    d0, d1 = load(cells, 0, remaining), load(cells, row_stride, remaining - row_stride)
    d2, d3 = (
        load(cells, 2 * row_stride, remaining - 2 * row_stride),
        load(cells, 3 * row_stride, remaining - 3 * row_stride),
    )
    d4, d5 = (
        load(cells, 4 * row_stride, remaining - 4 * row_stride),
        load(cells, 5 * row_stride, remaining - 5 * row_stride),
    )
    d6, d7 = (
        load(cells, 6 * row_stride, remaining - 6 * row_stride),
        load(cells, 7 * row_stride, remaining - 7 * row_stride),
    )
    store(terms, 0, d6 - d0 + 5.25 * (d2 - d4))
    _store_pair(terms, 1, stride, d2 + d6 - 4.25 * d4, d1 + d5 - 4.25 * d3)
    _store_pair(terms, 3, stride, d6 + 0.25 * d2 - 1.25 * d4, 0.5 * d1 - 2.5 * d3 + 2 * d5)
    _store_pair(terms, 5, stride, d6 + 4 * d2 - 5 * d4, 2 * d1 - 2.5 * d3 + 0.5 * d5)
    store(terms, 7 * stride, d7 - d1 + 5.25 * (d3 - d5))


@inline_kernel
def _store_pair(terms: Any, term: int, stride: int, even: Any, odd: Any) -> None:
    store(terms, term * stride, even + odd)
    store(terms, (term + 1) * stride, even - odd)


@inline_kernel
def _multiply_terms(weights: Any, terms: Any, stride: int, products: Any, tables: Any) -> None:
    """Compute products = weights^T @ terms, for TILE_WIDTH positions."""
    depth, columns = weights.shape
    multiply_panel(
        (get_pointer(weights, 0), get_pointer(tables[0], 0), columns, get_pointer(tables[1], 0), depth),
        (terms, stride),
        (products, get_pointer(tables[2], 0), TILE_WIDTH),
        (False, products, False, products, np.float32(-np.inf)),
        (terms, 0),
    )


@inline_kernel
def _apply_output_transform(
    products: Any, term: int, columns: int, count: int, biases: Any, sums: Any
) -> None:
    """Add one term's contribution to `sums` (template, row of the group, position)."""
    stride = products.shape[1]
    for template in range(len(biases)):
        shifted, rows = (
            get_pointer(products, template * columns * stride),
            get_pointer(sums, template * GROUP_ROWS * stride),
        )
        for j in range(0, count, LANES):
            product = splat(0)
            for column in range(columns):
                product += load(shifted, column * (stride + 1) + j)
            for i in range(GROUP_ROWS):
                partial_sum = load(rows, i * stride + j) if term else splat(biases[template])
                store(rows, i * stride + j, partial_sum + product * OUTPUT_TRANSFORM[i, term])


@inline_kernel
def _store_scores(sums: Any, first: int, count: int, width: int, scores: Any) -> None:
    """Copy `sums` to `scores`, omitting the positions where a window would cross the map's edge."""
    templates, rows, columns = scores.shape
    position = 0
    while position < count:
        group, x = divmod(first + position, width)
        valid_count = min(columns - x, count - position)
        for template in range(templates):
            for i in range(min(GROUP_ROWS, rows - group * GROUP_ROWS)):
                values = load(sums[template, i], position)
                store(scores, (template * rows + group * GROUP_ROWS + i) * columns + x, values, valid_count)
        position += min(LANES, width - x)
