"""Repeated calls on PyTorch's GPU tensors, without the checks that they have already passed.

The kernels often take less time than checking the arguments does. So a call is traced once into a function that only
allocates and launches, if its arguments have the same shapes, types and options, and otherwise returns None.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs
import numpy as np

from tvm_vision.compiler.variant import Variant
from tvm_vision.pytorch import Function
from tvm_vision.runtime import driver
from tvm_vision.runtime.dltensor import describe
from tvm_vision.runtime.places import TorchPlace, dtype_name, place_of

from .call import operator_for
from .graph import GraphArray, GraphPlace, first_leaf
from .listing import Listing

Replay = Callable[[Sequence[Any], dict[str, Any]], Any]

_REMEMBERED_SHAPES = 1024
_CALLS_OF_A_SHAPE = 16
_LARGEST_CONSTANT_BYTES = 1 << 16
_MOST_CONDITIONS = 512
_UNUSED_ADDRESS = 256
_PLAIN = {bool, int, float, str, type(None), np.float32, np.float64, np.int32, np.int64}


class _Unsuited(Exception):
    """The call has to go the ordinary way."""


def replayed(function: Function) -> Function:
    """For a public function that can be part of a graph. Under `torch.compile` it becomes one node."""
    name = function.__name__
    memory = _Memory(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return function(*arguments, **options)
        if torch.compiler.is_dynamo_compiling():
            from tvm_vision.pytorch.operators import emit

            return emit(function, name, arguments, options)
        if (result := memory.latest(arguments, options)) is None:
            result = memory.search(arguments, options)
        return function(*arguments, **options) if result is None else result

    # PyTorch counts recompilations by code object, so each function needs its own.
    call.__code__ = call.__code__.replace(co_name=name)  # type: ignore[attr-defined]
    return cast(Function, call)


class _Memory:
    """A function's replays, by the shape of the first tensor. A shape that comes only once is not worth a trace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.latest: Replay = lambda arguments, options: None
        self._function = function
        self._by_shape: dict[Any, tuple[Replay, ...]] = {}

    def search(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """The result, or None if the call has to go the ordinary way."""
        first = first_leaf((*arguments, *options.values()))
        if type(first) is not sys.modules["torch"].Tensor:
            return None
        if (known := self._by_shape.get(first.shape)) is None:
            if len(self._by_shape) >= _REMEMBERED_SHAPES:
                self._by_shape.clear()
            self._by_shape[first.shape] = ()
            return None
        for replay in known:
            if (result := replay(arguments, options)) is not None:
                self.latest = replay
                return result
        try:
            replay = _Trace(first).record(self._function, arguments, options)
        except (_Unsuited, TypeError, ValueError):
            return None
        self.latest, self._by_shape[first.shape] = replay, (replay, *known)[:_CALLS_OF_A_SHAPE]
        return replay(arguments, options)


class _Trace(GraphPlace):
    """One call, as a listing. The value of each of its arrays is the name of a variable."""

    noun = "a PyTorch tensor"

    def __init__(self, first: Any) -> None:
        self._place = place = cast(TorchPlace, place_of(first, ""))
        if not place.is_current():
            raise _Unsuited
        self._listing = Listing("arguments", "options")
        self._tensors: dict[str, Any] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._allocators: dict[str, str] = {}

    def record(self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Replay:
        listing, bind = self._listing, self._listing.bind
        listing.conditions.append(f"len(options) == {len(options)}")
        listing.conditions += [f"{bind(name)} in options" for name in options]
        arguments = self._admit("arguments", arguments)
        result = function(*arguments, **{k: self._admit(f"options[{bind(k)}]", v) for k, v in options.items()})
        are_alike = bind(self._place.likeness(list(self._tensors.values())))
        listing.conditions += [f"{are_alike}({', '.join(self._tensors)})", f"{bind(self._place)}.is_current()"]
        listing.conditions += [f"not {x}.data_ptr() % {tensor.itemsize}" for x, tensor in self._tensors.items()]
        if self._constants:
            uploader = bind(_uploader(self._place, list(self._constants.values())))
            listing.body.insert(0, f"[{', '.join(self._constants)}] = {uploader}()")
        if isinstance(result, tuple):
            parts = "".join(f"{part.value}, " for part in result)
            listing.body.append(f"return tuple.__new__({bind(type(result))}, ({parts}))")
        else:
            listing.body.append(f"return {result.value}")
        return listing.function()

    def _admit(self, formula: str, value: Any) -> Any:
        """Requires of later calls all that the checks could tell of a value. Its tensors become `GraphArray`s."""
        kind, x = type(value), self._listing.variable()
        bind, require = self._listing.bind, self._listing.conditions.append
        require(f"type({x} := {formula}) is {bind(kind)}")
        if len(self._listing.conditions) > _MOST_CONDITIONS:
            raise _Unsuited
        if kind in _PLAIN or (attrs.has(kind) and kind.__hash__ not in (None, object.__hash__)):
            require(f"({x} is {(same := bind(value))} or {x} == {same})")
        elif kind is tuple or kind is list:
            require(f"len({x}) == {len(value)}")
            return kind([self._admit(f"{x}[{i}]", item) for i, item in enumerate(value)])
        elif kind is np.ndarray and value.nbytes <= _LARGEST_CONSTANT_BYTES:
            require(f"{x}.shape == {bind(value.shape)} and {x}.dtype == {bind(value.dtype)}")
            require(f"{x}.tobytes() == {bind(value.tobytes())}")
        elif kind is sys.modules["torch"].Tensor and self._is_plain(value):
            self._tensors[x] = value
            return GraphArray(self, x, tuple(value.shape), dtype_name(value.dtype))
        else:
            raise _Unsuited
        return value

    def _is_plain(self, tensor: Any) -> bool:
        # `likeness` refuses a tensor that is given twice.
        if place_of(tensor, "") is not self._place or any(tensor is other for other in self._tensors.values()):
            return False
        return tensor.is_contiguous() and not tensor.is_neg() and not tensor.data_ptr() % tensor.itemsize

    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        bind = self._listing.bind
        operator = operator_for(self._place.target, variant.operator, arguments, variant.options)
        if (plan := operator.plan(arguments)).has_empty_array:
            raise _Unsuited
        results = [self._allocate(*kind) for kind in plan.results]
        names = [value.value if isinstance(value, GraphArray) else bind(value) for value in (*arguments, *results)]
        if plan.scratch[0] == (1,):
            # No part of it is in use, so any address will do.
            names.append(bind(describe(_UNUSED_ADDRESS, *plan.scratch, self._place.gpu)))
        else:
            names.append(self._allocate(*plan.scratch).value)
        self._listing.body.append(f"{bind(operator.function)}({', '.join(names)})")
        return results

    def constant(self, values: np.ndarray) -> GraphArray:
        name = self._listing.variable()
        self._constants[name] = values.copy()
        return GraphArray(self, name, values.shape, dtype_name(values.dtype))

    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray:
        if array.value in self._constants:
            return self.constant(self._constants[array.value].reshape(shape))
        view = self._listing.assign(f"{array.value}.view({self._listing.bind(tuple(shape))})")
        return GraphArray(self, view, tuple(shape), array.dtype)

    def number(self, array: GraphArray) -> str:
        """The last launch writes it straight to the host, which saves a copy."""
        self._listing.values[self._allocators[array.value]] = self._place.mailbox
        return self._listing.assign(f"{self._listing.bind(self._place.read_mailbox)}()")

    def leading(self, array: GraphArray, count: str) -> GraphArray:
        self._listing.body.append(f"{array.value}.resize_(({count}, *{self._listing.bind(array.shape[2:])}))")
        return array

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> GraphArray:
        allocator = self._listing.bind(self._place.allocator(shape, dtype))
        name = self._listing.assign(f"{allocator}()")
        self._allocators[name] = allocator
        return GraphArray(self, name, shape, dtype)


def _uploader(place: TorchPlace, constants: list[np.ndarray]) -> Callable[[], list[Any]]:
    """A function that returns the constants, ready in the order of the current stream."""

    def upload(stream: int) -> list[Any]:
        return [place.constant(values) for values in constants]

    uploaded = functools.lru_cache(maxsize=8)(upload)

    def ready() -> list[Any]:
        stream = place.stream()
        return upload(stream) if driver.is_capturing(stream) else uploaded(stream)

    return ready
