"""Checking index tables on the device, so that wrong ones cannot make a kernel read or write out of bounds.

A module's host code raises an error for tables in host memory that break a `RowRequirement`. It cannot read those on a
GPU without synchronizing, and a graph calls `main` without it. So `main` evaluates the same requirements, and if any
fails, its kernels get tables of zeros, which describe no work.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import attrs
from tvm import te, tirx

from . import ir
from .definition import Request, RowRequirement, Schedule
from .expr import Expr, cast, dtype_of, product, substitute

Share = Callable[[Expr], Iterator[Expr]]
"""A loop over one thread's share of the numbers below a count."""


class CheckedTables(NamedTuple):
    is_valid: Expr
    """Whether every requirement holds."""
    tables: list[te.Tensor]
    """A copy of each table, or zeros unless `is_valid`."""


@attrs.frozen(eq=False)
class CheckTables(Request[CheckedTables]):
    requirements: Sequence[RowRequirement]
    tables: Sequence[te.Tensor]
    """The compact arguments whose values decide which addresses the kernels use."""

    def compute(self, schedule: Schedule) -> CheckedTables:
        with ir.Program("check_tables") as program:
            check = TableCheck(program, self)
            for _ in schedule.each(1):
                is_valid = ir.variable(1)
                for task in check.tasks(is_valid):
                    task(ir.loop)
                check.finish(is_valid.value != 0, ir.loop)
        return check.results()


class TableCheck:
    """The arrays and the steps of `CheckTables`."""

    def __init__(self, program: ir.Program, request: CheckTables) -> None:
        self._request = request
        self._is_valid = program.array("is_valid", (1,), "int32")
        self._copies = [program.array(f"checked_{t.name}", t.shape, dtype_of(t)) for t in request.tables]

    def tasks(self, is_valid: ir.Variable) -> list[Callable[[Share], None]]:
        """Checking each requirement, which may clear `is_valid`, and copying each table. They are independent."""

        def check(requirement: RowRequirement, share: Share) -> None:
            for row in share(requirement.rows):
                # A condition that may see NaN must not be negated.
                is_valid.value &= ir.let(cast(substitute(requirement.holds, {requirement.row: row}), "int32"))

        def copy(table: te.Tensor, target: ir.Array, share: Share) -> None:
            for index in _elements(table, share):
                target[index] = table[index]

        checks = [partial(check, requirement) for requirement in self._request.requirements]
        return [*checks, *(partial(copy, *pair) for pair in zip(self._request.tables, self._copies, strict=True))]

    def finish(self, is_valid: Expr, share: Share) -> None:
        """After all the tasks: records whether every check has passed, and otherwise clears the copies."""
        for i in share(1):
            self._is_valid[i] = is_valid
        with ir.when(tirx.Not(is_valid)):
            for table, target in zip(self._request.tables, self._copies, strict=True):
                for index in _elements(table, share):
                    target[index] = 0

    def results(self) -> CheckedTables:
        return CheckedTables(self._is_valid.tensor[0] != 0, [copy.tensor for copy in self._copies])


def _elements(table: te.Tensor, share: Share) -> Iterator[tuple[Expr, ...]]:
    """The table is compact, so its last index can run through all of it."""
    for i in share(cast(product(*table.shape), "int32")):
        yield *[0] * (table.ndim - 1), i
