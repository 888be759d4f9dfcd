"""Sine and exponential as polynomials, so that every target gets the same bits. The targets' math libraries differ."""

import math
from collections.abc import Sequence

from tvm import tirx

from . import ir
from .expr import Expr, bits_of, cast, dtype_of, select

_SINE_TERMS = {"float32": 5, "float64": 9}
_EXP_PARAMETERS = {"float32": (8, 87, 127, 23), "float64": (14, 708, 1023, 52)}
"""By type: the number of Taylor terms, the x from which the result is 0, and the exponent's bias and bit position."""
_LOG_2_HIGH = 355 / 512
"""The leading bits of log(2). Products with small integers are exact, as Cody-Waite range reduction requires."""


def sine(degrees: Expr) -> Expr:
    """The Taylor series, for -45 to 45 degrees."""
    dtype = dtype_of(degrees)
    x = ir.let(degrees * cast(math.pi / 180, dtype))
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(_SINE_TERMS[dtype])]
    return ir.let(x * _polynomial(series, ir.let(x * x)))


def decay(x: Expr) -> Expr:
    """`exp(-x)` for x >= 0. It is exactly 1 at 0, never more, and flushes to 0 just before it would underflow."""
    dtype = dtype_of(x)
    x = ir.let(x)
    terms, cutoff, bias, position = _EXP_PARAMETERS[dtype]
    integer = f"int{bits_of(dtype)}"
    halvings = ir.let(tirx.floor(tirx.min(x, cutoff) * cast(1 / math.log(2), dtype) + 0.5))
    rest = ir.let((halvings * _LOG_2_HIGH - x) + halvings * cast(math.log(2) - _LOG_2_HIGH, dtype))
    power = tirx.reinterpret(dtype, (bias - cast(halvings, integer)) << cast(position, integer))
    return ir.let(select(x < cutoff, _polynomial([1 / math.factorial(k) for k in range(terms)], rest) * power, 0))


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = cast(coefficients[-1], dtype_of(x))
    for coefficient in coefficients[-2::-1]:
        total = total * x + cast(coefficient, dtype_of(x))
    return total
