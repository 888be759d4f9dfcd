"""While PyTorch traces, a public function runs on a place that only infers the shapes of its results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tvm_vision.api.graph import GraphArray, GraphPlace
from tvm_vision.compiler.precompiled import signature_of
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.place import dtype_name
from tvm_vision.runtime.signature import MAX_ELEMENTS, Signature, evaluate


class _Shape(tuple[Any, ...]):
    """A tuple compares its items before its length, which PyTorch cannot do for a size that depends on data."""

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, tuple) and len(self) == len(other) and tuple(self) == tuple(other)


class ShapePlace(GraphPlace):
    noun = "a PyTorch tensor"

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def wrap(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return GraphArray(self, value, _Shape(value.shape), dtype_name(value.dtype)) if is_tensor else value

    def signature(self, variant: Variant, argument_count: int) -> Signature:
        return signature_of(variant)

    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        signature = self.signature(variant, len(arguments))
        shapes = self.result_shapes(signature, arguments)
        return [self._empty(shape, result.dtype) for shape, result in zip(shapes, signature.results, strict=True)]

    def result_shapes(self, signature: Signature, arguments: Sequence[Any]) -> list[list[Any]]:
        names = {"min": _lesser, "max": torch.sym_max}
        for name, (number, axis) in signature.symbols().items():
            names[name] = arguments[number] if axis is None else arguments[number].shape[axis]
        return [[evaluate(size, names) for size in result.shape or ()] for result in signature.results]

    def trim(self, array: GraphArray, count: GraphArray) -> GraphArray:
        return self._empty([torch.library.get_ctx().new_dynamic_size()], array.dtype)

    def from_numpy(self, values: np.ndarray) -> GraphArray:
        return self._empty(values.shape, values.dtype.name)

    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray:
        return self._empty(shape, array.dtype)

    def _empty(self, shape: Sequence[Any], dtype: str) -> GraphArray:
        return self.wrap(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self.device))


def _lesser(a: Any, b: Any) -> Any:
    """The absence of a limit is left out, or PyTorch 2.7 would make it a condition on the other size."""
    limits = [size for size in (a, b) if type(size) is not int or size < MAX_ELEMENTS]
    return limits[0] if len(limits) == 1 else torch.sym_min(a, b)
