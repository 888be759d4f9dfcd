"""The public functions on the values of a graph.

A public operator only checks its arguments and talks to a place. Given `GraphArray`s, whose place is a `GraphPlace`,
it adds itself to a graph and runs nothing. So a front end needs no code for any one operator.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.runners import check_finite
from tvm_vision.runtime.signature import Signature


@attrs.frozen(eq=False)
class GraphArray:
    graph_place: "GraphPlace"
    value: Any
    """What the graph calls it."""
    shape: tuple[Any, ...]
    """An `int` for each size that is known, and the graph's own symbol for each other."""
    dtype: str


@attrs.frozen
class Node:
    """The `Runner` of a graph: it adds a call, where a module's would run it."""

    place: "GraphPlace"
    variant: Variant

    def run(self, arguments: Sequence[Any]) -> list[GraphArray]:
        signature = self.place.signature(self.variant, len(arguments))
        signature.check(arguments)
        values = list(arguments)
        for i, parameter in enumerate(signature.arguments):
            if isinstance(values[i], np.ndarray):
                check_finite(parameter.called, values[i])
                values[i] = self.place.from_numpy(values[i])
        return self.place.emit(self.variant, values)

    def run_trimmed(self, arguments: Sequence[Any]) -> GraphArray | list[GraphArray]:
        first, *others, count = self.run(arguments)
        first = self.place.trim(first, count)
        return [first, *(self.place.trim_like(other, first) for other in others)] if others else first

    def run_counted(self, arguments: Sequence[Any]) -> list[Any]:
        raise TypeError(f"{self.variant.operator}: a graph cannot synchronize to read a count")


class GraphPlace(Place):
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
    def signature(self, variant: Variant, argument_count: int) -> Signature: ...

    @abstractmethod
    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        """Adds a call, whose arguments are those of the operator's definition, and returns its results."""

    @abstractmethod
    def trim(self, array: GraphArray, count: GraphArray) -> GraphArray:
        """A list [1, N], cut to the length in `count` [1]."""

    def trim_like(self, array: GraphArray, trimmed: GraphArray) -> GraphArray:
        """Another list [1, N], cut to the same length. By default `reshape` may give a view of the first elements."""
        return self.reshape(array, trimmed.shape)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to whatever is inside nested lists and tuples."""
    if not isinstance(value, (list, tuple)):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)


def first_leaf(value: Any) -> Any:
    return first_leaf(value[0]) if isinstance(value, (list, tuple)) and value else value
