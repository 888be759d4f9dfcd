"""Bilinear sampling along one axis: ranges of pixels, and the two neighbors of a sample."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, clamp, dtype_of, select


class Span(NamedTuple):
    first: Expr
    stop: Expr

    @classmethod
    def between(cls, low: Expr, high: Expr, count: Expr) -> "Span":
        """In a program: the whole numbers below `count` that are `>= low` and `< high`."""
        low, high = ir.let(low), ir.let(high)
        ends = (clamp(select(low < high, end, 0), 0, cast(count, dtype_of(low))) for end in (low, high))
        return cls(*(ir.let(tirx.min(cast(tirx.ceil(end), "int32"), count)) for end in ends))

    @property
    def size(self) -> Expr:
        return self.stop - self.first

    def holds(self, i: Expr) -> Expr:
        return tirx.all(i >= self.first, i < self.stop)


class Tap(NamedTuple):
    """Along one axis, the two cells that a pixel lies between, and the second's weight."""

    low: Expr
    high: Expr
    weight: Expr

    def blend(self, value_at: Callable[[Expr], Expr]) -> Expr:
        return (1 - self.weight) * value_at(self.low) + self.weight * value_at(self.high)
