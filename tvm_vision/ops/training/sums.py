"""Sums of an elementwise computation, in a fixed order. The same pass can fill tensors, such as a loss's gradient."""

import math
from collections.abc import Callable, Sequence

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Request, Results, Schedule
from tvm_vision.language.expr import Expr, cast, unravel
from tvm_vision.language.tabulate import Fields, Table

_CHUNK = 4096
"""A heuristic: enough elements for one task of a CPU thread."""


@attrs.frozen(eq=False)
class TabulateSums(Request[Results]):
    """`fields(*index)` gives the elements at an index into the shape `outer` + `inner`, by tensor name.

    Those named in `summed` are added up over `inner`, to tensors [rows]. The others are as in `Tabulate`.
    """

    outer: Sequence[Expr]
    inner: Sequence[Expr]
    summed: Sequence[str]
    dtype: str
    fields: Callable[..., Fields]

    @property
    def rows(self) -> Expr:
        """One for each index into `outer`."""
        return math.prod(self.outer, start=cast(1, "int32"))

    @property
    def length(self) -> Expr:
        return math.prod(self.inner)

    def add(self, table: Table, totals: Sequence[ir.Variable], row: Expr, position: Expr) -> None:
        """Evaluates one element."""
        index = [*map(ir.let, unravel(row, self.outer)), *map(ir.let, unravel(position, self.inner))]
        fields = self.fields(*index)
        for total, name in zip(totals, self.summed, strict=True):
            total.value += fields.pop(name)
        table.write(index, fields)

    def write(self, sums: Table, row: Expr, totals: Sequence[Expr]) -> None:
        fields = {name: cast(total, self.dtype) for name, total in zip(self.summed, totals, strict=True)}
        sums.write((row,), fields)

    def compute(self, schedule: Schedule) -> Results:
        """It adds in float64, because a long serial sum in float32 would lose digits."""
        chunks = tirx.ceildiv(self.length, _CHUNK)
        with ir.Program("sums") as program:
            table, sums = Table(program, (*self.outer, *self.inner)), Table(program, (self.rows,))
            partial = program.array("partial_sums", (self.rows, chunks, len(self.summed)), "float64")
            for task in schedule.each(self.rows * chunks):
                row, chunk = map(ir.let, unravel(task, (self.rows, chunks)))
                totals = [ir.variable(0, "float64") for _ in self.summed]
                for offset in ir.loop(tirx.min(self.length - chunk * _CHUNK, _CHUNK)):
                    self.add(table, totals, row, chunk * _CHUNK + offset)
                for number, total in enumerate(totals):
                    partial[row, chunk, number] = total.value
            for row in schedule.each(self.rows):
                totals = [ir.variable(0, "float64") for _ in self.summed]
                for chunk in ir.loop(chunks):
                    for number, total in enumerate(totals):
                        total.value += partial[row, chunk, number]
                self.write(sums, row, [total.value for total in totals])
        return sums.results() | table.results()
