"""Loss functions. Each takes `(prediction, target)`, and returns its value and its gradient.

Any function of that form can train a network. In these, a NaN target means unknown: it gets no gradient, and
the mean is over the m known targets. If none is known, the loss is 0.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from minicnn.checks import Array, as_bounded_float, as_real_array
from minicnn.layers.activations import compute_sigmoid

type Loss = Callable[[Array, Array], tuple[float, Array]]

MIN_CONTIGUOUS_CLASSES = 64


def mse(prediction: ArrayLike, target: ArrayLike) -> tuple[float, Array]:
    """Mean squared error.

    Args:
        prediction: The network's output, of any shape.
        target: The expected output, of the same shape. NaN marks an unknown value.

    Returns:
        The loss, and its gradient with respect to `prediction`.

    Raises:
        ValueError: If the shapes differ.

    Backward:
        With e = prediction - target, the loss is sum(e²) / m. Each prediction is in one term only, so
            dprediction = 2 e / m

    Example:
        >>> loss, gradient = mse([1, 3], [1, 1])
        >>> loss, gradient.tolist()
        (2.0, [0.0, 2.0])
    """
    error, m = _compute_known_errors(*_as_matching_arrays(prediction, target))
    return _sum_all(error * error) / m, error * (2 / m)


def l1(prediction: ArrayLike, target: ArrayLike) -> tuple[float, Array]:
    """Mean absolute error.

    Args:
        prediction: The network's output, of any shape.
        target: The expected output, of the same shape. NaN marks an unknown value.

    Returns:
        The loss, and its gradient with respect to `prediction`.

    Raises:
        ValueError: If the shapes differ.

    Backward:
        With e = prediction - target, the loss is sum(|e|) / m. The derivative of |e| is the sign of e, which
        is taken as 0 at the non-differentiable point:
            dprediction = sign(e) / m
    """
    error, m = _compute_known_errors(*_as_matching_arrays(prediction, target))
    return _sum_all(np.abs(error)) / m, np.sign(error) / m


def huber(prediction: ArrayLike, target: ArrayLike, delta: float = 1.0) -> tuple[float, Array]:
    """Huber loss: quadratic for small errors and linear for large ones, so that outliers count less.

    Args:
        prediction: The network's output, of any shape.
        target: The expected output, of the same shape. NaN marks an unknown value.
        delta: The error at which it turns linear. For `fit`, set it with `functools.partial`.

    Returns:
        The loss, and its gradient with respect to `prediction`.

    Raises:
        ValueError: If the shapes differ.

    Backward:
        With e = prediction - target, a term is e² / 2 where |e| <= delta, and delta (|e| - delta / 2)
        elsewhere. The derivatives are e and delta sign(e), which together are e clipped to ±delta:
            dprediction = clip(e, -delta, delta) / m

    References:
        Huber (1964), "Robust Estimation of a Location Parameter".

    Example:
        >>> loss, gradient = huber([0.5, 10], [0, 0])
        >>> loss, gradient.tolist()
        (4.8125, [0.25, 0.5])
    """
    delta = as_bounded_float("delta", delta, 1e-30)
    error, m = _compute_known_errors(*_as_matching_arrays(prediction, target))
    clipped = np.clip(error, -delta, delta)
    return _sum_all(clipped * (error - clipped / 2)) / m, clipped / m


def point_distance(prediction: ArrayLike, target: ArrayLike) -> tuple[float, Array]:
    """Mean Euclidean distance between predicted and true points.

    Args:
        prediction: The points, as (N, K, 2) or as rows of x0, y0, x1, y1, ...
        target: The true points, of the same shape. A point with a NaN coordinate is unknown.

    Returns:
        The loss, and its gradient with respect to `prediction`.

    Raises:
        ValueError: If the shapes differ, or the size of the last axis is odd.

    Backward:
        A point with the error e = (ex, ey) has the distance d = sqrt(ex² + ey²), and the loss is sum(d) / m.
        The derivative of d with respect to ex is ex / d, and likewise for ey: a unit vector, or 0 if d = 0.
            dprediction = e / (d m)

    Example:
        >>> point_distance([[3, 4]], [[0, 0]])[0]
        5.0
    """
    prediction, target = _as_matching_arrays(prediction, target)
    if prediction.shape[-1] % 2:
        raise ValueError(f"The points have shape {prediction.shape}; the last axis must hold x, y pairs.")
    points = target.reshape(-1, 2)
    unknown = np.isnan(points[:, 0] + points[:, 1])
    error = prediction.reshape(-1, 2) - points
    m = _zero_unknown(error, unknown)
    distance = np.hypot(error[:, :1], error[:, 1:])
    gradient = error / (np.where(distance > 0, distance, 1) * m)
    return _sum_all(distance) / m, gradient.reshape(prediction.shape)


def cross_entropy(prediction: ArrayLike, target: ArrayLike) -> tuple[float, Array]:
    """Softmax cross-entropy: the mean negative log-probability of the true class.

    Args:
        prediction: The logits z, (N, ..., classes). A logit of -inf masks its class.
        target: A class index for each row of logits, (N, ...), or a row t of probabilities,
            (N, ..., classes). NaN marks an unknown row.

    Returns:
        The loss, and its gradient with respect to `prediction`.

    Raises:
        ValueError: If the shapes do not match, there is only one class, or a class index is out of range.

    Backward:
        A class index stands for a one-hot row t. Softmax converts logits to probabilities:
            p = exp(z) / sum(exp(z)),   loss of a row = -sum(t log p) = sum(t) log sum(exp(z)) - sum(t z)
        The derivative of log sum(exp(z)) with respect to z_i is p_i. So, over m rows,
            dz = (p sum(t) - t) / m,   where sum(t) is normally 1

    Example:
        >>> loss, gradient = cross_entropy([[0, 0]], [1])
        >>> round(loss, 3), gradient.tolist()
        (0.693, [[0.5, -0.5]])
    """
    z = _as_prediction_array(prediction)
    if z.ndim < 2 or z.shape[-1] < 2:
        raise ValueError(
            f"The logits have shape {z.shape} and the target {np.shape(target)}; "
            "cross_entropy needs logits of shape (N, classes), with two classes or more."
        )
    t = _to_class_probabilities(as_real_array("The target", target), z)
    shape, z = z.shape, _copy_to_matrix(z)
    unknown = np.isnan(t.max(axis=-1))
    m = _zero_unknown(t, unknown)
    _zero_unknown(z, unknown)  # A row without a target may have every class masked.
    z -= z.max(axis=-1, keepdims=True)  # Leaves p as it is, and exp cannot overflow.
    exponentials = np.exp(z)
    totals = exponentials.sum(axis=-1, keepdims=True)
    log_p = np.subtract(z, np.log(totals), out=z)
    dz = np.multiply(exponentials, t.sum(axis=-1, keepdims=True) / totals, out=exponentials)
    dz -= t
    dz /= m
    return (0 - _sum_products(t, log_p)) / m, np.ascontiguousarray(dz).reshape(shape)


def binary_cross_entropy_with_logits(prediction: ArrayLike, target: ArrayLike) -> tuple[float, Array]:
    """Sigmoid cross-entropy, for outputs that are each an independent binary classification, such as a mask.

    Args:
        prediction: The logits z, of any shape. The network must not end in a `Sigmoid`.
        target: The probabilities t, from 0 to 1, of the same shape. NaN marks an unknown value.

    Returns:
        The loss, and its gradient with respect to `prediction`.

    Raises:
        ValueError: If the shapes differ, or a target is outside 0 to 1.

    Backward:
        With p = sigmoid(z), a term is -t log(p) - (1 - t) log(1 - p) = log(1 + exp(z)) - t z.
        The derivative of log(1 + exp(z)) is p, so
            dz = (p - t) / m

    Example:
        >>> loss, gradient = binary_cross_entropy_with_logits([0], [1])
        >>> round(loss, 3), gradient.tolist()
        (0.693, [-0.5])
    """
    z, t = _as_matching_arrays(prediction, target)
    if (is_invalid := (t < 0) | (t > 1)).any():
        raise ValueError(f"The target holds {t[is_invalid][0]}; expected probabilities from 0 to 1.")
    magnitude, mismatch = np.abs(z), np.abs((z > 0) - t)
    gradient, unknown = compute_sigmoid(z) - t, np.isnan(t)
    m = _zero_unknown(gradient, unknown)
    magnitude[unknown], mismatch[unknown] = np.inf, 0  # Both parts of such a term are 0.
    # Each term equals mismatch * |z| + log(1 + exp(-|z|)), a form that cannot overflow.
    total = _sum_products(mismatch, magnitude) + _sum_all(np.log1p(np.exp(-magnitude)))
    return total / m, gradient / m


def _sum_products(weights: Array, values: Array) -> float:
    """Return sum(weights * values), in which 0 * inf counts as 0."""
    if np.isinf(values).any():
        values = np.where(weights == 0, 0, values)
    return _sum_all(weights * values)


def _copy_to_matrix(values: Array) -> Array:
    """Copy to (rows, classes), in the memory order that reduces fastest along the classes."""
    return np.array(values.reshape(-1, values.shape[-1]), order=_select_order(values))


def _select_order(values: Array) -> Literal["C", "F"]:
    """NumPy is slow to reduce short contiguous rows."""
    return "F" if values.shape[-1] < MIN_CONTIGUOUS_CLASSES else "C"


def _to_class_probabilities(target: Array, z: Array) -> Array:
    """Return a new array (rows, classes), with a row of NaN for each unknown class."""
    if target.shape == z.shape:
        return _copy_to_matrix(target.astype(z.dtype, copy=False))
    if target.shape != z.shape[:-1]:
        raise ValueError(
            f"The logits have shape {z.shape} and the target {target.shape}; "
            f"expected class indices of shape {z.shape[:-1]} or probabilities of shape {z.shape}."
        )
    target = target.ravel()
    unknown = np.isnan(target)
    indices = np.where((target >= 0) & (target < z.shape[-1]), target, 0).astype(np.intp)
    if (is_invalid := (indices != target) & ~unknown).any():
        invalid_class = target[is_invalid][0]
        raise ValueError(
            f"The target holds class {invalid_class}; expected integers from 0 to {z.shape[-1] - 1}."
        )
    probabilities = np.zeros((len(target), z.shape[-1]), z.dtype, _select_order(z))
    probabilities[np.arange(len(target)), indices] = 1
    probabilities[unknown] = np.nan
    return probabilities


def _as_prediction_array(prediction: ArrayLike) -> Array:
    prediction = as_real_array("The prediction", prediction)
    if prediction.ndim == 0:
        raise ValueError(f"The prediction is {prediction}; expected an array with a row for each sample.")
    return prediction if prediction.dtype.char in "fd" else prediction.astype(np.float64)


def _as_matching_arrays(prediction: ArrayLike, target: ArrayLike) -> tuple[Array, Array]:
    """Both as arrays of the prediction's float type. Broadcasting would silently give a wrong loss."""
    prediction, target = _as_prediction_array(prediction), as_real_array("The target", target)
    if prediction.shape != target.shape:
        raise ValueError(
            f"The prediction has shape {prediction.shape} and the target {target.shape}; they must be equal."
        )
    return prediction, target.astype(prediction.dtype, copy=False)


def _compute_known_errors(prediction: Array, target: Array) -> tuple[Array, int]:
    error = prediction - target
    return error, _zero_unknown(error, np.isnan(target))


def _zero_unknown(values: Array, unknown: Array) -> int:
    """Set the unknown values to 0, and return the divisor: the number of known values, or 1 if that is 0."""
    unknown_count = int(np.count_nonzero(unknown))
    if unknown_count:
        values[unknown] = 0
    return max(unknown.size - unknown_count, 1)


def _sum_all(values: Array) -> float:
    return float(np.add.reduce(values, axis=None))  # A microsecond faster than values.sum().
