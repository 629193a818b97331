"""Depthwise, grouped, dilated and transposed convolutions against their NumPy references."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minicnn as nn
from minicnn.kernels.convolution import transposed, winograd_plan
from minicnn.kernels.runtime.cpu import LANES
from tests.minicnn.kernels.test_accelerated_layers import check_against_reference

# They reach the blocks of 1, 2 and 4 vectors, and a partial vector.
CHANNEL_COUNTS = [2, LANES - 1, LANES, 2 * LANES + 1, 7 * LANES + 3]
batch_sizes, channel_counts = st.integers(1, 3), st.sampled_from(CHANNEL_COUNTS)


def draw_pairs(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


def check_convolution(layer, n, extra):
    """The input has the smallest size that fits a window, plus `extra`."""
    axes = zip(layer.kernel_size, layer.dilation, layer.padding, extra, strict=True)
    sizes = (max(1, d * (k - 1) + 1 - 2 * p) + e for k, d, p, e in axes)
    check_against_reference(layer, (n, *sizes, layer.in_channels))


@pytest.mark.slow
@given(batch_sizes, channel_counts, draw_pairs(0, 9), draw_pairs(1, 5), draw_pairs(1, 3), draw_pairs(0, 4))
def test_depthwise_convolution(n, channels, extra, kernel_size, stride, padding):
    check_convolution(nn.Conv2d(channels, channels, kernel_size, stride, padding, groups=channels), n, extra)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("channels", [2, LANES, 2 * LANES + 1])
@pytest.mark.parametrize("size", [(1, 1), (1, 5), (5, 1), (2, 2), (37, 50)])
def test_depthwise_3x3_convolution(size, channels, stride):
    layer = nn.Conv2d(channels, channels, 3, stride, 1, bias=False, groups=channels)
    check_against_reference(layer, (3, *size, channels))


@pytest.mark.slow
@given(
    batch_sizes,
    st.sampled_from([2, 3, 12]),
    st.sampled_from([1, 3, 17]),
    st.sampled_from([2, 5, 16]),
    st.data(),
)
def test_grouped_convolution(n, groups, group_inputs, group_outputs, data):
    sizes = data.draw(draw_pairs(1, 3)), data.draw(draw_pairs(1, 2)), data.draw(draw_pairs(0, 2))
    layer = nn.Conv2d(
        groups * group_inputs, groups * group_outputs, *sizes, data.draw(st.booleans()), groups=groups
    )
    check_convolution(layer, n, data.draw(draw_pairs(0, 6)))


@pytest.mark.slow
@settings(max_examples=50)
@given(batch_sizes, st.sampled_from([1, 2, 10]), draw_pairs(1, 6), draw_pairs(1, 4), st.data())
def test_dilated_convolution(n, groups, dilation, stride, data):
    kernel_size, padding = data.draw(draw_pairs(1, 3)), data.draw(draw_pairs(0, 6))
    layer = nn.Conv2d(10, 10, kernel_size, stride, padding, groups=groups, dilation=dilation)
    check_convolution(layer, n, data.draw(draw_pairs(0, 14)))


@pytest.mark.slow
@settings(max_examples=60)
@given(batch_sizes, st.sampled_from([1, 3, 2 * LANES + 1]), draw_pairs(1, 5), draw_pairs(1, 4), st.data())
def test_transposed_convolution(n, out_channels, kernel_size, stride, data):
    padding, extra, bias = data.draw(draw_pairs(0, 3)), data.draw(draw_pairs(0, 5)), data.draw(st.booleans())
    output_padding = [data.draw(st.integers(0, limit - 1)) for limit in stride]
    layer = nn.ConvTranspose2d(5, out_channels, kernel_size, stride, padding, output_padding, bias=bias)
    check_against_reference(layer, (n, *(1 + 2 * p + e for p, e in zip(padding, extra, strict=True)), 5))


@pytest.mark.slow
@pytest.mark.parametrize("tile", winograd_plan.list_tiles((2, 2), (1, 1)))
@pytest.mark.parametrize(
    "shape, padding, output_padding", [((3, 7, 9, 19), 1, 0), ((1, 1, 4, 2), (0, 3), (0, 1))]
)
def test_transposed_convolution_by_winograd(tile, shape, padding, output_padding, monkeypatch):
    monkeypatch.setattr(transposed, "_select_tile", lambda *_: tile)
    monkeypatch.setattr(transposed, "_plan_subpixels", transposed._plan_subpixels.__wrapped__)
    layer = nn.ConvTranspose2d(shape[3], 11, 4, 2, padding, output_padding)
    check_against_reference(nn.Sequential(layer, nn.ReLU()), shape)


VARIANTS = {
    "depthwise": lambda c: nn.Conv2d(c, c, 3, padding=1, groups=c),
    "depthwise 5×5": lambda c: nn.Conv2d(c, c, 5, padding=2, groups=c),
    "grouped": lambda c: nn.Conv2d(c, c, 3, padding=1, groups=2),
    "dilated": lambda c: nn.Conv2d(c, c, 3, padding=2, dilation=2),
    "transposed": lambda c: nn.Sequential(nn.AvgPool2d(2), nn.ConvTranspose2d(c, c, 4, 2, 1)),
    "transposed without bias": lambda c: nn.ConvTranspose2d(c, c, 3, padding=1, bias=False),
}


@pytest.mark.parametrize("channels", [4, 40])
@pytest.mark.parametrize("name", VARIANTS)
def test_fusion_with_neighbours(name, channels):
    def create():
        return VARIANTS[name](channels)

    network = nn.Sequential(
        *(create(), nn.ReLU(), create(), nn.BatchNorm(channels), nn.ReLU()),
        *(nn.Residual(create()), nn.ReLU(), create(), nn.MaxPool2d(2)),
    )
    check_against_reference(network, (2, 6, 8, channels))


@pytest.mark.parametrize("name", VARIANTS)
def test_frozen_convolution_accepts_several_input_shapes(name):
    layer = VARIANTS[name](40)
    frozen = layer.freeze()
    for shape in [(1, 2, 2, 40), (3, 20, 24, 40)]:
        x = np.random.default_rng(0).normal(size=shape)
        np.testing.assert_allclose(frozen.predict(x), layer.astype(np.float64).predict(x), atol=1e-4)
