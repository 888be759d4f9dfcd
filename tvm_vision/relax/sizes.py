"""A signature's formulas, evaluated on the symbolic sizes of a graph."""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tvm_vision.ops.expr import Expr, as_expr, cast, select
from tvm_vision.runtime.signature import Signature

_OPERATIONS: dict[Any, Callable[..., Expr]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, "min": tirx.min, "max": tirx.max},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: tirx.all, ast.Or: tirx.any, ast.Not: tirx.Not},
}


class Sizes:
    """From each argument's shape or value, turns formulas into 64-bit expressions."""

    def __init__(self, signature: Signature, given: Sequence[Any]) -> None:
        self._values = {
            name: cast(given[number] if axis is None else given[number][axis], "int64")
            for name, (number, axis) in signature.symbols().items()
        }

    def __call__(self, formula: str) -> Expr:
        return self._evaluate(ast.parse(formula, mode="eval").body)

    def elements(self, shape: Sequence[str]) -> Expr:
        return functools.reduce(operator.mul, map(self, shape), cast(1, "int64"))

    def _evaluate(self, node: ast.expr) -> Expr:
        key: Any
        match node:
            case ast.Name(name):
                return self._values[name]
            case ast.Constant(number):
                return cast(number, "int64")
            case ast.IfExp(condition, yes, no):
                return select(*map(self._evaluate, (condition, yes, no)))
            case ast.Call(ast.Name(name), operands):
                key = name
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                key, operands = type(sign), [left, right]
            case ast.BoolOp(word, operands):
                key = type(word)
            case ast.UnaryOp(prefix, operand):
                key, operands = type(prefix), [operand]
        return as_expr(_OPERATIONS[key](*map(self._evaluate, operands)))
