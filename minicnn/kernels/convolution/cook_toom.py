"""The matrices of Winograd's minimal filtering algorithm F(m, r), by the Cook-Toom construction.

F(m, r) computes m outputs of an r-tap filter with m + r - 1 multiplications instead of m × r. Filtering is
the transpose of polynomial multiplication. The Cook-Toom algorithm multiplies two polynomials by evaluating
both at m + r - 1 points, multiplying the values, and interpolating. Its transpose is

    y = OUTPUT @ ((FILTER @ w) * (INPUT @ x))

where OUTPUT, FILTER and INPUT are Lavin and Gray's A^T, G and B^T, and each product is called a term. In two
dimensions, one such algorithm is applied along each axis. The chain rule gives the weight gradient in the
same form:

    dw = FILTER^T @ ((OUTPUT^T @ dy) * (INPUT @ x))

With a stride of 2, a filter of three taps splits into two phases. The outer taps are F(m, 2) on the even
inputs, and the middle tap multiplies the m odd inputs, so 2m + 1 terms replace 3m multiplications. The last m
terms all use the last row of FILTER, which is stored once.

References:
    Winograd, "Arithmetic Complexity of Computations", 1980.
    Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from minicnn.checks import Array

INPUT, FILTER, OUTPUT, OUTPUT_GRADIENT, FILTER_GRADIENT = range(5)
# The finite interpolation points by term count, selected for their rounding error in float32. That error
# about doubles with each term. The transforms of the points ±p share their subexpressions.
POINTS = {
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 0.6875, -0.6875, 1.5, -1.5),
    7: (0.3125, -0.3125, 0.875, -0.875, 1.875, -1.875),
    8: (0, 1, -1, 2, -2, 0.5, -0.5),
    9: (0.25, -0.25, 0.625, -0.625, 1.125, -1.125, 2.5, -2.5),
}


class Filtering(NamedTuple):
    """F(m, r) along one axis.

    `transposed` selects the input gradient of a convolution with stride 2 and padding 1: it computes 2m
    values of dx from m + 1 of dy, with the flipped filter.
    """

    m: int
    r: int
    stride: int = 1
    transposed: bool = False


@cache
def build_transform_matrices(filtering: Filtering) -> dict[int, Array]:
    """Return the five matrices, keyed by INPUT, FILTER, OUTPUT and the two gradient constants."""
    m, r, stride, transposed = filtering
    inputs, filters, outputs = _construct_matrices(m, r) if stride == 1 else _combine_phases(m, transposed)
    return {
        INPUT: inputs,
        FILTER: filters,
        OUTPUT: outputs,
        OUTPUT_GRADIENT: outputs.T,
        FILTER_GRADIENT: filters.T,
    }


def _construct_matrices(m: int, r: int) -> tuple[Array, Array, Array]:
    """Return INPUT, FILTER and OUTPUT for a stride of 1."""
    size = m + r - 1

    def build_vandermonde(terms: int) -> Array:
        """The matrix that evaluates a polynomial at the interpolation points and at infinity."""
        return np.vstack([np.vander(POINTS[size], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(build_vandermonde(size)).T.round(12)
    # Moving each row's scale into the filter transform leaves more ones in the input transform, which runs
    # far more often.
    factors = np.array([[row[np.flatnonzero(row)[-1]]] for row in interpolation])
    return (interpolation / factors).round(9), build_vandermonde(r) * factors, build_vandermonde(m).T


def _combine_phases(m: int, transposed: bool) -> tuple[Array, Array, Array]:
    """Return INPUT, FILTER and OUTPUT for three taps and a stride of 2."""
    inputs, filters, outputs = _construct_matrices(m, 2)
    filters = np.vstack([filters @ np.eye(3)[::2], np.eye(3)[1]])
    if transposed:  # The outer taps give the odd outputs, and the middle tap the even ones.
        pixels = np.eye(2 * m)
        return (
            np.vstack([inputs, np.eye(m, m + 1)]),
            filters,
            np.hstack([pixels[:, 1::2] @ outputs, pixels[:, ::2]]),
        )
    pixels = np.eye(2 * m + 1)
    return np.vstack([inputs @ pixels[::2], pixels[1::2]]), filters, np.hstack([outputs, np.eye(m)])
