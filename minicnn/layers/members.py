"""Finding the child layers and arrays in a layer's attributes, and recording its constructor arguments."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

lazy from minicnn.layers.base import Layer

type Items = Iterable[tuple[Any, Any]]

_LEAF_SEQUENCES = (str, bytes, bytearray, memoryview, range)
# Most attributes have one of these types. Skipping them first halves the time of a search.
SCALAR_TYPES = frozenset([int, float, bool, str, type(None)])


def get_attributes(layer: Layer) -> dict[str, Any]:
    """`vars(layer)`, and the values of any `__slots__`."""
    if not hasattr(layer, "__slots__"):
        return vars(layer)
    state: Any = object.__getstate__(layer)
    return vars(layer) | (state[1] if isinstance(state, tuple) else {})


@lru_cache(1024)  # Checks against abstract base classes are too slow to repeat in every training step.
def get_item_iterator(cls: type) -> Callable[[Any], Items] | None:
    """The function that gives the (key, value) pairs of a collection of type `cls`. None for other types."""
    if issubclass(cls, (Layer, *_LEAF_SEQUENCES)):
        return None
    if issubclass(cls, Mapping):
        return lambda mapping: mapping.items()
    if issubclass(cls, SimpleNamespace):
        return lambda namespace: vars(namespace).items()
    return enumerate if issubclass(cls, Sequence | Set) else None


def find_members(kind: type, items: Items, prefix: str = "") -> list[tuple[str, Any]]:
    """The instances of `kind` in `items` and in the collections among them, with their dotted names."""
    members = []
    for key, value in items:
        if type(value) in SCALAR_TYPES:
            continue
        if isinstance(value, kind):
            members.append((f"{prefix}{key}", value))
        elif (iterate := get_item_iterator(value.__class__)) and (
            nested := find_members(kind, iterate(value), f"{prefix}{key}.")
        ):
            if isinstance(value, Set):
                raise TypeError(
                    f"{prefix}{key} is a {type(value).__name__}, which has no order to name its "
                    f"{kind.__name__} objects by; expected a list or a dict."
                )
            members += nested
    return members


def iter_layer_containers(layer: Layer) -> Iterator[tuple[str, Any]]:
    """`vars(layer)` and each collection of child layers in it, with the prefix of its members' names."""

    def iter_nested(items: Items, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in items:
            if (iterate := get_item_iterator(value.__class__)) and find_members(Layer, iterate(value)):
                yield f"{prefix}{key}.", vars(value) if isinstance(value, SimpleNamespace) else value
                yield from iter_nested(iterate(value), f"{prefix}{key}.")

    yield "", vars(layer)
    yield from iter_nested(get_attributes(layer).items(), "")


@dataclass(eq=False)
class ConstructorCall:
    """The call that created a layer, with which `load` creates it again.

    A layer among the arguments is represented by its own `ConstructorCall`. A reference to the layer
    would keep its weights alive after it has been replaced.
    """

    cls: type[Layer]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self.args, self.kwargs = _replace_layers(self.args), _replace_layers(self.kwargs)

    def __repr__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.cls.__name__}({', '.join(arguments)})"


def _replace_layers(value: Any) -> Any:
    if isinstance(value, Layer):
        return value.arguments
    iterate = get_item_iterator(value.__class__)
    if iterate is None or not find_members(Layer, iterate(value)):
        return value
    items = {key: _replace_layers(item) for key, item in iterate(value)}
    if iterate is not enumerate:
        return items
    return tuple(items.values()) if isinstance(value, tuple) else list(items.values())
