"""A signature's formulas, evaluated on the symbolic sizes of a graph."""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tvm_vision.language.expr import Expr, as_expr, cast, dtype_of, select
from tvm_vision.runtime.signature import Signature


def _negated(truth: Expr) -> Expr:
    return cast(int(not truth.value), "bool") if isinstance(truth, tirx.IntImm) else tirx.Not(truth)


_OPERATIONS: dict[Any, Callable[..., Expr]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, "min": tirx.min, "max": tirx.max},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: tirx.all, ast.Or: tirx.any, ast.Not: _negated},
}


class Sizes:
    """From each argument's shape or value, turns formulas into 64-bit expressions."""

    def __init__(self, signature: Signature, given: Sequence[Any]) -> None:
        self._values = {
            name: cast(given[number] if axis is None else given[number][axis], "int64")
            for name, (number, axis) in signature.symbols().items()
        }

    def __call__(self, formula: str) -> Expr:
        return self._number(ast.parse(formula, mode="eval").body)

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
                # Relax cannot compute a size that has no symbol in it, so whatever is known has to be folded here.
                if isinstance(truth := self._truth(condition), tirx.IntImm):
                    return self._number(yes if truth.value else no)
                return select(truth, self._number(yes), self._number(no))
            case ast.Call(ast.Name(name), operands):
                key = name
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                key, operands = type(sign), [left, right]
            case ast.BoolOp(word, operands):
                key = type(word)
            case ast.UnaryOp(prefix, operand):
                key, operands = type(prefix), [operand]
        read = self._truth if key in (ast.And, ast.Or, ast.Not) else self._number
        return as_expr(_OPERATIONS[key](*map(read, operands)))

    # As in Python, a formula may use a number as a truth value, and the other way round.

    def _truth(self, node: ast.expr) -> Expr:
        value = self._evaluate(node)
        return value if dtype_of(value) == "bool" else as_expr(value != 0)

    def _number(self, node: ast.expr) -> Expr:
        return cast(self._evaluate(node), "int64")
