"""The interface of an *operation*: a layer's float32 implementation, which calls kernels instead of NumPy.

Unless fusion.py has fused it with a neighbour, an operation saves for `backward` exactly what its layer does.
Kernels check no bounds, so every operation checks its shapes first.
"""

from collections.abc import Callable
from typing import Any, override

import numpy as np

from minicnn.checks import Array, Shape, as_contiguous_array
from minicnn.engine.protocols import BufferLike, LayerLike
from minicnn.kernels.elementwise import EMPTY_ARRAY, NO_CLAMP, add_and_clamp

type AnyOperation = Operation[Any]
type Transform = Callable[[AnyOperation], AnyOperation]


class Operation[L: LayerLike]:
    """The two passes of `layer`, on contiguous float32 arrays."""

    has_parameters = False
    can_fuse_relu = False  # Whether both passes apply `clamp_min`.
    clamp_min = NO_CLAMP  # 0 once a ReLU is fused into it.

    def __init__(self, layer: L) -> None:
        self.layer = layer

    def forward(self, x: Array, training: bool) -> tuple[Array, Any]:
        raise NotImplementedError

    def backward(self, dy: Array, saved: Any) -> Array:
        raise NotImplementedError

    def backward_parameters(self, dy: Array, saved: Any) -> None:
        """`backward` for the first operation of a network, whose dx is not needed."""
        self.backward(dy, saved)

    def predict(self, x: Array) -> Array:
        return self.forward(x, False)[0]

    def forward_with_residual(
        self, x: Array, training: bool, residual: Array, clamp_min: float
    ) -> tuple[Array, Any]:
        """Return max(y + residual, clamp_min), and `saved`. `backward` still expects the gradient of y."""
        y, saved = self.forward(x, training)
        check_residual_shapes(y.shape, residual.shape)
        return add_and_clamp(y, residual, clamp_min), saved

    def map_children(self, transform: Transform) -> AnyOperation:
        """Return this operation with `transform` applied to each operation directly inside it.

        Freezing and profiling reach into every container through this method.
        """
        return self

    def describe(self) -> str:
        return type(self.layer).__name__ + (" + ReLU" if self.clamp_min == 0 else "")

    def check_gradient_shape(self, dy: Array, output_shape: Shape) -> None:
        if dy.shape != output_shape:
            raise ValueError(
                f"{self.layer!r} got dy of shape {dy.shape}; expected its output's, {output_shape}."
            )

    def get_values(self, buffer: BufferLike | None, shape: Shape) -> Array:
        """Return the array of a buffer, which the user may have replaced, or EMPTY_ARRAY for None."""
        if buffer is None:
            return EMPTY_ARRAY
        value = buffer.value
        if value.shape != shape or value.dtype != EMPTY_ARRAY.dtype:
            raise ValueError(f"{self.layer!r} holds {buffer!r}; expected shape {shape} and float32.")
        return value


class EpilogueOperation[L: LayerLike](Operation[L]):
    """An operation whose last kernel can add a residual and clamp the sum, without another pass over y."""

    def run_kernels(self, x: Array, training: bool, residual: Array, clamp_min: float) -> tuple[Array, Any]:
        """Return max(y + residual, clamp_min), and `saved`. `residual` is empty or has the shape of y."""
        raise NotImplementedError

    def get_output_shape(self, x_shape: Shape) -> Shape | None:
        return self.layer.output_shape(x_shape)

    @override
    def forward(self, x: Array, training: bool) -> tuple[Array, Any]:
        return self.run_kernels(x, training, EMPTY_ARRAY, self.clamp_min)

    @override
    def forward_with_residual(
        self, x: Array, training: bool, residual: Array, clamp_min: float
    ) -> tuple[Array, Any]:
        if self.clamp_min == 0:  # Its own ReLU comes before the sum.
            return super().forward_with_residual(x, training, residual, clamp_min)
        check_residual_shapes(self.get_output_shape(x.shape), residual.shape)
        return self.run_kernels(x, training, residual, clamp_min)


def as_saved_array(saved: Any) -> Array:
    """Return an array from the caller's `saved` in the form that kernels require."""
    return as_contiguous_array("saved", saved, np.float32)


def check_residual_shapes(body_shape: Shape | None, shortcut_shape: Shape) -> None:
    if body_shape != shortcut_shape:
        raise ValueError(
            f"A residual block's body gives shape {body_shape}, but its shortcut gives {shortcut_shape}. "
            "Give it a shortcut with the body's output shape, such as a 1×1 Conv2d."
        )
