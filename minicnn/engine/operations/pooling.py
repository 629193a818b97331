"""Operations for pooling layers."""

from typing import Any, override

import numpy as np

from minicnn.checks import Array, Shape, as_contiguous_array
from minicnn.engine.operations.base import Operation
from minicnn.engine.protocols import LeafLike, WindowLike
from minicnn.kernels import pooling


def get_pooling_window(layer: WindowLike) -> pooling.PoolingWindow:
    return pooling.PoolingWindow(*layer.kernel_size, *layer.stride, *layer.padding)


class MaxPoolOperation(Operation[WindowLike]):
    can_fuse_relu = True

    @override
    def forward(self, x: Array, training: bool) -> tuple[Array, Any]:
        window, shape = get_pooling_window(self.layer), self.layer.output_shape(x.shape)
        y, max_indices = pooling.max_pool(x, window, shape, self.clamp_min)
        return y, (x.shape, max_indices.reshape(y.shape))

    @override
    def predict(self, x: Array) -> Array:
        window, shape = get_pooling_window(self.layer), self.layer.output_shape(x.shape)
        return pooling.compute_window_maxima(x, window, shape, self.clamp_min)

    @override
    def backward(self, dy: Array, saved: Any) -> Array:
        x_shape, max_indices = saved
        self.check_gradient_shape(dy, self.layer.output_shape(x_shape))
        self.check_gradient_shape(dy, max_indices.shape)
        dtype = np.uint8 if max_indices.dtype == np.uint8 else np.float32
        max_indices = as_contiguous_array("saved", max_indices, dtype)
        return pooling.unpool(dy, get_pooling_window(self.layer), x_shape, max_indices.ravel())


class AvgPoolOperation(Operation[WindowLike]):
    @override
    def forward(self, x: Array, training: bool) -> tuple[Array, Any]:
        y = pooling.average_pool(x, get_pooling_window(self.layer), self.layer.output_shape(x.shape))
        return y, x.shape

    @override
    def backward(self, dy: Array, saved: Any) -> Array:
        self.check_gradient_shape(dy, self.layer.output_shape(saved))
        return pooling.unpool(dy, get_pooling_window(self.layer), saved)


class GlobalAvgPoolOperation(Operation[LeafLike]):
    @override
    def forward(self, x: Array, training: bool) -> tuple[Array, Any]:
        n, channels = self.layer.output_shape(x.shape)
        y = pooling.average_pool(x, _get_global_window(x.shape), (n, 1, 1, channels))
        return y.reshape(n, channels), x.shape

    @override
    def backward(self, dy: Array, saved: Any) -> Array:
        self.check_gradient_shape(dy, self.layer.output_shape(saved))
        return pooling.unpool(dy.reshape(len(dy), 1, 1, -1), _get_global_window(saved), saved)


def _get_global_window(shape: Shape) -> pooling.PoolingWindow:
    _, height, width, _ = shape
    return pooling.PoolingWindow(height, width, height, width, 0, 0)
