"""Operations for convolution and linear layers, alone or fused with max pooling."""

from functools import lru_cache
from typing import Any, override

import numpy as np

from minicnn.checks import Array, Shape, as_contiguous_array
from minicnn.engine.operations.base import EpilogueOperation, Operation, as_saved_array
from minicnn.engine.operations.normalization import BatchNormOperation
from minicnn.engine.operations.pooling import MaxPoolOperation, get_pooling_window
from minicnn.engine.protocols import (
    AffineLike,
    ConvolutionLike,
    LinearLike,
    ParameterLike,
    TransposedConvolutionLike,
)
from minicnn.kernels.convolution import selection, sparse
from minicnn.kernels.convolution.dispatch import (
    ConvolutionPlan,
    plan_convolution,
    plan_transposed_convolution,
)
from minicnn.kernels.elementwise import EMPTY_ARRAY, apply_mask, apply_mask_and_sum
from minicnn.kernels.runtime import workspace


class AffineOperation[L: AffineLike](EpilogueOperation[L]):
    """A layer whose three passes are those of a convolution, plus a bias."""

    has_parameters = can_fuse_relu = True
    output_axis = -1  # The axis of the weight that indexes the output channels.

    def get_weight_shape(self) -> Shape:
        raise NotImplementedError

    def get_plan(self, x_shape: Shape) -> tuple[ConvolutionPlan, Shape]:
        """Check `x_shape`. Return the plan of the convolution, and the shape of the layer's output."""
        raise NotImplementedError

    def get_weight(self) -> Array:
        return self.get_values(self.layer.weight, self.get_weight_shape())

    @override
    def run_kernels(self, x: Array, training: bool, residual: Array, clamp_min: float) -> tuple[Array, Any]:
        (algorithm, geometry), y_shape = self.get_plan(x.shape)
        weight, bias = (
            self.get_weight().reshape(geometry.weight),
            self.get_values(self.layer.bias, y_shape[-1:]),
        )
        y = algorithm.convolve(geometry, x.reshape(geometry.x), weight, bias, residual, clamp_min).reshape(
            y_shape
        )
        return y, (x, y) if self.clamp_min == 0 else x

    @override
    def backward(self, dy: Array, saved: Any) -> Array:
        (algorithm, geometry), x, dy = self._accumulate_gradients(dy, saved)
        weight = self.layer.weight.value.reshape(geometry.weight)
        return algorithm.compute_input_gradient(geometry, dy, weight).reshape(x.shape)

    @override
    def backward_parameters(self, dy: Array, saved: Any) -> None:
        self._accumulate_gradients(dy, saved)

    def _accumulate_gradients(self, dy: Array, saved: Any) -> tuple[ConvolutionPlan, Array, Array]:
        """Return the plan, x, and dy with the mask of a fused ReLU applied."""
        x, y = saved if self.clamp_min == 0 else (as_saved_array(saved), EMPTY_ARRAY)
        (plan, y_shape), weight, bias = self.get_plan(x.shape), self.layer.weight, self.layer.bias
        self.check_gradient_shape(dy, y_shape)
        self.get_weight()
        if bias is not None:
            self.get_values(bias, y_shape[-1:])
            dy = apply_mask_and_sum(dy, y, dbias := _get_gradient_buffer(bias))
            _commit_gradient(bias, dbias)
        elif y.size:
            dy = apply_mask(dy, y)
        algorithm, geometry = plan
        dy, dweight = dy.reshape(geometry.y), _get_gradient_buffer(weight)
        algorithm.compute_weight_gradient(
            geometry, x.reshape(geometry.x), dy, dweight.reshape(geometry.weight)
        )
        _commit_gradient(weight, dweight)
        return plan, x, dy


def _get_gradient_buffer(parameter: ParameterLike) -> Array:
    """The first gradient of an optimizer step is written directly into `grad`."""
    return workspace.empty(parameter.value.shape) if parameter.has_grad else parameter.grad


def _commit_gradient(parameter: ParameterLike, gradient: Array) -> None:
    if parameter.has_grad:
        parameter.add_grad(gradient)
    parameter.has_grad = True


class ConvolutionOperation(AffineOperation[ConvolutionLike]):
    @property
    def is_dense(self) -> bool:
        """Whether it has neither groups nor dilation."""
        return self.layer.groups == 1 and self.layer.dilation == (1, 1)

    @override
    def get_weight_shape(self) -> Shape:
        layer = self.layer
        return *layer.kernel_size, layer.in_channels // layer.groups, layer.out_channels

    @override
    def get_plan(self, x_shape: Shape) -> tuple[ConvolutionPlan, Shape]:
        layer = self.layer
        layer.output_shape(x_shape)
        plan = plan_convolution(x_shape, self.get_weight_shape(), layer.stride, layer.padding, layer.dilation)
        return plan, plan.geometry.y


class TransposedConvolutionOperation(AffineOperation[TransposedConvolutionLike]):
    output_axis = -2

    @override
    def get_weight_shape(self) -> Shape:
        return *self.layer.kernel_size, self.layer.out_channels, self.layer.in_channels

    @override
    def get_plan(self, x_shape: Shape) -> tuple[ConvolutionPlan, Shape]:
        layer, y_shape = self.layer, self.layer.output_shape(x_shape)
        return plan_transposed_convolution(
            x_shape, y_shape, self.get_weight_shape(), layer.stride, layer.padding
        ), y_shape


