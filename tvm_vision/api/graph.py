"""The public functions on the values of a graph.

A public operator only checks its arguments and talks to a place. Given `GraphArray`s, whose place is a `GraphPlace`,
it adds itself to a graph and runs nothing. So a front end needs no code for any one operator.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from tvm_vision.compiler.variant import Variant

_PARTLY_ON_THE_HOST = {"hog_detect"}


def graph_operators() -> list[str]:
    """The public functions that can be part of a graph."""
    from tvm_vision import ops, public

    return [name for name in public.__all__ if name in ops.DEFINITIONS and name not in _PARTLY_ON_THE_HOST]


@attrs.frozen(eq=False)
class GraphArray:
    graph_place: "GraphPlace"
    value: Any
    """What the graph calls it."""
    shape: tuple[Any, ...]
    """An `int` for each size that is known, and the graph's own symbol for each other."""
    dtype: str


@attrs.frozen
class _Node:
    """Stands in for a compiled `Operator`."""

    variant: Variant

    def run(self, place: "GraphPlace", arguments: Sequence[Any]) -> list[GraphArray]:
        return place.emit(self.variant, arguments)


class GraphPlace(ABC):
    """The part of `Place` that the public functions use."""

    target = _Node
    is_host = False
    noun: str
    """What a message calls one of the graph's tensors."""

    def trace(self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """The result of a public function, with the graph's own values going in and coming out."""
        given = inspect.signature(function).bind(*arguments, **options).arguments
        given = {name: map_leaves(self.wrap, value) for name, value in given.items()}
        # The first array decides where a function runs, and it must not run now.
        first = next(iter(given))
        self.take(first, first_leaf(given[first]))
        return map_leaves(lambda array: array.value, function(**given))

    def take(self, name: str, array: Any) -> tuple[GraphArray, str]:
        if not isinstance(array, GraphArray):
            raise TypeError(f"{name}: expected {self.noun}, got {type(array).__name__}")
        return array, array.dtype

    def to_numpy(self, array: GraphArray) -> np.ndarray:
        raise TypeError("this function does part of its work on the host, so it cannot be in a graph")

    def wrap(self, value: Any) -> Any:
        """For `trace`, a `GraphArray` for one of the graph's tensors. Anything else stays as it is."""
        return value

    @abstractmethod
    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        """Adds a call, whose arguments are those of the operator's definition, and returns its results."""

    @abstractmethod
    def constant(self, values: np.ndarray) -> GraphArray: ...

    @abstractmethod
    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray: ...

    @abstractmethod
    def number(self, array: GraphArray) -> Any:
        """A symbol for the value of an array with one integer."""

    @abstractmethod
    def leading(self, array: GraphArray, count: Any) -> GraphArray:
        """The first `count` rows of the array's first item."""


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to whatever is inside nested lists and tuples."""
    if not isinstance(value, list | tuple):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)


def first_leaf(value: Any) -> Any:
    return first_leaf(value[0]) if isinstance(value, list | tuple) and value else value
