"""The base class of every layer. A whole network is a layer too."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minicnn.checks import Array, Shape, as_real_array
from minicnn.engine.fusion import plan_network, start_training_step
from minicnn.engine.prediction import FrozenNetwork, predict_in_batches
from minicnn.engine.summary import summarize_network
from minicnn.layers.members import (
    SCALAR_TYPES,
    ConstructorCall,
    find_members,
    get_attributes,
    get_item_iterator,
)
from minicnn.layers.parameter import Buffer, Parameter, copy_arrays


class _WorkspaceKey:
    """Identifies a layer's scratch memory. The layer cannot: a dataclass compares by value."""


class Layer:
    """The base class of every layer and network: subclass it, and write `forward` and `backward`.

    Keep `Parameter`s, `Buffer`s and child layers as attributes, or in lists and dicts that are attributes.
    A layer keeps no state from a call: `forward` returns what `backward` needs, and gets it back as `saved`.

    Example:
        >>> class Square(Layer):
        ...     def forward(self, x, training):
        ...         return x * x, x
        ...
        ...     def backward(self, dy, saved):
        ...         return dy * 2 * saved
        >>> Square().predict([[3]]).item()
        9.0
    """

    arguments: ConstructorCall
    _workspace_key: _WorkspaceKey
    _reference_helpers: frozenset[str] = frozenset()  # Set by `accelerated_by`.
    _dtype: np.dtype[Any] = np.dtype(np.float32)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        call = ConstructorCall(cls, args, kwargs)
        # object.__init__ ignores its arguments in a class that overrides __new__.
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__} takes no arguments; got {call!r}.")
        layer = super().__new__(cls)
        # A frozen dataclass rejects setattr.
        vars(layer).update(arguments=call, _workspace_key=_WorkspaceKey())
        return layer

    def forward(self, x: Array, training: bool = False) -> tuple[Array, Any]:
        """Compute the output for one batch.

        Args:
            x: The inputs, with the samples on the first axis.
            training: Whether dropout is active, and batch norm uses and records the batch's statistics.

        Returns:
            The output `y`, and `saved`: whatever `backward` needs.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(x, training) -> y, saved.")

    def backward(self, dy: Array, saved: Any) -> Array:
        """Pass each parameter's gradient to its `add_grad`, and return the gradient of the input.

        Args:
            dy: The gradient of the loss with respect to `y`, in the shape of `y`.
            saved: The second result of the `forward` call that computed `y`.

        Returns:
            `dx`, the gradient of the loss with respect to `x`, in the shape of `x`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method backward(dy, saved) -> dx.")

    def output_shape(self, shape: Shape) -> Shape | None:
        """Compute the shape of the output without running the layer.

        Override it in a custom layer to have shapes checked before any layer of the network runs.

        Args:
            shape: The shape of `x`, with the batch axis.

        Returns:
            The shape of `y`, or None if only running the layer can determine it.

        Raises:
            ValueError: If the layer does not accept that shape.
        """
        return None

    def count_multiply_adds(self, shape: Shape) -> int:
        """Count the multiplications by weights in a direct forward pass, for `summary`.

        Args:
            shape: The shape of `x`, with the batch axis.

        Returns:
            The count. A container returns 0, and `summary` then counts its children.
        """
        return 0

    # Running.

    def predict(self, x: ArrayLike, batch_size: int | None = None) -> Array:
        """Compute the outputs in evaluation mode, one batch at a time.

        Args:
            x: The inputs, with the samples on the first axis.
            batch_size: Samples to process at a time. None selects it from the size of one input.

        Returns:
            One output for each sample, in the layer's dtype.

        Raises:
            ValueError: If a layer does not accept the shape of its input.
        """
        return predict_in_batches(self, plan_network(self), x, batch_size)

    def freeze(self) -> FrozenNetwork:
        """Create an immutable copy with a faster `predict`.

        Returns:
            A `FrozenNetwork`, which later training does not affect.
        """
        return FrozenNetwork(copy.deepcopy(self))

    def start_training_step(self, x: Any) -> tuple[Array, Callable[[Array], None]]:
        """Run `forward` in training mode. Return y, and a single-use backward pass, which skips dx."""
        return start_training_step(self, x)

    def summary(self, shape: Shape) -> str:
        """Tabulate each layer's output shape, parameter count and multiply-adds.

        Args:
            shape: The shape of one input, without the batch axis, such as (H, W, C).

        Returns:
            The table, as text. The children of a custom container are listed once for each call.
        """
        return summarize_network(self, shape)

    # Children, parameters and buffers.

    def children(self) -> dict[str, Layer]:
        """Return the layers directly inside this one, by name."""
        return dict(self._get_members(Layer))

    def iter_layers(self) -> Iterator[Layer]:
        """Iterate over this layer and all the layers inside it, each once."""
        return iter({id(layer): layer for _, layer in self._walk_layers()}.values())

    def get_layer_names(self) -> dict[int, str]:
        """Return the dotted name of each layer in this one, such as "layer1.0.conv1", by its `id`."""
        return {id(layer): prefix.rstrip(".") for prefix, layer in self._walk_layers()}

    def _collect_members[T](self, kind: type[T]) -> dict[str, T]:
        """Return the instances of `kind` in this layer and those inside it, by name, each once."""
        first_occurrences: dict[int, tuple[str, T]] = {}
        for name, value in self._iter_named_members(kind):
            first_occurrences.setdefault(id(value), (name, value))
        return dict(first_occurrences.values())

    def named_parameters(self) -> dict[str, Parameter]:
        """Collect the parameters of this layer and of those inside it, by name.

        Returns:
            A dict with PyTorch's keys. A shared parameter appears once.
        """
        return self._collect_members(Parameter)

    def parameters(self) -> list[Parameter]:
        """Collect the parameters of this layer and of those inside it, for an optimizer.

        Returns:
            A list, in which a shared parameter appears once.
        """
        return list(self.named_parameters().values())

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that inputs are cast to: float32 runs the kernels, float64 the NumPy reference."""
        if self._dtype == np.float64:
            return self._dtype
        return next((parameter.dtype for _, parameter in self._iter_named_members(Parameter)), self._dtype)

    def astype(self, dtype: DTypeLike) -> Self:
        """Copy the layer in another precision.

        Args:
            dtype: float32, which runs the compiled kernels, or float64, which runs the NumPy reference.

        Returns:
            A deep copy, without gradients.

        Raises:
            ValueError: For any other dtype.
        """
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype is {np.dtype(dtype)}; expected float32 or float64.")
        converted = copy.deepcopy(self)
        for layer in converted.iter_layers():
            vars(layer)["_dtype"] = np.dtype(dtype)
        for _, buffer in converted._iter_named_members(Buffer):
            buffer.convert(dtype)
        return converted

    def state_dict(self) -> dict[str, Array]:
        """Copy every parameter and buffer, with PyTorch's keys and layouts.

        Returns:
            A dict of arrays, which `load_state_dict` accepts.
        """
        return {name: buffer.get_torch_view().copy() for name, buffer in self._iter_named_members(Buffer)}

    def load_state_dict(self, state: Mapping[str, Any], skip: Iterable[str] = ()) -> None:
        """Load parameters and buffers with PyTorch's keys and layouts: all of them or, on an error, none.

        Args:
            state: Arrays or CPU tensors by key. As in PyTorch, `num_batches_tracked` is optional.
            skip: Names of layers or arrays to leave as they are, such as `["fc"]`.

        Raises:
            ValueError: If a key is missing or unexpected, or an array has the wrong shape.
            TypeError: If `state` is not a mapping of real arrays.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state is a {type(state).__name__}; expected a dict, as state_dict() gives.")
        views = {name: buffer.get_torch_view() for name, buffer in self._iter_named_members(Buffer)}
        arrays = dict(state)
        for prefix in [skip] if isinstance(skip, str) else skip:
            names = [name for name in views | arrays if f"{name}.".startswith(f"{prefix}.")]
            if not names:
                raise ValueError(f"skip names {prefix!r}, which is neither in the network nor in the state.")
            for name in names:
                views.pop(name, None)
                arrays.pop(name, None)
        arrays = {
            name: views[name] for name in views if name.split(".")[-1] == "num_batches_tracked"
        } | arrays
        for name in arrays.keys() & views.keys():
            arrays[name] = as_real_array(name, arrays[name]).astype(views[name].dtype, copy=False)
        try:
            copy_arrays(arrays, views)
        except ValueError as error:
            raise ValueError(f"Cannot load the state: {error}.") from None

    def _propagate_float64(self) -> None:
        """Give float64 to the layers without parameters that were added to this float64 network."""
        for name, parameter in self._iter_named_members(Parameter):
            if parameter.dtype != np.float64:
                raise ValueError(
                    f"{name} is {parameter.dtype} in a float64 network; convert its layer with astype."
                )
        for layer in self.iter_layers():
            vars(layer)["_dtype"] = np.dtype(np.float64)

    def _list_buffers(self) -> list[Buffer]:
        """All parameters and buffers, in one pass and without names, which is fast enough for every step."""
        buffers: list[Buffer] = []
        pending = list(get_attributes(self).values())
        for value in pending:
            if type(value) in SCALAR_TYPES:
                continue
            if type(value) is tuple:
                pending += value
            elif isinstance(value, Buffer):
                buffers.append(value)
            elif isinstance(value, Layer):
                pending += get_attributes(value).values()
            elif iterate := get_item_iterator(value.__class__):
                pending += [item for _, item in iterate(value)]
        return buffers

    def _get_members(self, kind: type) -> list[tuple[str, Any]]:
        return find_members(kind, get_attributes(self).items())

    def _walk_layers(self, prefix: str = "") -> Iterator[tuple[str, Layer]]:
        yield prefix, self
        for name, child in self._get_members(Layer):
            yield from child._walk_layers(f"{prefix}{name}.")

    def _iter_named_members(self, kind: type) -> Iterator[tuple[str, Any]]:
        for prefix, layer in self._walk_layers():
            for name, value in layer._get_members(kind):
                yield prefix + name, value

    def __repr__(self) -> str:
        if children := self.children():
            lines = "".join(f"\n{name}: {child!r}" for name, child in children.items())
            return f"{type(self).__name__}({lines.replace('\n', '\n  ')}\n)"
        return repr(self.arguments)


def check_layer(name: str, layer: object, container_name: str = "Sequential") -> None:
    """Raise TypeError unless the argument `name` is a layer."""
    if not isinstance(layer, Layer):
        hint = f" Unpack it: {container_name}(*layers)." if isinstance(layer, list | tuple) else ""
        raise TypeError(f"{name} is {layer!r}; expected a layer, such as ReLU().{hint}")
