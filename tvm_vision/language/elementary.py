"""Sine and exponential from plain arithmetic, so that every target gets the same bits. Their own functions differ."""

import math
from collections.abc import Sequence

from tvm import tirx

from . import ir
from .expr import Expr, bits_of, cast, dtype_of, select

_SINE_TERMS = {"float32": 5, "float64": 9}
_DECAY = {"float32": (8, 87, 127, 23), "float64": (14, 708, 1023, 52)}
"""The terms of the series, the x from which the result is 0, and the exponent's bias and position."""
_SHORT_LOG_2 = 355 / 512
"""The first bits of log(2), whose products with small whole numbers are exact."""


def sine(degrees: Expr) -> Expr:
    """For -45 to 45 degrees."""
    dtype = dtype_of(degrees)
    x = ir.let(degrees * cast(math.pi / 180, dtype))
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(_SINE_TERMS[dtype])]
    return ir.let(x * _polynomial(series, ir.let(x * x)))


def decay(x: Expr) -> Expr:
    """`exp(-x)`, for x from 0 up. It is 1 at 0 and never more, and it is 0 where it would nearly underflow."""
    dtype, x = dtype_of(x), ir.let(x)
    (terms, most, bias, position), integer = _DECAY[dtype], f"int{bits_of(dtype)}"
    halvings = ir.let(tirx.floor(tirx.min(x, most) * cast(1 / math.log(2), dtype) + 0.5))
    rest = ir.let((halvings * _SHORT_LOG_2 - x) + halvings * cast(math.log(2) - _SHORT_LOG_2, dtype))
    power = tirx.reinterpret(dtype, (bias - cast(halvings, integer)) << cast(position, integer))
    return ir.let(select(x < most, _polynomial([1 / math.factorial(k) for k in range(terms)], rest) * power, 0))


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = cast(coefficients[-1], dtype_of(x))
    for coefficient in coefficients[-2::-1]:
        total = total * x + cast(coefficient, dtype_of(x))
    return total
