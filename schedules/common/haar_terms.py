"""Haar features as short weighted sums of integral image entries.

A feature's rectangles share corners, and its unused ones cancel, so its 16 corners merge into 6, 8 or 9 terms.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.ops.cascade.haar import CORNERS, HaarFeatures

from ..base import TargetSchedule

_GROUP_STARTS = (0, 6, 8, 9, CORNERS)


class Term(NamedTuple):
    cell: Expr
    factor: Expr
    """From -4 to 4."""

    def times(self, entry: Expr) -> Expr:
        return cast(self.factor, "uint32") * entry


class Terms:
    """`CORNERS` terms for each feature. Those with the factor 0 come last."""

    def __init__(self, program: ir.Program, request: HaarFeatures, schedule: TargetSchedule) -> None:
        shape = CORNERS, request.shape[0]
        self._cells, self._factors = (program.array(f"term_{name}s", shape, "int32") for name in Term._fields)
        for feature in schedule.each(request.shape[0]):
            self._merge(request, feature)

    def read(self, feature: Expr, i: Expr) -> Term:
        return Term(ir.let(self._cells[i, feature]), ir.let(self._factors[i, feature]))

    def _merge(self, request: HaarFeatures, feature: Expr) -> None:
        cells = ir.local("cells", CORNERS, "int32")
        signs = ir.local("signs", CORNERS, "int32")
        for i in ir.loop(CORNERS):
            cells[i], signs[i] = request.corner(feature, i)
        count = ir.variable(0)
        for i in range(CORNERS):
            for j in ir.loop(i + 1, CORNERS):
                moved = ir.let(select(cells[j] == cells[i], signs[j], 0))
                signs[i] += moved
                signs[j] -= moved
            with ir.when(signs[i] != 0):
                self._cells[count.value, feature], self._factors[count.value, feature] = cells[i], signs[i]
                count.value += 1
        for i in ir.loop(count.value, CORNERS):
            self._cells[i, feature], self._factors[i, feature] = 0, 0


def term_groups(read: Callable[[int], Term]) -> Iterator[list[Term]]:
    """A feature's terms in groups. The loop body is skipped for a later group whose first factor is 0."""
    with ExitStack() as nested:
        for start, stop in itertools.pairwise(_GROUP_STARTS):
            first = read(start)
            if start:
                nested.enter_context(ir.when(first.factor != 0))
            yield [first, *map(read, range(start + 1, stop))]
