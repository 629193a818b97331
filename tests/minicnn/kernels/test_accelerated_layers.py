"""Each accelerated layer against its NumPy reference, on shapes that leave partial tiles and vectors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minicnn import layers as nn
from minicnn.kernels.convolution import direct, selection, winograd, winograd_filters, winograd_plan
from minicnn.kernels.elementwise import EMPTY_ARRAY, NO_CLAMP

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4

batches = st.sampled_from([1, 2, 3, 9])
channels = st.sampled_from([1, 2, 3, 4, 7, 12, 16, 17, 33, 48, 70])
seeds = st.integers(0, 2**32)


def integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_close(actual, reference, name, scale=0.0):
    assert actual.shape == reference.shape, name
    error = np.abs(actual - reference).max() / max(np.abs(reference).max(), scale, 1e-30)
    assert error < TOLERANCE, f"{name} has a relative error of {error:.1e}"


def check_against_reference(layer, shape, seed=0, training=True, offset=0.0):
    """Both passes, every gradient and the frozen copy agree with the float64 reference."""
    rng = np.random.default_rng(seed)
    for norm in layer.iter_layers():
        if isinstance(norm, nn.BatchNorm):
            for member in (norm.weight, norm.bias, norm.running_mean):
                member.value = rng.normal(size=member.value.shape)
            norm.running_var.value = rng.uniform(0.5, 2, norm.num_features)
    reference = layer.astype(np.float64)
    x = (offset + rng.normal(size=shape)).astype(np.float32)
    expected, reference_saved = reference.forward(x, training)
    y, saved = layer.forward(x, training)
    dy = rng.normal(size=y.shape).astype(np.float32)
    assert y.dtype == np.float32
    assert expected.dtype == np.float64
    assert_close(y, expected, "y")
    for _ in range(2):  # The second gradient adds to the first.
        assert_close(layer.backward(dy, saved), reference.backward(dy, reference_saved), "dx")
        # A bias before batch norm has a gradient of exactly 0, so its error is relative to the largest
        # gradient.
        max_gradient = max((np.abs(member.grad).max() for member in reference.parameters()), default=0)
        for (name, parameter), expected_parameter in zip(
            layer.named_parameters().items(), reference.parameters(), strict=True
        ):
            assert_close(
                parameter.grad, expected_parameter.grad, name, max_gradient if name.endswith("bias") else 0
            )
    for name, value in reference.state_dict().items():
        assert_close(layer.state_dict()[name], value, name)
    assert_close(layer.predict(x), reference.predict(x), "predict")
    assert_close(layer.freeze().predict(x), reference.predict(x), "frozen predict")


@pytest.fixture(autouse=True)
def seed_layers():
    nn.seed(0)


@settings(max_examples=120)
@given(
    batches,
    integer_pairs(0, 19),
    channels,
    channels,
    integer_pairs(1, 5),
    integer_pairs(1, 3),
    integer_pairs(0, 3),
    st.booleans(),
    seeds,
)
def test_convolution(n, extra, in_channels, out_channels, kernel, stride, padding, bias, seed):
    sides = (max(1, k - 2 * p) + e for k, p, e in zip(kernel, padding, extra, strict=True))
    check_against_reference(
        nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias), (n, *sides, in_channels), seed
    )


WINOGRAD_TILES = [
    pytest.param(kernel, stride, tile, id=f"kernel {kernel}, stride {stride}, tile {tile.size}")
    for kernel, stride in winograd_plan.TILE_SHAPES
    for tile in winograd_plan.list_tiles((kernel, kernel), (stride, stride))
]


@pytest.mark.parametrize("kernel, stride, tile", WINOGRAD_TILES)
@given(
    n=batches,
    extra=integer_pairs(0, 13),
    in_channels=channels,
    out_channels=channels,
    padding=integer_pairs(0, 4),
    seed=seeds,
)
def test_every_winograd_tile(kernel, stride, tile, n, extra, in_channels, out_channels, padding, seed):
    sides = (max(1, kernel - 2 * p) + e for p, e in zip(padding, extra, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "select_tile", lambda *_: tile)
        check_against_reference(
            nn.Conv2d(in_channels, out_channels, kernel, stride, padding), (n, *sides, in_channels), seed
        )


@pytest.mark.parametrize("kernel, stride, tile", WINOGRAD_TILES)
@pytest.mark.parametrize("shape, out_channels", [((2, 31, 44, 9), 27), ((1, 14, 13, 520), 130)])
def test_winograd_tile_on_large_layers(kernel, stride, tile, shape, out_channels, monkeypatch):
    monkeypatch.setattr(selection, "select_tile", lambda *_: tile)
    check_against_reference(nn.Conv2d(shape[3], out_channels, kernel, stride, padding=1), shape, offset=1.0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape, filters", [((1, 5, 4, 65), 25), ((3, 28, 28, 200), 150)])
def test_winograd_with_few_tiles_fuses_the_filter_transform_unless_frozen(shape, filters, frozen):
    geometry = direct.compute_geometry(shape, (3, 3, shape[3], filters), (1, 1), (1, 1))
    tile, rng = winograd_plan.list_tiles((3, 3), (1, 1))[1], np.random.default_rng(0)
    assert winograd_plan.build_plan(geometry, tile, False, frozen).fused != frozen
    shapes = geometry.x, geometry.weight, filters, geometry.y
    operands = [rng.standard_normal(each, np.float32) for each in shapes]
    y = winograd.convolve(geometry, tile, *operands, 0.0, {} if frozen else None)
    assert_close(y, direct.convolve(geometry, *operands, 0.0, None), "y")


def test_very_wide_layer_gets_a_precise_tile():
    geometry = direct.compute_geometry((32, 14, 14, 2048), (3, 3, 2048, 256), (1, 1), (1, 1))
    assert selection.select_tile(geometry).size in [(4, 4), (5, 5)]


def test_frozen_layer_keeps_only_the_latest_transformed_filters():
    geometry = direct.compute_geometry((1, 9, 9, 5), (3, 3, 5, 6), (1, 1), (1, 1))
    x, weight = (np.random.default_rng(0).random(shape, np.float32) for shape in geometry[:2])
    expected, packed = selection.convolve(geometry, x, weight), {"direct": None}
    for tile in 2 * winograd_plan.list_tiles((3, 3), (1, 1)):
        y = winograd.convolve(geometry, tile, x, weight, EMPTY_ARRAY, EMPTY_ARRAY, NO_CLAMP, packed)
        assert_close(y, expected, "y")
    assert "direct" in packed
    assert len(packed) == 1 + winograd_filters.MAX_PACKINGS


@pytest.mark.parametrize(
    "shape, out_channels, kernel, stride",
    [
        ((4, 61, 83, 1), 4, 3, 1),
        ((4, 41, 59, 4), 8, 5, 1),
        ((2, 63, 81, 1), 12, 7, 1),
        ((2, 64, 67, 3), 5, 7, 2),
        ((3, 45, 50, 24), 32, 5, 1),
        ((9, 30, 31, 40), 150, 3, 1),
        ((2, 14, 14, 256), 200, 3, 1),
        ((5, 15, 15, 130), 260, 3, 2),
        ((1, 7, 7, 520), 130, 3, 1),
        ((2, 20, 21, 32), 64, 7, 1),
    ],
)
def test_convolution_in_many_jobs(shape, out_channels, kernel, stride):
    check_against_reference(nn.Conv2d(shape[3], out_channels, kernel, stride, kernel // 2), shape, offset=1.0)


def check_pooled_convolution(layers, shape, method, seed=0):
    """Check `layers` against the reference, also as a network's first layers, which compute no dx."""
    network, x = nn.Sequential(*layers), np.random.default_rng(seed).normal(size=shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minicnn.kernels.convolution.selection.is_sparse_faster", lambda *_: method == "sparse")
        accelerated, reference = network.astype(np.float32), network.astype(np.float64)
        for variant in (accelerated, reference):
            y, backward = variant.start_training_step(x)
            backward(np.cos(np.arange(y.size)).reshape(y.shape))
        for actual, expected_parameter in zip(accelerated.parameters(), reference.parameters(), strict=True):
            assert_close(actual.grad, expected_parameter.grad, "the first layer's gradient", scale=1)
        check_against_reference(network, shape, seed)


@pytest.mark.parametrize("method", ["sparse", "dense"])
@given(
    n=batches,
    in_channels=channels,
    out_channels=channels,
    flags=integer_pairs(0, 1),
    data=st.data(),
    seed=seeds,
)
def test_convolution_before_max_pooling(method, n, in_channels, out_channels, flags, data, seed):
    kernel, stride, window, pool_stride = (data.draw(integer_pairs(1, maximum)) for maximum in (5, 2, 3, 3))
    (padding, extra), (bias, relu) = (data.draw(integer_pairs(0, maximum)) for maximum in (2, 12)), flags
    layers = [nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bool(bias)), *[nn.ReLU()][:relu]]
    sides = (k + (w - 1) * s + e for k, w, s, e in zip(kernel, window, stride, extra, strict=True))
    check_pooled_convolution(
        [*layers, nn.MaxPool2d(window, pool_stride)], (n, *sides, in_channels), method, seed
    )


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(16)])
def test_pooled_convolution_with_few_channels_in_many_blocks(pool):
    check_against_reference(nn.Sequential(nn.Conv2d(1, 3, 7, padding=3), nn.ReLU(), pool), (3, 63, 81, 1))


