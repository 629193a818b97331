"""Attribution maps: which parts of an input a class's score depends on.

Both methods run the backward pass from one score: dy is 1 at that class and 0 elsewhere. They work on a copy
of the network in evaluation mode, so the original's gradients and running statistics do not change.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from PIL import Image

from minicnn.checks import Array, as_contiguous_array, as_real_array
from minicnn.engine.acceleration import check_input
from minicnn.engine.fusion import plan_network
from minicnn.layers import Layer
from minicnn.layers.sequential import check_layer

BATCH_SIZE = 32  # Bounds the memory of the activations that the forward pass saves.


def compute_saliency(network: Layer, x: ArrayLike, classes: ArrayLike | None = None) -> Array:
    """The magnitude of a class score's gradient with respect to each input pixel.

    To first order, a change dx of the input changes the score by sum(gradient * dx). The pixels with the
    largest gradients therefore need the least change (Simonyan, Vedaldi and Zisserman, 2014, "Deep Inside
    Convolutional Networks").

    Args:
        network: A network whose output is scores (N, classes). It is not modified.
        x: A batch of images (N, H, W, C), or of other inputs.
        classes: The class index to explain, or one for each sample. By default, the predicted class.

    Returns:
        For images, the maximum of |gradient| over the channels: (N, H, W). For other inputs, |gradient|.

    Raises:
        ValueError: If the network's output is not (N, classes), or `classes` does not index it.

    Example:
        >>> nn.compute_saliency(nn.Linear(4, 3).astype(np.float64), np.ones((2, 4))).shape
        (2, 4)
    """
    check_layer("network", network)
    gradient = np.concatenate(
        [np.abs(backward()) for backward in _iter_backward_passes(copy.deepcopy(network), x, classes)]
    )
    return gradient.max(axis=3) if gradient.ndim == 4 else gradient


def compute_grad_cam(
    network: Layer, x: ArrayLike, classes: ArrayLike | None = None, *, layer: Layer | str | None = None
) -> Array:
    """Grad-CAM: a heat map of the image regions whose features raise a class's score.

    A layer's output A has K channels. Each is weighted by the spatial mean of the score's gradient, and
    negative evidence is dropped (Selvaraju et al., 2017, "Grad-CAM"):
        alpha_k = mean over (h, w) of dscore/dA[h, w, k],   map = max(0, sum over k of alpha_k * A[:, :, k])

    Args:
        network: A network whose output is scores (N, classes). It is not modified.
        x: A batch of images (N, H, W, C).
        classes: The class index to explain, or one for each sample. By default, the predicted class.
        layer: The layer whose output is A, at any depth of nesting, or its dotted name, such as "layer4.1".
            If it runs several times, its last output counts. By default, A is the last feature map
            (N, h, w, K) of more than one pixel.

    Returns:
        Maps (N, H, W), resized bilinearly to the input. Each has a maximum of 1, unless it is all zero.

    Raises:
        ValueError: If `layer` is not in the network or outputs no feature map, if the network's output is
            not (N, classes), or if `classes` does not index it.

    Example:
        >>> network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.GlobalAvgPool(), nn.Linear(4, 2))
        >>> nn.compute_grad_cam(network.astype(np.float64), np.ones((5, 8, 8, 1)), classes=1).shape
        (5, 8, 8)
    """
    check_layer("network", network)
    x = as_real_array("x", x)
    if x.ndim != 4:
        raise ValueError(f"x has shape {x.shape}; expected a batch of images (N, H, W, C).")
    # One deepcopy of both keeps the layers inside the network's copy.
    network, layers = copy.deepcopy((network, _select_layers(network, layer)))
    recorder = _FeatureMapRecorder(layers, min_pixel_count=2 if layer is None else 1)
    maps = []
    for backward in _iter_backward_passes(network, x, classes):
        with suppress(_GradientRecorded):
            backward()
        if recorder.activations is None or recorder.gradient is None:
            subject = "No layer of the network outputs a" if layer is None else f"layer {layer!r} outputs no"
            raise ValueError(f"{subject} feature map (N, H, W, C) that the backward pass reaches.")
        channel_weights = recorder.gradient.mean(axis=(1, 2), keepdims=True)
        maps += list(np.maximum((channel_weights * recorder.activations).sum(axis=3), 0))
    return np.array([_resize_and_normalize(heat_map, *x.shape[1:3]) for heat_map in maps])


class _GradientRecorded(BaseException):
    """Ends the backward pass at the feature map, since the layers before it do not matter."""


class _FeatureMapRecorder:
    """Hooks the passes of `layers`, and keeps the last feature map that one outputs, with its gradient.

    The engine never fuses a layer whose passes are overridden, so a hooked layer's output always exists.
    """

    def __init__(self, layers: list[Layer], min_pixel_count: int) -> None:
        self.min_pixel_count = min_pixel_count
        self.activations: Array | None = None
        self.gradient: Array | None = None
        self.last_call = 0
        for layer in layers:
            self._install_hooks(layer)

    def _install_hooks(self, layer: Layer) -> None:
        original_forward, original_backward = layer.forward, layer.backward

        def forward(x: Array, training: bool = False) -> tuple[Array, Any]:
            y, saved = original_forward(x, training)
            if np.ndim(y) != 4 or y.shape[1] * y.shape[2] < self.min_pixel_count:
                return y, (None, saved)
            self.last_call += 1
            self.activations, self.gradient = np.array(y), None  # A later layer may overwrite y.
            return y, (self.last_call, saved)

        def backward(dy: Array, saved: Any) -> Array:
            call, original_saved = saved
            if call == self.last_call:
                self.gradient = np.array(dy)
                raise _GradientRecorded
            return original_backward(dy, original_saved)

        vars(layer).update(forward=forward, backward=backward)


def _select_layers(network: Layer, layer: Layer | str | None) -> list[Layer]:
    """Return the layers to hook: the one that `layer` identifies, or all of them."""
    if layer is None:
        return list(network.iter_layers())
    named_layers = {prefix.rstrip("."): inner for prefix, inner in network._walk_layers()}
    for name, inner in named_layers.items():
        if inner is layer or (isinstance(layer, str) and name == layer):
            return [inner]
    raise ValueError(
        f"layer is {layer!r}; expected a layer of the network, or one of the names "
        f"{', '.join(map(repr, filter(None, named_layers)))}."
    )


def _iter_backward_passes(
    network: Layer, x: ArrayLike, classes: ArrayLike | None
) -> Iterator[Callable[[], Array]]:
    """Run the forward pass on each batch, and yield a function that returns the selected scores' dx."""
    x = as_contiguous_array("x", x, network.dtype)
    check_input(network, x.shape)
    if not np.isfinite(x).all():
        raise ValueError("x contains NaN or inf; expected finite numbers.")
    if classes is not None:
        classes = as_real_array("classes", classes)
        if classes.shape not in [(), (len(x),)]:
            raise ValueError(f"classes has shape {classes.shape}; expected one class index, or ({len(x)},).")
        classes = np.broadcast_to(classes, len(x))
    operation = plan_network(network)
    for start in range(0, len(x), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        scores, saved = operation.forward(x[rows].copy(), False)
        if scores.ndim != 2:
            raise ValueError(f"The network's output has shape {scores.shape}; expected scores (N, classes).")
        indices = scores.argmax(axis=1) if classes is None else classes[rows]
        one_hot = indices[:, None] == np.arange(scores.shape[1])
        if (invalid := indices[~one_hot.any(axis=1)]).size:
            raise ValueError(f"classes contains {invalid[0]}; expected integers 0 to {scores.shape[1] - 1}.")
        yield partial(operation.backward, one_hot.astype(scores.dtype), saved)


def _resize_and_normalize(heat_map: Array, height: int, width: int) -> Array:
    image = Image.fromarray(heat_map.astype(np.float32))
    resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return resized / (resized.max() or 1)
