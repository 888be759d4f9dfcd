"""An elementwise computation with several outputs. Unlike `te.compute`, it can keep intermediate values with `let`."""

import math
from collections.abc import Callable, Sequence

import attrs

from . import ir
from .definition import Request, Results, Schedule
from .expr import Expr, dtype_of, unravel

Fields = dict[str, Expr | tuple[Expr, ...]]


@attrs.frozen(eq=False)
class Tabulate(Request[Results]):
    """Tensors of one shape. `fields(let, *index)` returns each tensor's element at an index, by tensor name.

    A field that is a tuple adds a last axis.
    """

    shape: Sequence[Expr]
    fields: Callable[..., Fields]

    def compute(self, schedule: Schedule) -> Results:
        with ir.Program("tabulate") as program:
            table = Table(program, self.shape)
            for number in schedule.each(math.prod(self.shape)):
                index = tuple(map(ir.let, unravel(number, self.shape)))
                table.write(index, self.fields(ir.let, *index))
        return table.results()


class Table:
    """A program's output tensors of one shape. The first call of `write` also declares them."""

    def __init__(self, program: ir.Program, shape: Sequence[Expr]) -> None:
        self._program = program
        self._shape = shape
        self._arrays: dict[str, ir.Array] = {}

    def write(self, index: Sequence[Expr], fields: Fields) -> None:
        for name, field in fields.items():
            if isinstance(field, tuple):
                array = self._array(name, (*self._shape, len(field)), dtype_of(field[0]))
                for column, value in enumerate(field):
                    array[*index, column] = value
            else:
                self._array(name, self._shape, dtype_of(field))[*index] = field

    def results(self) -> Results:
        return {name: array.tensor for name, array in self._arrays.items()}

    def _array(self, name: str, shape: Sequence[Expr], dtype: str) -> ir.Array:
        if name not in self._arrays:
            self._arrays[name] = self._program.array(name, shape, dtype)
        return self._arrays[name]