class LinearOperation(AffineOperation[LinearLike]):
    """A linear layer is a 1×1 convolution of images that have one pixel."""

    @override
    def get_weight_shape(self) -> Shape:
        return self.layer.in_features, self.layer.out_features

    @override
    def get_plan(self, x_shape: Shape) -> tuple[ConvolutionPlan, Shape]:
        self.layer.output_shape(x_shape)
        (n, _), (in_features, out_features) = x_shape, self.get_weight_shape()
        return plan_convolution((n, 1, 1, in_features), (1, 1, in_features, out_features)), (n, out_features)


class FrozenAffineOperation(EpilogueOperation[AffineLike]):
    """An `AffineOperation` for prediction only: its weights are packed once, with `norm` folded into them."""

    def __init__(self, source: AffineOperation[Any], norm: BatchNormOperation | None = None) -> None:
        self.layer, self.clamp_min = source.layer, (norm or source).clamp_min
        weight = source.get_weight()
        channels = weight.shape[source.output_axis]
        bias = (
            np.zeros(channels) if self.layer.bias is None else self.get_values(self.layer.bias, (channels,))
        )
        if norm is not None:
            layer = norm.layer
            layer.output_shape((1, channels))
            scale = layer.weight.value / np.sqrt(layer.running_var.value + layer.eps)
            weight = weight * scale.reshape(channels, *[1] * (-1 - source.output_axis))
            bias = (bias - layer.running_mean.value) * scale + layer.bias.value
        self.weight, self.bias = (np.array(array, np.float32, order="C") for array in (weight, bias))
        self.packed_weights: dict[object, Any] = {}
        self.get_plan = lru_cache(64)(source.get_plan)

    @override
    def get_output_shape(self, x_shape: Shape) -> Shape | None:
        return self.get_plan(x_shape)[1]

    @override
    def run_kernels(self, x: Array, training: bool, residual: Array, clamp_min: float) -> tuple[Array, Any]:
        (algorithm, geometry), y_shape = self.get_plan(x.shape)
        x, weight = x.reshape(geometry.x), self.weight.reshape(geometry.weight)
        y = algorithm.convolve(geometry, x, weight, self.bias, residual, clamp_min, self.packed_weights)
        return y.reshape(y_shape), None


class ConvolutionMaxPoolOperation(Operation[ConvolutionLike]):
    """A convolution and max pooling. A ReLU runs on the pooled image, and dw may use the maxima alone."""

    has_parameters = can_fuse_relu = True

    def __init__(self, convolution: ConvolutionOperation, pooling: MaxPoolOperation) -> None:
        self.layer, self.clamp_min = convolution.layer, max(convolution.clamp_min, pooling.clamp_min)
        self.convolution, self.pooling_layer = ConvolutionOperation(self.layer), pooling.layer

    @property
    def pooling(self) -> MaxPoolOperation:
        pooling = MaxPoolOperation(self.pooling_layer)
        pooling.clamp_min = self.clamp_min
        return pooling

    @override
    def forward(self, x: Array, training: bool) -> tuple[Array, Any]:
        y, pooling_saved = self.pooling.forward(self.convolution.predict(x), training)
        return y, (x, pooling_saved)

    @override
    def predict(self, x: Array) -> Array:
        return self.pooling.predict(self.convolution.predict(x))

    @override
    def backward(self, dy: Array, saved: Any) -> Array:
        x, pooling_saved = saved
        if not self._try_sparse_gradients(dy, saved, needs_dx=True):
            return self.convolution.backward(self.pooling.backward(dy, pooling_saved), x)
        (algorithm, geometry), _ = self.convolution.get_plan(x.shape)
        dy = self.pooling.backward(dy, pooling_saved)
        return algorithm.compute_input_gradient(geometry, dy, self.convolution.get_weight())

    @override
    def backward_parameters(self, dy: Array, saved: Any) -> None:
        x, pooling_saved = saved
        if not self._try_sparse_gradients(dy, saved, needs_dx=False):
            self.convolution.backward_parameters(self.pooling.backward(dy, pooling_saved), x)

    def _try_sparse_gradients(self, dy: Array, saved: Any, needs_dx: bool) -> bool:
        """Compute dw and dbias from the maxima alone, if that is faster. Return whether it is."""
        (x, (unpooled_shape, max_indices)), window = saved, get_pooling_window(self.pooling_layer)
        (_, geometry), y_shape = self.convolution.get_plan(x.shape)
        if unpooled_shape != y_shape or not selection.is_sparse_faster(
            geometry, window, max_indices.shape, needs_dx
        ):
            return False
        self.check_gradient_shape(dy, self.pooling_layer.output_shape(y_shape))
        self.check_gradient_shape(dy, max_indices.shape)
        max_indices = as_contiguous_array("saved", max_indices, np.uint8)
        dweight, dbias = sparse.compute_gradients(geometry, window, as_saved_array(x), dy, max_indices)
        self.layer.weight.add_grad(dweight)
        if self.layer.bias is not None:
            self.layer.bias.add_grad(dbias)
        return True

    @override
    def describe(self) -> str:
        return f"{super().describe()} + {type(self.pooling_layer).__name__}"
