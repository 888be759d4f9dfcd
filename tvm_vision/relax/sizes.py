"""A lowered function's sizes, in terms of the symbolic sizes of a graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tvm_vision.language.expr import Expr, as_expr, cast, dtype_of, product, select

_BINARY: dict[Any, Callable[..., Expr]] = {
    **{tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul},
    **{tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod, tirx.Min: tirx.min, tirx.Max: tirx.max},
    **{tirx.EQ: operator.eq, tirx.NE: operator.ne, tirx.LT: operator.lt, tirx.LE: operator.le},
    **{tirx.GT: operator.gt, tirx.GE: operator.ge, tirx.And: tirx.all, tirx.Or: tirx.any},
}


class Sizes:
    """Rebuilds the function's int32 expressions in int64, from each argument's shape or value.

    A substitution would neither widen them nor fold constants, and Relax cannot compute a size with no symbol in it.
    """

    def __init__(self, function: tirx.PrimFunc, given: Sequence[Any]) -> None:
        self._values: dict[tirx.Var, Expr] = {}
        for parameter, argument in zip(function.params, given, strict=False):
            is_tensor = tirx.is_buffer_var(parameter)
            for size, value in zip(parameter.ty.shape, argument, strict=True) if is_tensor else [(parameter, argument)]:
                if isinstance(size, tirx.Var) and "int" in dtype_of(size):
                    self._values.setdefault(size, cast(value, "int64"))

    def __call__(self, size: Expr) -> Expr:
        dtype = "bool" if dtype_of(size) == "bool" else "int64"
        match size:
            case tirx.Var():
                return self._values[size]
            case tirx.IntImm():
                return cast(size.value, dtype)
            case tirx.Cast():
                return cast(self(size.value), dtype)
            case tirx.Not():
                truth = self(size.a)
                return cast(int(not truth.value), dtype) if isinstance(truth, tirx.IntImm) else tirx.Not(truth)
            case tirx.Select():
                truth, yes, no = map(self, (size.condition, size.true_value, size.false_value))
                return (yes if truth.value else no) if isinstance(truth, tirx.IntImm) else select(truth, yes, no)
        return as_expr(_BINARY[type(size)](self(size.a), self(size.b)))

    def elements(self, shape: Sequence[Expr]) -> Expr:
        return product(*map(self, shape))
