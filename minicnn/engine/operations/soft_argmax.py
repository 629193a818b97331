"""The operation for the keypoint network's soft-argmax."""

from typing import Any, override

import numpy as np

from minicnn.checks import Array
from minicnn.engine.operations.base import Operation, as_saved_array
from minicnn.engine.protocols import LeafLike
from minicnn.kernels import soft_argmax


class SoftArgmaxOperation(Operation[LeafLike]):
    @override
    def forward(self, x: Array, training: bool) -> tuple[Array, Any]:
        shape, means = self.layer.output_shape(x.shape), soft_argmax.compute_means(x)
        return (means / _get_sides(x)).swapaxes(1, 2).copy().reshape(shape), x

    @override
    def backward(self, dy: Array, saved: Any) -> Array:
        x = as_saved_array(saved)
        self.check_gradient_shape(dy, self.layer.output_shape(x.shape))
        dmeans = dy.reshape(len(x), -1, 2).swapaxes(1, 2).copy() / _get_sides(x)
        return soft_argmax.compute_input_gradient(x, dmeans)


def _get_sides(x: Array) -> Array:
    """The width and the height, as a column."""
    return np.array([[x.shape[2]], [x.shape[1]]], np.float32)
