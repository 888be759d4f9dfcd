"""A row-wise softmax, fused with an elementwise computation on each probability."""

import operator
from collections.abc import Callable, Iterator

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Request, Results, Schedule
from tvm_vision.language.expr import Expr, cast
from tvm_vision.language.tabulate import Fields, Table

Combine = Callable[[Expr, Expr], Expr]


@attrs.frozen(eq=False)
class TabulateSoftmax(Request[Results]):
    """Tensors in the shape of `logits`, as from `Tabulate`. `fields(b, n, c, probability)` gives their elements.

    In a row that has a NaN, every probability is NaN.
    """

    logits: te.Tensor
    """[B, N, C]"""
    dtype: str
    fields: Callable[[Expr, Expr, Expr, Expr], Fields]

    def write_row(
        self,
        table: Table,
        row: Expr,
        loop: Callable[[Expr], Iterator[Expr]] = ir.loop,
        reduce: Callable[[Expr, Combine], Expr] = lambda value, _: value,
    ) -> None:
        """To run it on several threads, pass a `loop` over one thread's classes, and a `reduce` across the threads."""
        _, n, classes = self.logits.shape
        b, box = ir.let(row // n), ir.let(row % n)
        maximum = ir.variable(tirx.min_value(self.dtype))
        total = ir.variable(0, self.dtype)

        def term(c: Expr) -> Expr:
            return tirx.exp(cast(self.logits[b, box, c], self.dtype) - maximum.value)

        for c in loop(classes):
            maximum.value = tirx.max(maximum.value, cast(self.logits[b, box, c], self.dtype))
        maximum.value = reduce(maximum.value, tirx.max)
        for c in loop(classes):
            total.value += term(c)
        total.value = reduce(total.value, operator.add)
        for c in loop(classes):
            table.write((b, box, c), self.fields(b, box, c, ir.let(term(c) / total.value)))

    def compute(self, schedule: Schedule) -> Results:
        batch, n, _ = self.logits.shape
        with ir.Program("softmax") as program:
            table = Table(program, self.logits.shape)
            for row in schedule.each(batch * n):
                self.write_row(table, row)
        return table.results()
