"""Binary search inside a program."""

from collections.abc import Callable

from . import ir
from .expr import Expr, select


def partition_point(start: Expr, stop: Expr, holds: Callable[[Expr], Expr]) -> Expr:
    """The first index in [start, stop) where `holds` is false, or else `stop`. It has to stay false from there on."""
    low, high = ir.variable(start), ir.variable(stop)
    with ir.repeat(low.value < high.value):
        middle = ir.let(low.value + (high.value - low.value) // 2)
        is_before = ir.let(holds(middle))
        low.value = select(is_before, middle + 1, low.value)
        high.value = select(is_before, high.value, middle)
    return low.value
