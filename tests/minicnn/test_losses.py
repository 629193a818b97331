from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minicnn as nn

LOSSES = [nn.mse, nn.l1, nn.huber, nn.point_distance, nn.cross_entropy, nn.binary_cross_entropy_with_logits]


@pytest.mark.parametrize(
    "loss, value", [(nn.mse, 25 / 4), (nn.l1, 7 / 4), (nn.huber, 6 / 4), (nn.point_distance, 5 / 2)]
)
def test_known_values(loss, value):
    assert loss([[3, -4, 1, 1]], [[0, 0, 1, 1]])[0] == pytest.approx(value)


def test_cross_entropy_of_known_and_of_huge_logits():
    assert nn.cross_entropy(np.log([[1, 3], [1, 1]]), [1, 0])[0] == pytest.approx(-np.log(0.75 * 0.5) / 2)
    value, gradient = nn.cross_entropy(np.float32([[1e4, -1e4]]), [1])
    assert value == 2e4
    assert gradient.tolist() == [[1, -1]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", [[1], [[0, 1, 0]]])
def test_cross_entropy_accepts_masked_logit(target):
    value, gradient = nn.cross_entropy(np.array([[0, 1, -np.inf]]), target)
    assert value == pytest.approx(0.31326, abs=1e-4)
    assert_allclose(gradient, [[0.26894, -0.26894, 0]], atol=1e-4)


def test_cross_entropy_of_masked_target_class_is_infinite():
    assert nn.cross_entropy(np.array([[0, 1, -np.inf]]), [2])[0] == np.inf


def test_cross_entropy_ignores_fully_masked_row_without_target():
    value, gradient = nn.cross_entropy(np.array([[0, 0], [-np.inf, -np.inf]]), [0, np.nan])
    assert value == pytest.approx(np.log(2))
    assert gradient.tolist() == [[-0.5, 0.5], [0, 0]]


@pytest.mark.parametrize("loss", LOSSES)
def test_unknown_targets_get_no_gradient_and_stay_out_of_the_mean(loss):
    prediction, target = np.random.default_rng(0).random((2, 5, 4), np.float32)
    target[[1, 3]] = np.nan
    before = prediction.copy(), target.copy()
    value, gradient = loss(prediction, target)
    known_value, known_gradient = loss(prediction[::2], target[::2])
    assert type(value) is float
    assert value == pytest.approx(known_value)
    assert gradient.dtype == np.float32
    assert_allclose(gradient[::2], known_gradient, rtol=1e-6)
    assert not gradient[[1, 3]].any()
    assert_array_equal((prediction, target), before)


def test_point_with_one_unknown_coordinate_is_unknown():
    value, gradient = nn.point_distance([[[3, 4], [1, 1]]], [[[0, 0], [np.nan, 0]]])
    assert value == 5
    assert_allclose(gradient, [[[0.6, 0.8], [0, 0]]])


@pytest.mark.parametrize("loss", LOSSES)
def test_batch_with_no_known_target_has_loss_zero(loss):
    value, gradient = loss(np.ones((3, 2)), np.full((3, 2), np.nan))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("shapes", [((4, 1), (4,)), ((4,), (4, 1)), ((4, 2), (1, 2)), ((4, 2), (4, 1))])
def test_loss_never_broadcasts(loss, shapes):
    with pytest.raises(ValueError) as error:
        loss(*map(np.zeros, shapes))
    assert all(str(shape) in str(error.value) for shape in shapes)


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.inf])
def test_invalid_class_index_is_named(label):
    with pytest.raises(ValueError, match=f"class {label}.*0 to 2"):
        nn.cross_entropy(np.zeros((2, 3)), [0, label])


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_narrow_dtypes_do_not_overflow(dtype):
    assert nn.mse(np.zeros((9, 2), dtype), np.full((9, 2), 200, dtype))[0] == 40_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss, torch_name, options",
    [
        (nn.huber, "huber_loss", {}),
        (nn.huber, "huber_loss", {"delta": 0.3}),
        (nn.binary_cross_entropy_with_logits, "binary_cross_entropy_with_logits", {}),
    ],
)
def test_value_and_gradient_match_pytorch(loss, torch_name, options):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    prediction, target = rng.normal(scale=3, size=(6, 5)), rng.random((6, 5))
    inputs = torch.tensor(prediction, requires_grad=True)
    expected = getattr(torch.nn.functional, torch_name)(inputs, torch.tensor(target), **options)
    expected.backward()
    value, gradient = loss(prediction, target, **options)
    assert value == pytest.approx(expected.item(), rel=1e-12)
    assert_allclose(gradient, inputs.grad, atol=1e-15)


@pytest.mark.parametrize("loss", [partial(nn.huber, delta=0.7), nn.binary_cross_entropy_with_logits])
def test_gradient_matches_finite_differences(loss):
    rng, epsilon = np.random.default_rng(0), 1e-6
    prediction, target = rng.normal(size=12), rng.random(12)
    differences = [
        loss(prediction + h, target)[0] - loss(prediction - h, target)[0] for h in epsilon * np.eye(12)
    ]
    assert_allclose(loss(prediction, target)[1], np.divide(differences, 2 * epsilon), atol=1e-8)


@pytest.mark.filterwarnings("error")
def test_binary_cross_entropy_accepts_huge_and_infinite_logits():
    value, gradient = nn.binary_cross_entropy_with_logits(
        np.float32([1e4, -1e4, np.inf, -np.inf]), [0, 0, 1, 0]
    )
    assert value == 2500
    assert gradient.tolist() == [0.25, 0, 0, 0]


@pytest.mark.parametrize("label", [-1, 255])
def test_binary_cross_entropy_rejects_target_that_is_no_probability(label):
    with pytest.raises(ValueError, match=f"holds {label}"):
        nn.binary_cross_entropy_with_logits([0, 0], [1, label])


@pytest.mark.parametrize("class_count", [3, 200])
def test_cross_entropy_matches_its_definition_in_both_memory_orders(class_count):
    logits, classes = (
        np.random.default_rng(0).normal(size=(4, class_count)),
        np.array([2, 0, class_count - 1, 2]),
    )
    probabilities, one_hot = (
        np.exp(logits) / np.exp(logits).sum(1, keepdims=True),
        np.eye(class_count)[classes],
    )
    for target in (classes, one_hot):
        value, gradient = nn.cross_entropy(logits, target)
        assert value == pytest.approx(-np.log(probabilities[np.arange(4), classes]).mean())
        assert_allclose(gradient, (probabilities - one_hot) / 4)
