"""A Relax function under construction, as a place for the public functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.target import Target

from tvm_vision.api.graph import GraphArray, GraphPlace
from tvm_vision.compiler.lower import interface
from tvm_vision.compiler.variant import Variant
from tvm_vision.language.expr import cast, dtype_of
from tvm_vision.runtime.signature import MAX_ELEMENTS, Signature

from .calls import constant_value, make_call, shape_of


class RelaxPlace(GraphPlace):
    noun = "a Relax tensor"

    def __init__(self, builder: relax.BlockBuilder, target: Target | None) -> None:
        super().__init__()
        self.builder = builder
        self.target = target
        self.is_cuda = target is not None and target.kind.name == "cuda"

    def wrap(self, value: Any) -> Any:
        if isinstance(value, tirx.IntImm | tirx.FloatImm):
            return value.value
        if not isinstance(value, relax.Expr):
            return value
        value = self.builder.normalize(value)
        return self.array(value) if isinstance(value.ty, relax.TensorType) else value

    def array(self, tensor: relax.Expr) -> GraphArray:
        """Gives the tensor a variable, and a symbol to each size that has none."""
        tensor = self.builder.normalize(tensor)
        if isinstance(tensor, relax.Call | relax.TupleGetItem):
            tensor = self.builder.emit(tensor)
        kind = tensor.ty
        if kind.ndim < 0 or not kind.dtype:
            raise ValueError(f"expected a tensor of known rank and type, got {kind}")
        if not isinstance(kind.shape, relax.ShapeExpr):
            sizes = [self._symbol() for _ in range(kind.ndim)]
            tensor = self.builder.match_cast(tensor, relax.TensorType(sizes, kind.dtype, kind.vdevice))
        return GraphArray(self, tensor, shape_of(tensor), str(kind.dtype))

    def signature(self, variant: Variant, argument_count: int) -> Signature:
        return interface(variant)

    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        values = [argument.value if isinstance(argument, GraphArray) else argument for argument in arguments]
        results = self.builder.emit(make_call(self.builder, variant, values, self.target))
        count = len(results.ty.fields) - (self.target is not None)
        return [self.array(relax.TupleGetItem(results, i)) for i in range(count)]

    def from_numpy(self, values: np.ndarray) -> GraphArray:
        return self.array(relax.const(values, values.dtype.name))

    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray:
        """A view, which may also be of the array's first elements alone."""
        return self.array(relax.op.memory.view(array.value, [cast(size, "int64") for size in shape]))

    def number(self, array: GraphArray) -> tirx.Var:
        """Reading it synchronizes. It must not be negative."""
        return self.numbers(array, 1)[0]

    def numbers(self, array: GraphArray, count: int) -> list[tirx.Var]:
        symbols = [self._symbol() for _ in range(count)]
        kind = relax.ShapeType(ndim=count)
        shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", array.value, ty_args=kind)
        self.builder.match_cast(shape, relax.ShapeType(symbols))
        return symbols

    def trim(self, array: GraphArray, count: GraphArray) -> GraphArray:
        return self.reshape(array, [self.number(count)])

    def astype(self, array: GraphArray, dtype: str) -> GraphArray:
        return array if array.dtype == dtype else self.array(relax.op.astype(array.value, dtype))

    def tensor_of(self, value: Any) -> relax.Expr:
        """A shape or a scalar expression as a tensor."""
        if isinstance(value, tirx.IntImm | tirx.FloatImm):
            return relax.const(value.value, dtype_of(value))
        if tvm.ir.is_prim_expr(value):
            return self.builder.emit_te(scalar_tensor, value)
        return self.builder.emit(relax.op.shape_to_tensor(value))

    def single(self, value: Any, dtype: str) -> GraphArray:
        """A number, a scalar expression or a tensor of one element, as a tensor of shape [1]."""
        if not isinstance(value, int | float):
            tensor = value if isinstance(value.ty, relax.TensorType) else self.tensor_of(value)
            if (value := constant_value(tensor)) is None:
                return self.astype(self.reshape(self.array(tensor), [1]), dtype)
        return self.from_numpy(np.array([value], dtype))

    def count(self, single: GraphArray) -> Any:
        """The value of an int64 `single` as a size: 0 if it is negative, and a symbol if it is computed."""
        if (known := constant_value(single.value)) is not None:
            return min(max(known, 0), MAX_ELEMENTS)
        return self.number(self.array(relax.op.maximum(single.value, relax.const(0, "int64"))))

    def _symbol(self) -> tirx.Var:
        return tirx.Var(self.builder.get_unique_name("size"), "int64")


def scalar_tensor(value: Any) -> te.Tensor:
    """TVM names the kernel after this function, so it cannot be a lambda."""
    return te.compute((), lambda: value, "scalar")
