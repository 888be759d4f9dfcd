"""Haar features as short sums, on any target.

A feature's rectangles share corners, and its unused ones cancel, so its 16 corners come down to 6, 8 or 9 terms.
"""

from collections.abc import Iterator

from tvm_vision.ops.expr import Expr, cast, select
from tvm_vision.ops.haar import CORNERS, HaarFeatures

from . import ir
from .base import TargetSchedule

_BITS = 4
_PER_WORD = 32 // _BITS
_USUAL_LENGTHS = (6, 8, 9)


class Terms:
    """For each feature, distinct cells and their factors, which lie between -4 and 4. Those with factor 0 come last."""

    def __init__(self, program: ir.Program, request: HaarFeatures, schedule: TargetSchedule) -> None:
        features = request.shape[0]
        self._cells = program.array("term_cells", (features, CORNERS), "int32")
        self._factors = program.array("term_factors", (features, CORNERS // _PER_WORD), "uint32")
        for feature in schedule.each(features):
            self._merge(request, feature)

    def of(self, feature: Expr) -> Iterator[list[tuple[Expr, Expr]]]:
        """The (cell, uint32 factor) pairs, a few at a time. All but the first few are skipped if they are 0."""
        words = [ir.let(self._factors[feature, word]) for word in range(CORNERS // _PER_WORD)]

        def factor(i: int) -> Expr:
            # Without the `let`, TVM takes it that a cast from an unsigned type is never negative.
            on_top = ir.let(cast(words[i // _PER_WORD] << (32 - _BITS - i % _PER_WORD * _BITS), "int32"))
            return ir.let(cast(on_top >> (32 - _BITS), "uint32"))

        for start, stop in zip((0, *_USUAL_LENGTHS), (*_USUAL_LENGTHS, CORNERS), strict=True):
            with ir.when(factor(start) != 0 if start else True):
                yield [(ir.let(self._cells[feature, i]), factor(i)) for i in range(start, stop)]

    def _merge(self, request: HaarFeatures, feature: Expr) -> None:
        cells, signs = ir.local("cells", CORNERS, "int32"), ir.local("signs", CORNERS, "int32")
        for i in ir.loop(CORNERS):
            cells[i], signs[i] = request.corner(feature, i)
            self._cells[feature, i] = 0
        count, packed = ir.variable(0), ir.variable(0, "uint64")
        for i in ir.loop(CORNERS):
            factor = ir.variable(0)
            for j in ir.loop(CORNERS):
                is_same = ir.let(cells[j] == cells[i])
                factor.value += select(is_same, signs[j], 0)
                signs[j] = select(is_same, 0, signs[j])
            with ir.when(factor.value != 0):
                self._cells[feature, count.value] = cells[i]
                packed.value |= cast(factor.value & (2**_BITS - 1), "uint64") << cast(count.value * _BITS, "uint64")
                count.value += 1
        self._factors[feature, 0], self._factors[feature, 1] = packed.value, packed.value >> 32
