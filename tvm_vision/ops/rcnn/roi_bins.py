"""RoIAlign's sample positions along one axis, rounded at the same steps as in torchvision.

A box is divided into bins, and each bin is the mean of evenly spaced samples. A sample more than one cell outside the
feature map is 0, so those are skipped: a box of any size then costs no more than one that covers the map.
"""

import math
from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, dtype_of, select
from tvm_vision.language.search import partition_point

from ..images.sampling import Span, Tap

_MAX_SAMPLES = 1 << 30
"""Keeps the sample count of a huge box within int32."""


class Bins(NamedTuple):
    """Bins of `size` cells from `start` on, over a map of `length` cells. The methods emit statements."""

    start: Expr
    size: Expr
    """It is negative in an inverted box."""
    samples: Expr
    """The number of samples in each bin: 0 for a box that pools nothing."""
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
            adaptive = tirx.min(tirx.max(tirx.ceil(size), 0), _MAX_SAMPLES)
            samples.value = select(ratio > 0, ratio, cast(adaptive, "int32"))
        return cls(start, size, samples.value, length)

    def position(self, number: Expr, sample: Expr) -> Expr:
        dtype = dtype_of(self.start)
        within = (cast(sample, dtype) + 0.5) * self.size / cast(self.samples, dtype)
        return self.start + cast(number, dtype) * self.size + within

    def tap(self, number: Expr, sample: Expr) -> Tap:
        """A sample's interpolation. One outside the map is clamped to the nearest cell."""
        dtype = dtype_of(self.start)
        last = self.length - 1
        position = ir.let(tirx.min(tirx.max(self.position(number, sample), 0), cast(last, dtype)))
        low = ir.let(tirx.min(cast(position, "int32"), last))
        return Tap(low, ir.let(tirx.min(low + 1, last)), ir.let(position - cast(low, dtype)))

    def is_on_map(self, number: Expr, sample: Expr) -> Expr:
        position = ir.let(self.position(number, sample))
        return tirx.all(position >= -1, position <= cast(self.length, dtype_of(position)))

    def on_map(self, number: Expr) -> Span:
        """The range of a bin's samples that are at most one cell outside the map."""
        dtype = dtype_of(self.start)
        is_inverted = self.size < 0
        length = cast(self.length, dtype)
        sign = ir.let(select(is_inverted, cast(-1, dtype), 1))
        near = ir.let(select(is_inverted, -length, -1))
        far = ir.let(select(is_inverted, 1, length))

        def position(sample: Expr) -> Expr:
            return sign * self.position(number, sample)

        first = ir.variable(0)
        stop = ir.variable(self.samples)
        with ir.when(position(0) < near):  # Most bins are wholly on the map, and need no search.
            first.value = partition_point(0, self.samples, lambda i: position(i) < near)
        with ir.when(position(self.samples - 1) > far):
            stop.value = partition_point(first.value, self.samples, lambda i: position(i) <= far)
        return Span(first.value, stop.value)
