"""Cases that cover every microkernel shape. test_memory_safety.py reruns them for other vector widths."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minicnn as nn
from hogsvm.features import hog, hog_reference
from hogsvm.image_pyramid import pyramid, resize_reference
from hogsvm.kernels.scores import Scorer
from hogsvm.sliding_window import scores_reference
from minicnn.kernels.convolution import selection
from minicnn.kernels.convolution.winograd_plan import list_tiles
from minicnn.kernels.gemm import matmul
from minicnn.kernels.gemm.microkernel import MICROKERNEL_ROWS
from minicnn.kernels.runtime.cpu import LANES
from minicnn.keypoints.network import SoftArgmax
from minicnn.warping import warp, warp_reference
from tests.minicnn.kernels.test_accelerated_layers import (
    assert_close,
    check_against_reference,
    check_pooled_convolution,
)
from tests.minicnn.kernels.test_optimizers import RULES, check_rule

pytestmark = pytest.mark.slow

# For each microkernel width, and one more: a last vector with 1, LANES - 1 and LANES lanes.
WIDTHS = [
    vectors * LANES - unused_lanes
    for vectors in range(1, len(MICROKERNEL_ROWS) + 2)
    for unused_lanes in (LANES - 1, 1, 0)
]


@pytest.fixture(autouse=True)
def force_direct_convolution(monkeypatch):
    nn.seed(0)
    monkeypatch.setattr(selection, "select_tile", lambda *_: selection.DIRECT)


@pytest.mark.parametrize("vectors", MICROKERNEL_ROWS)
def test_each_microkernel_with_every_row_and_column_count(vectors):
    rng = np.random.default_rng(0)
    for rows in range(1, MICROKERNEL_ROWS[vectors] + 2):
        for columns in range((vectors - 1) * LANES + 1, vectors * LANES + 1):
            a, b = rng.random((rows, 5), np.float32), rng.random((5, columns), np.float32)
            width, out = vectors * LANES, np.empty((rows, columns), np.float32)
            plan = matmul._plan_matmul(rows, 5, columns, False)._replace(width=width, column_block=width)
            matmul.run_gemm(plan, a, b, out)
            assert_close(out, a @ b, f"{rows} × {columns}")


@pytest.mark.parametrize("width", WIDTHS)
def test_direct_convolution_and_linear_layers(width):
    check_against_reference(nn.Conv2d(3, width, 3, padding=1), (2, 9, 37, 3))
    check_against_reference(nn.Conv2d(width, 5, (3, 2), stride=2), (1, 8, 7, width))
    check_against_reference(nn.Linear(300, width), (3, 300))


def test_convolution_in_many_jobs_with_few_filters():
    check_against_reference(nn.Conv2d(1, 2, 3), (4, 61, 83, 1))


@pytest.mark.parametrize("channels", [1, LANES - 1, LANES, LANES + 1])
def test_sparse_gradients_before_max_pooling(channels):
    layers = nn.Conv2d(channels, 3, (3, 1)), nn.ReLU(), nn.MaxPool2d(2)
    check_pooled_convolution(layers, (2, 40, 38, channels), "sparse")


@pytest.mark.parametrize("width", WIDTHS)
def test_winograd(width, monkeypatch):
    monkeypatch.setattr(
        selection, "select_tile", lambda geometry, *_: list_tiles((3, 3), geometry.stride)[-1]
    )
    check_against_reference(nn.Conv2d(LANES + 3, width, 3, 2, padding=1), (2, 17, 9, LANES + 3))
    check_against_reference(nn.Conv2d(LANES + 3, width, 3, padding=1), (2, 7, 9, LANES + 3))
    check_against_reference(nn.Residual(nn.Conv2d(width, width, 3, padding=1)), (1, 5, 3, width))
    check_against_reference(nn.Conv2d(67, width, 3, padding=1), (1, 5, 3, 67))  # Two sets of channels.


@pytest.mark.parametrize("channels", [1, LANES - 1, LANES, 2 * LANES + 1])
def test_pooling_batch_norm_and_elementwise_layers(channels):
    for layer in (
        *(nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1), nn.GlobalAvgPool()),
        *(nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.BasicBlock(channels, channels)),
        nn.Sequential(nn.BatchNorm(channels), nn.ReLU(), nn.MaxPool2d(2)),
    ):
        check_against_reference(layer, (2, 7, 9, channels))


@pytest.mark.parametrize("point_count", [1, LANES - 1, LANES, 2 * LANES + 1])
@pytest.mark.parametrize("sides", [(1, 1), (5, 9), (40, 3)])
def test_soft_argmax(point_count, sides):
    check_against_reference(SoftArgmax(), (3, *sides, 3 * point_count))


@pytest.mark.parametrize("rule", ["momentum", "AdamW"])
def test_optimizers(rule):
    check_rule(RULES[rule], (2 * LANES + 3,))


@pytest.mark.parametrize("shape", [(12, 12), (37, 53), (20, 131)])
def test_hog_resizing_and_warping(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for cell_size in (3, 6):
        assert np.abs(hog(pixels, cell_size) - hog_reference(pixels, cell_size)).mean() < 1e-4
    for level, scale in pyramid(pixels, ratio=0.6, start=1.3, min_side=min(shape) // 3):
        assert_allclose(level, resize_reference(pixels, scale, level.shape), atol=1e-4)
    matrices = [[[0.9, 0.3, -2], [-0.3, 0.9, 4]], [[3, 0, -5], [0, 2.5, 0]]]
    assert_allclose(warp(pixels, matrices, (9, 19)), warp_reference(pixels, matrices, (9, 19)), atol=1e-4)


@pytest.mark.parametrize("grid, window", [((6, 6), (6, 6)), ((13, 41), (6, 6)), ((17, 150), (7, 3))])
def test_window_scores(grid, window):
    rng = np.random.default_rng(0)
    cells, weights = rng.random((*grid, 31), np.float32), rng.normal(size=(2, *window, 31))
    scores = Scorer(weights, [1, -2])(cells.transpose(0, 2, 1).copy(), 0, grid[0] - window[0] + 1)
    assert_close(scores.transpose(1, 2, 0), scores_reference(cells, weights, np.array([1, -2])), "scores")
