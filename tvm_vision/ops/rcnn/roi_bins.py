"""Where RoIAlign samples a box, along one axis. Positions are rounded at the steps where torchvision rounds them.

A box is cut into bins, and each bin is the mean of evenly spaced samples. A sample more than one cell off the feature
map is 0, so those are skipped: a box of any size then costs no more than one that covers the map.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, dtype_of, select

from ..images.sampling import Span, Tap

_MOST_SAMPLES = 1 << 30


class Bins(NamedTuple):
    """Bins of `size` cells from `start` on, over a map of `length` cells. The methods belong in a program."""

    start: Expr
    size: Expr
    """It is negative in a flipped box."""
    samples: Expr
    """In each bin. A box that pools nothing has none."""
    length: Expr

    @classmethod
    def across(cls, low: Expr, high: Expr, count: Expr, length: Expr, ratio: Expr, is_aligned: Expr) -> "Bins":
        """`count` bins between two edges, which are in cells. Without a `ratio`, samples are at most a cell apart."""
        dtype = dtype_of(low)
        shift = select(is_aligned, cast(0.5, dtype), 0)
        start = ir.let(low - shift)
        extent = ir.let(high - shift - start)
        size = ir.let(select(extent < 1, select(is_aligned, extent, 1), extent) / cast(count, dtype))
        samples = ir.variable(0)
        with ir.when(tirx.abs(extent) < cast(math.inf, dtype)):
            own = tirx.min(tirx.max(tirx.ceil(size), 0), _MOST_SAMPLES)
            samples.value = select(ratio > 0, ratio, cast(own, "int32"))
        return cls(start, size, samples.value, length)

    def position(self, number: Expr, sample: Expr) -> Expr:
        dtype = dtype_of(self.start)
        within = (cast(sample, dtype) + 0.5) * self.size / cast(self.samples, dtype)
        return self.start + cast(number, dtype) * self.size + within

    def tap(self, number: Expr, sample: Expr) -> Tap:
        """A sample off the map gets the nearest cell."""
        dtype, last = dtype_of(self.start), self.length - 1
        position = ir.let(tirx.min(tirx.max(self.position(number, sample), 0), cast(last, dtype)))
        low = ir.let(tirx.min(cast(position, "int32"), last))
        return Tap(low, ir.let(tirx.min(low + 1, last)), ir.let(position - cast(low, dtype)))

    def on_map(self, number: Expr) -> Span:
        """The samples of a bin that count."""
        dtype, is_flipped = dtype_of(self.start), self.size < 0
        length, sign = cast(self.length, dtype), ir.let(select(is_flipped, cast(-1, dtype), 1))
        near, far = ir.let(select(is_flipped, -length, -1)), ir.let(select(is_flipped, 1, length))
        first = _end_of(Span(0, self.samples), lambda i: sign * self.position(number, i) < near)
        return Span(first, _end_of(Span(first, self.samples), lambda i: sign * self.position(number, i) <= far))


def _end_of(span: Span, holds: Callable[[Expr], Expr]) -> Expr:
    """By bisection, where a condition stops holding. It has to hold for no number after that."""
    low, high = ir.variable(span.first), ir.variable(span.stop)
    with ir.repeat(low.value < high.value):
        middle = ir.let(low.value + (high.value - low.value) // 2)
        is_before = ir.let(holds(middle))
        low.value = select(is_before, middle + 1, low.value)
        high.value = select(is_before, high.value, middle)
    return low.value
