"""Repeated calls on PyTorch's GPU tensors, without the checks that they have already passed.

The kernels often take less time than checking the arguments does. So a call is traced once into a few steps that only
allocate and launch, and later calls with the same shapes, types and options replay those steps.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, cast

import attrs
import numpy as np

from tvm_vision.compiler.variant import Variant
from tvm_vision.pytorch import Function
from tvm_vision.runtime import driver
from tvm_vision.runtime.dltensor import describe
from tvm_vision.runtime.places import TorchPlace, dtype_name, place_of

from .call import operator_for
from .graph import GraphArray, GraphPlace, map_leaves

Step = Callable[[list[Any]], None]
"""Reads and fills the slots of a call's list of values, which starts with its tensors."""

_REMEMBERED_CALLS = 1024
_LARGEST_CONSTANT_BYTES = 1 << 16
_UNUSED_ADDRESS = 256
_PLAIN = {bool, int, float, str, type(None), np.float32, np.float64, np.int32, np.int64}


class _Unsuited(Exception):
    """The call has to go the ordinary way."""


def replayed(function: Function) -> Function:
    """For a public function that can be part of a graph. Under `torch.compile` it becomes one node."""
    name = function.__name__
    traces: dict[Any, _Trace] = {}

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return function(*arguments, **options)
        if torch.compiler.is_dynamo_compiling():
            from tvm_vision.pytorch.operators import emit

            return emit(function, name, arguments, options)
        tensors: list[Any] = []
        try:
            key = _describe((*arguments, *options.values()), tensors), *options
            if (trace := traces.get(key)) is None:
                trace = _Trace(function, arguments, options, tensors)
                if len(traces) >= _REMEMBERED_CALLS:
                    traces.clear()
                traces[key] = trace
            if trace.place.is_current():
                return trace.replay(tensors)
        except _Unsuited:
            pass
        return function(*arguments, **options)

    # PyTorch counts recompilations by code object, so each function needs its own.
    call.__code__ = call.__code__.replace(co_name=name)  # type: ignore[attr-defined]
    return cast(Function, call)


def _describe(values: Iterable[Any], tensors: list[Any]) -> tuple[Any, ...]:
    """All that the checks could tell of some values. The tensors among them are added to the list."""
    key: list[Any] = []
    tensor_type = sys.modules["torch"].Tensor
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            key += kind, value
        elif kind is tensor_type and value.is_contiguous() and not value.data_ptr() % value.itemsize:
            key += value.shape, value.dtype, value.get_device(), value.is_neg()
            tensors.append(value)
        elif kind is tuple or kind is list:
            key.append(_describe(value, tensors))
        elif kind is np.ndarray and tensors and value.nbytes <= _LARGEST_CONSTANT_BYTES:
            key += value.shape, value.dtype, value.tobytes()
        elif attrs.has(kind) and kind.__hash__ not in (None, object.__hash__):
            key.append(value)
        else:
            raise _Unsuited
    return tuple(key)


class _Trace(GraphPlace):
    """One call, as steps. The value of each of its arrays is the number of a slot."""

    noun = "a PyTorch tensor"

    def __init__(self, function: Any, arguments: Sequence[Any], options: dict[str, Any], tensors: list[Any]) -> None:
        self._steps: list[Step] = []
        self._slots: list[Any] = [None] * len(tensors)
        self._constants: dict[int, np.ndarray] = {}
        self._inputs, self._numbers = len(tensors), iter(range(len(tensors)))
        try:
            place = place_of(tensors[0] if tensors else None, "")
            if place.is_host or any(place_of(tensor, "") is not place or tensor.is_neg() for tensor in tensors):
                raise _Unsuited
            self.place = cast(TorchPlace, place)
            arguments, values = map_leaves(self.wrap, (arguments, tuple(options.values())))
            result = function(*arguments, **dict(zip(options, values, strict=True)))
        except (TypeError, ValueError):
            raise _Unsuited from None
        parts = result if isinstance(result, tuple) else (result,)
        self._result, self._build = itemgetter(*(part.value for part in parts)), getattr(result, "_make", None)
        self._uploaded = functools.lru_cache(maxsize=8)(self._upload)

    def replay(self, tensors: list[Any]) -> Any:
        slots = self._slots
        if self._constants:
            stream = self.place.stream()
            slots = self._upload(stream) if driver.is_capturing(stream) else self._uploaded(stream)
        values = tensors + slots[self._inputs :]
        for step in self._steps:
            step(values)
        return self._build(self._result(values)) if self._build else self._result(values)

    def wrap(self, value: Any) -> Any:
        if type(value) is not sys.modules["torch"].Tensor:
            return value
        return GraphArray(self, next(self._numbers), tuple(value.shape), dtype_name(value.dtype))

    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        operator = operator_for(self.place.target, variant.operator, arguments, variant.options)
        plan, function = operator.plan(arguments), operator.function
        if plan.has_empty_array:
            raise _Unsuited
        given = [argument.value if isinstance(argument, GraphArray) else self._slot(argument) for argument in arguments]
        made = [self._array(*kind) for kind in (*plan.results, plan.scratch)]
        read = itemgetter(*given, *(array.value for array in made))
        self._makers = makers = {array.value: self.place.allocator(array.shape, array.dtype) for array in made}
        if plan.scratch[0] == (1,):
            # No part of it is in use, so any address will do.
            del makers[made[-1].value]
            self._slots[made[-1].value] = describe(_UNUSED_ADDRESS, *plan.scratch, self.place.gpu)

        def launch(values: list[Any]) -> None:
            for slot, make in makers.items():
                values[slot] = make()
            function(*read(values))

        self._steps.append(launch)
        return made[:-1]

    def constant(self, values: np.ndarray) -> GraphArray:
        array = self._array(values.shape, values.dtype.name)
        self._constants[array.value] = values.copy()
        return array

    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray:
        if array.value in self._constants:
            return self.constant(self._constants[array.value].reshape(shape))
        result = self._array(shape, array.dtype)
        source, target, sizes = array.value, result.value, result.shape

        def view(values: list[Any]) -> None:
            values[target] = values[source].view(sizes)

        self._steps.append(view)
        return result

    def number(self, array: GraphArray) -> None:
        """The last launch writes it straight to the host, which saves a copy."""
        self._makers[array.value] = self.place.mailbox

    def leading(self, array: GraphArray, count: None) -> GraphArray:
        def cut(values: list[Any]) -> None:
            values[array.value].resize_((self.place.read_mailbox(), *array.shape[2:]))

        self._steps.append(cut)
        return array

    def _slot(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _array(self, shape: Sequence[int], dtype: str) -> GraphArray:
        return GraphArray(self, self._slot(None), tuple(shape), dtype)

    def _upload(self, stream: int) -> list[Any]:
        """The slots, with constants that are ready in the order of the current stream."""
        constants = self._constants
        return [self.place.constant(constants[i]) if i in constants else v for i, v in enumerate(self._slots)]
