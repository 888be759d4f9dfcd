"""Scalar expressions, and the arithmetic that definitions and schedules can rely on.

On every target, each float `+`, `-`, `*`, `/` and `sqrt` is rounded once, as IEEE 754 says, and nothing is fused
unless `tirx.op.fma` asks for it. Only `exp` and `sigmoid` are approximate. `//` and `%` take operands that are not
negative. TVM turns `not (a < b)` into `a >= b`, so a comparison that may see NaN must never be negated.
An `if_then_else` between two loads makes only one of them, but may compute both addresses.
uint32 arithmetic wraps. On the CPU, LLVM assumes that uint64 arithmetic does not, so never compare a wrapped uint64.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from tvm_vision.options import compute_type as compute_type

Expr = Any
"""A TVM scalar expression, or a Python number standing for one."""

STORED = "stored"
"""The `te.compute` tag of an elementwise stage that is written to memory. Other elementwise stages are inlined."""


def as_expr(value: Expr) -> Expr:
    if isinstance(value, te.TensorSlice | tirx.expr.EqualOp | tirx.expr.NotEqualOp):
        return value.asobject()
    if isinstance(value, tirx.IterVar):
        return value.var
    return tirx.const(value) if isinstance(value, int | float) else value


def dtype_of(value: Expr) -> str:
    """The element type of an expression or a tensor."""
    return str(value.dtype if isinstance(value, te.Tensor) else as_expr(value).ty)


def bits_of(dtype: str) -> int:
    return tvm_ffi.dtype(dtype).bits


def cast(value: Expr, dtype: str) -> Expr:
    return tirx.const(value, dtype) if isinstance(value, int | float) else as_expr(value).astype(dtype)


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """`yes if condition else no` without a branch: both may be evaluated. A number takes the other's type."""
    dtype = dtype_of(no if isinstance(yes, int | float) else yes)
    return tirx.Select(as_expr(condition), cast(yes, dtype), cast(no, dtype))


def pick(index: Expr, values: Sequence[Expr]) -> Expr:
    """`values[index]`, evaluating only that one."""
    *others, result = values
    for position, value in reversed(list(enumerate(others))):
        result = tirx.if_then_else(index == position, value, result)
    return result


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    """`value` clamped to [low, high], or `low` if low > high. NaN stays NaN."""
    capped = select(value > high, high, value)
    return select(capped < low, low, capped)


def product(*factors: Expr) -> Expr:
    """A product of sizes, in 64 bits."""
    result = cast(1, "int64")
    for factor in factors:
        result = result * cast(factor, "int64")
    return result


def as_int64(values: Sequence[Expr]) -> list[Expr]:
    """For arithmetic on unchecked int32 values, whose sums and products could overflow."""
    return [cast(value, "int64") for value in values]


def unravel(number: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The indices of an element, from its position in row-major order."""
    indices: list[Expr] = []
    for extent in shape[:0:-1]:
        indices.insert(0, number % extent)
        number = number // extent
    return [number, *indices] if shape else []


def substitute(node: Any, values: Mapping[tirx.Var, Expr]) -> Any:
    return tvm_ffi.structural_map(node, (ir.Var, lambda var: values.get(var, var)))
