"""Each public operator as `torch.ops.tvm_vision.<name>`.

When a compiled graph runs, that is the public function itself. While PyTorch traces, the same function runs on a
place that only works out the shapes of its results.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tvm_vision import public
from tvm_vision.api.graph import GraphArray, GraphPlace, first_leaf, graph_operators
from tvm_vision.compiler.lower import lower
from tvm_vision.compiler.targets import Cpu
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.places import dtype_name
from tvm_vision.runtime.signature import Signature

from .packing import SCHEMA, Packed, unpack


def emit(function: Any, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What `torch.compile` traces in place of a public function."""
    if name not in _RESULT_TYPES or not isinstance(first_leaf([*arguments, *options.values()]), torch.Tensor):
        return outside_the_graph(function, arguments, options)
    packed = Packed()
    layout = packed.add((arguments, options))
    results = getattr(torch.ops.tvm_vision, name)(packed.tensors, packed.integers, packed.reals, layout)
    if len(results) == 1:
        return results[0]
    return tuple(results) if _RESULT_TYPES[name] is None else _RESULT_TYPES[name](*results)


@torch.compiler.disable
def outside_the_graph(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return function(*arguments, **options)


class _ShapePlace(GraphPlace):
    noun = "a PyTorch tensor"

    def __init__(self, device: torch.device, is_static: bool) -> None:
        self._device, self._is_static = device, is_static

    def wrap(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        shape = tuple(map(int, value.shape) if self._is_static else value.shape)
        return GraphArray(self, value, shape, dtype_name(value.dtype))

    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        signature, names = _signature(variant), {"min": torch.sym_min, "max": torch.sym_max}
        for name, (number, axis) in signature.symbols().items():
            names[name] = arguments[number] if axis is None else arguments[number].shape[axis]
        return [self._empty([eval(size, names) for size in r.shape or ()], r.dtype) for r in signature.results]

    def constant(self, values: np.ndarray) -> GraphArray:
        return self._empty(values.shape, values.dtype.name)

    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray:
        return self._empty(shape, array.dtype)

    def number(self, array: GraphArray) -> torch.SymInt:
        return torch.library.get_ctx().new_dynamic_size()

    def leading(self, array: GraphArray, count: Any) -> GraphArray:
        return self._empty([count, *array.shape[2:]], array.dtype)

    def _empty(self, shape: Sequence[Any], dtype: str) -> GraphArray:
        tensor = torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self._device)
        return GraphArray(self, tensor, tuple(shape), dtype)


@functools.cache
def _signature(variant: Variant) -> Signature:
    """Results have the same shapes on every target."""
    return lower(variant, Cpu().schedule()).signature


@torch.compiler.disable
def _run(name: str, *packed: Any) -> list[torch.Tensor]:
    arguments, options = unpack(packed, torch.Tensor.numpy)
    return _listed(getattr(public, name)(*arguments, **options))


def _describe(name: str, *packed: Any) -> list[torch.Tensor]:
    """The values in NumPy arguments are not known yet, and no shape depends on them."""
    arguments, options = unpack(packed, lambda t: np.ones([*map(int, t.shape)], dtype_name(t.dtype)))
    function, device = getattr(public, name), first_leaf([*arguments, *options.values()]).device
    try:
        return _listed(_ShapePlace(device, is_static=False).trace(function, arguments, options))
    except TypeError:  # A size that chooses the variant, such as a picture's channels, cannot stay a symbol.
        return _listed(_ShapePlace(device, is_static=True).trace(function, arguments, options))


def _listed(result: Any) -> list[torch.Tensor]:
    return list(result) if isinstance(result, tuple) else [result]


def _register(name: str) -> Any:
    """Returns the named tuple that the operator's results come in, if there is one."""
    # Calls keep constants on the GPU between runs, which PyTorch does not allow in its CUDA graphs' memory pool.
    torch.library.define(f"tvm_vision::{name}", SCHEMA, tags=[torch.Tag.cudagraph_unsafe])
    torch.library.impl(f"tvm_vision::{name}", ("cpu", "cuda"), functools.partial(_run, name))
    torch.library.register_fake(f"tvm_vision::{name}", functools.partial(_describe, name))
    result_type = getattr(public, name).__annotations__["return"]
    return result_type if hasattr(result_type, "_fields") else None


_RESULT_TYPES = {name: _register(name) for name in graph_operators()}
