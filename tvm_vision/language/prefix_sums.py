"""Exclusive prefix sums, which turn counts into the offsets of a compacted result."""

from collections.abc import Callable

import attrs
from tvm import te

from . import ir
from .definition import Request, Schedule
from .expr import Expr
from .thread_group import ThreadGroup

_QUICK_TERMS = 4096
"""A CPU takes about as long for so many terms as it takes to wake a thread."""


@attrs.frozen(eq=False)
class PrefixSums(Request[te.Tensor]):
    """[rows, length + 1] of int32: for each row, the sums of `term(row, i)` before each `i`, and then the total."""

    name: str
    rows: Expr
    length: Expr
    term: Callable[[Expr, Expr], Expr]

    def compute(self, schedule: Schedule) -> te.Tensor:
        with ir.Program(self.name) as program:
            sums = self.declare(program)
            for row in schedule.each(self.rows, is_small=self.rows * self.length < _QUICK_TERMS):
                self.scan_row(ThreadGroup(), sums, row)
        return sums.tensor

    def declare(self, program: ir.Program) -> ir.Array:
        return program.array(self.name, (self.rows, self.length + 1), "int32")

    def scan_row(self, threads: ThreadGroup, sums: ir.Array, row: Expr) -> None:
        def put(i: Expr, offset: Expr) -> None:
            sums[row, i] = offset

        total = threads.assign_offsets(self.length, lambda i: self.term(row, i), put)
        with ir.when(threads.rank == 0):
            sums[row, self.length] = total