@given(st.sampled_from([1, 2, 8, 13, 70, 1500]), st.integers(1, 700), st.integers(1, 400), st.booleans())
def test_linear(n, in_channels, out_channels, bias):
    check_against_reference(nn.Linear(in_channels, out_channels, bias), (n, in_channels))


@given(st.lists(st.integers(3, 21), min_size=1, max_size=3), channels, st.booleans(), seeds)
def test_batch_norm(sides, features, training, seed):
    check_against_reference(nn.BatchNorm(features), (*sides, features), seed, training)


def test_batch_norm_keeps_its_precision_when_the_mean_is_large():
    check_against_reference(nn.BatchNorm(5), (8, 40, 40, 5), offset=300.0)


@pytest.mark.parametrize("kind", [nn.MaxPool2d, nn.AvgPool2d])
@given(
    n=batches,
    extra=integer_pairs(0, 11),
    depth=channels,
    kernel=integer_pairs(1, 4),
    stride=integer_pairs(1, 4),
    pad=st.booleans(),
)
def test_pooling(kind, n, extra, depth, kernel, stride, pad):
    layer = kind(kernel, stride, (kernel[0] // 2, kernel[1] // 2) if pad else 0)
    check_against_reference(layer, (n, kernel[0] + extra[0], kernel[1] + extra[1], depth))


def test_max_pooling_window_too_large_for_uint8_indices():
    check_against_reference(nn.MaxPool2d(17), (2, 35, 18, 40))


def test_max_pooling_selects_the_first_tie_and_propagates_nan():
    layer, x = nn.MaxPool2d(2), np.ones((1, 2, 4, 1))
    x[0, 0, 3] = np.nan
    y, saved = layer.forward(x, True)
    np.testing.assert_array_equal(y.ravel(), [1, np.nan])
    np.testing.assert_array_equal(layer.backward(np.ones(y.shape), saved).ravel(), [1, 0, 0, 1, 0, 0, 0, 0])


@pytest.mark.parametrize("make_layer", [nn.ReLU, nn.Flatten, nn.GlobalAvgPool, lambda: nn.Dropout(0.3)])
@given(n=batches, sides=integer_pairs(1, 19), depth=channels)
def test_layers_without_weights(make_layer, n, sides, depth):
    check_against_reference(make_layer(), (n, *sides, depth))


LAYER_FACTORIES = {
    "conv": lambda c: nn.Conv2d(c, c, 3, padding=1),
    "norm": nn.BatchNorm,
    "relu": lambda c: nn.ReLU(),
    "max": lambda c: nn.MaxPool2d(3, stride=1, padding=1),
    "mean": lambda c: nn.AvgPool2d(3, stride=1, padding=1),
    "block": lambda c: nn.BasicBlock(c, c),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    "sequence",
    [
        "conv relu",
        "conv relu max",
        "conv max relu",
        "conv relu norm",
        "conv norm",
        "conv norm relu",
        "conv norm relu max",
        "conv norm max relu",
        "norm max",
        "norm relu norm relu conv",
        "relu relu max mean",
        "block relu max block",
    ],
)
def test_fused_layers_match_the_unfused_reference(sequence, residual, training):
    network = nn.Sequential(*(LAYER_FACTORIES[name](19) for name in sequence.split()))
    if residual:
        network = nn.Sequential(nn.Residual(network), nn.ReLU())
    check_against_reference(network, (3, 6, 7, 19), training=training)


def test_network_with_a_strided_block_and_a_normalized_head():
    stem = nn.Conv2d(1, 8, 7, 2, 3), nn.BatchNorm(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.Flatten(), nn.Linear(180, 30), nn.BatchNorm(30), nn.ReLU(), nn.Linear(30, 3)
    check_against_reference(nn.Sequential(*stem, nn.BasicBlock(8, 20, stride=2), *head), (6, 23, 21, 1))


def test_fusion_never_skips_an_override():
    class Doubled(nn.ReLU):
        def forward(self, x, training):
            y, saved = super().forward(x, training)
            return 2 * y, saved

        def backward(self, dy, saved):
            return 2 * dy * (saved > 0)

    check_against_reference(nn.Sequential(nn.Conv2d(3, 5, 3), Doubled(), nn.MaxPool2d(2)), (2, 8, 9, 3))
