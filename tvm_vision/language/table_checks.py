"""Checking index tables on the device, so that wrong ones cannot make a kernel read or write out of bounds.

A module's host code raises an error for tables in host memory that break a `RowRequirement`. It cannot read those on a
GPU without synchronizing, and a graph calls `main` without it. So `main` evaluates the same requirements, and if any
fails, its kernels get tables of zeros, which describe no work.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
from tvm import te

from . import ir
from .definition import Request, RowRequirement, Schedule
from .expr import Expr, cast, dtype_of, product, select, substitute
from .thread_group import ThreadGroup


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
                check.run(ThreadGroup())
        return check.results()


class TableCheck:
    """The arrays and the steps of `CheckTables`, for one group of threads."""

    def __init__(self, program: ir.Program, request: CheckTables) -> None:
        self._request = request
        self._is_valid = program.array("is_valid", (1,), "int32")
        self._copies = [program.array(f"checked_{t.name}", t.shape, dtype_of(t)) for t in request.tables]

    def run(self, threads: ThreadGroup) -> None:
        failures = ir.variable(0)
        for requirement in self._request.requirements:
            for row in threads.strided(requirement.rows):
                # A condition that may see NaN must not be negated.
                holds = ir.let(cast(substitute(requirement.holds, {requirement.row: row}), "int32"))
                failures.value |= 1 - holds
        _, total = threads.scan(failures.value)
        with ir.when(threads.rank == 0):
            self._is_valid[0] = total == 0
        for copy, table in zip(self._copies, self._request.tables, strict=True):
            leading = [0] * (table.ndim - 1)
            for i in threads.strided(cast(product(*table.shape), "int32")):
                copy[*leading, i] = select(total == 0, table[*leading, i], 0)

    def results(self) -> CheckedTables:
        return CheckedTables(self._is_valid.tensor[0] != 0, [copy.tensor for copy in self._copies])
