"""Cooperative steps written once for any number of threads, in the manner of CUDA's cooperative groups."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

from tvm import tirx

from . import ir
from .expr import Expr, select

AtomicOperation = Literal["Add", "Max", "Exch"]

_UPDATES = {"Add": operator.add, "Max": tirx.max, "Exch": lambda old, new: new}


class ThreadGroup:
    """Threads that cooperate on a step. All of them have to reach `sync` and `scan`.

    This base class is a single thread. The CUDA schedule subclasses it for a warp and for a block.
    """

    size: int = 1
    rank: Expr = 0

    def sync(self) -> None:
        """A barrier: earlier writes of any thread are visible to all afterwards."""

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        """The exclusive prefix sum over the threads, and the total."""
        return 0, ir.let(value)

    def atomic(self, operation: AtomicOperation, array: ir.Array, index: Any, value: Expr) -> Expr:
        """An atomic read-modify-write, which returns the old value."""
        old = ir.let(array[index])
        array[index] = _UPDATES[operation](old, value)
        return old

    def compare_and_swap(self, array: ir.Array, index: Any, expected: Expr, value: Expr) -> Expr:
        """An atomic compare-and-swap, which returns the old value."""
        old = ir.let(array[index])
        array[index] = select(old == expected, value, old)
        return old

    def strided(self, count: Expr) -> Iterator[Expr]:
        """A loop over `range(count)` in which thread i takes i, i + size, and so on."""
        return ir.loop(self.rank, count, self.size)

    def assign_offsets(self, count: Expr, size_of: Callable[[Expr], Expr], put: Callable[[Expr, Expr], None]) -> Expr:
        """Calls `put(item, offset)` with the exclusive prefix sum of the items' sizes, and returns their total."""
        length = ir.let(tirx.ceildiv(count, self.size))
        first = ir.let(self.rank * length)
        subtotal = ir.variable(0)
        stop = ir.let(tirx.min(first + length, count))
        if self.size > 1:
            for item in ir.loop(first, stop):
                subtotal.value += size_of(item)
        before, total = self.scan(subtotal.value)
        start = ir.variable(before)
        for item in ir.loop(first, stop):
            size = ir.let(size_of(item))
            put(item, start.value)
            start.value += size
        return total if self.size > 1 else ir.let(start.value)
