"""Steps that are written once, for one thread and for many that work together."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

from tvm import tirx

from . import ir
from .expr import Expr, select

Update = Literal["Add", "Max", "Exch"]

_UPDATES = {"Add": operator.add, "Max": tirx.max, "Exch": lambda old, new: new}


class Team:
    """The threads that share a step. This class is a team of one. Every member has to reach `sync` and `scan`."""

    size: int = 1
    member: Expr = 0

    def sync(self) -> None:
        """What any member has written before this, all can read after it."""

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        """The sum over the members before this one, and the sum over all."""
        return 0, ir.let(value)

    def update(self, how: Update, array: ir.Array, index: Any, value: Expr) -> Expr:
        """Changes an element that other threads may be changing too, and returns what it held."""
        old = ir.let(array[index])
        array[index] = _UPDATES[how](old, value)
        return old

    def replace(self, array: ir.Array, index: Any, expected: Expr, value: Expr) -> Expr:
        """As `update`, but stores the value only if the element holds what is expected."""
        old = ir.let(array[index])
        array[index] = select(old == expected, value, old)
        return old

    def share(self, count: Expr) -> Iterator[Expr]:
        """A loop over this member's share of a range."""
        return ir.loop(self.member, count, self.size)

    def lay_out(self, count: Expr, size_of: Callable[[Expr], Expr], put: Callable[[Expr, Expr], None]) -> Expr:
        """Lays items end to end, in order: calls `put(item, start)` for each, and returns the sum of their sizes."""
        length = ir.let(tirx.ceildiv(count, self.size))
        first, own = ir.let(self.member * length), ir.variable(0)
        stop = ir.let(tirx.min(first + length, count))
        if self.size > 1:
            for item in ir.loop(first, stop):
                own.value += size_of(item)
        before, total = self.scan(own.value)
        start = ir.variable(before)
        for item in ir.loop(first, stop):
            size = ir.let(size_of(item))
            put(item, start.value)
            start.value += size
        return total if self.size > 1 else ir.let(start.value)


def bisect(start: Expr, stop: Expr, is_beyond: Callable[[Expr], Expr]) -> Expr:
    """In a program, the first number of a range from which on a condition holds, or else `stop`."""
    low, high = ir.variable(start), ir.variable(stop)
    with ir.repeat(low.value < high.value):
        middle = ir.let(low.value + (high.value - low.value) // 2)
        holds = ir.let(is_beyond(middle))
        low.value, high.value = select(holds, low.value, middle + 1), select(holds, middle, high.value)
    return ir.let(low.value)
