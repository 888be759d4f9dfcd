"""Resizing a uint8 image: OpenCV's linear interpolation, and PyTorch's bilinear one with antialiasing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Let
from tvm_vision.language.expr import Expr, cast

from .gray import gray_level

POSITION_BITS = 32
"""Positions are fixed-point numbers with this many bits after the point."""
_WEIGHT_BITS = 11
"""OpenCV's precision for interpolation weights."""
_HALF = 1 << POSITION_BITS - 1


class Axis(NamedTuple):
    """Along one axis, an image's `length` pixels become `size` of the input's, from `start` on."""

    length: Expr
    start: Expr
    size: Expr
    step: Expr
    """length / size, in fixed point."""

    @classmethod
    def of(cls, length: Expr, start: Expr, size: Expr, let: Let) -> "Axis":
        step = let((cast(length, "int64") << POSITION_BITS) // cast(size, "int64"))
        return cls(length, start, size, step)

    def covers(self, i: Expr) -> Expr:
        return tirx.all(i >= self.start, i < self.start + self.size)

    def center(self, i: Expr) -> Expr:
        """Where the center of the input's pixel i lies in the image. In the padding, it is the nearest pixel's."""
        own = cast(tirx.min(tirx.max(i - self.start, 0), self.size - 1), "int64")
        return (own * 2 + 1) * self.step >> 1


class Source(NamedTuple):
    """One image, as a program reads it."""

    bytes: ir.Array
    columns: Axis
    rows: Axis
    channels: int
    gray_weights: Sequence[Expr] = ()
    """If there are any, a color image is read as a gray one."""

    def level(self, y: Expr, x: Expr, color: Expr) -> Expr:
        first = (y * self.columns.length + x) * self.channels
        if not self.gray_weights:
            return cast(self.bytes[first + color], "int32")
        return gray_level([self.bytes[first + i] for i in range(3)], self.gray_weights)


class Pixels(Protocol):
    def level(self, y: Expr, x: Expr, color: Expr) -> Expr: ...


class Filter(Protocol):
    """A way of resizing. Its methods are for use in a program."""

    @property
    def dtype(self) -> str:
        """The type of the levels that it gives."""

    def taps(self, axis: Axis, i: Expr) -> Any:
        """The image's pixels that the input's pixel i is made from, along one axis."""

    def levels(self, source: Pixels, row: Any, column: Any, colors: int) -> list[Expr]:
        """A resized pixel's value in each color, from the `taps` of its row and its column."""


class Neighbors(NamedTuple):
    """The two pixels that a resized one lies between, and the second's weight out of 2048."""

    low: Expr
    high: Expr
    weight: Expr

    def blend(self, weighted: Callable[[Expr, Expr], Expr]) -> Expr:
        return weighted(self.low, (1 << _WEIGHT_BITS) - self.weight) + weighted(self.high, self.weight)


class Linear:
    """OpenCV's INTER_LINEAR, in fixed point and rounded at the same steps."""

    dtype = "int32"

    def taps(self, axis: Axis, i: Expr) -> Neighbors:
        position = ir.let(tirx.max(axis.center(i) - cast(_HALF, "int64"), 0))
        low = ir.let(cast(position >> POSITION_BITS, "int32"))
        finer = cast(cast(position, "uint32") >> POSITION_BITS - _WEIGHT_BITS - 1, "int32")
        weight = ir.let(finer + 1 >> 1)
        # A pixel that has no weight is not fetched.
        return Neighbors(low, ir.let(tirx.min(low + tirx.min(weight, 1), axis.length - 1)), weight)

    def levels(self, source: Pixels, row: Neighbors, column: Neighbors, colors: int) -> list[Expr]:
        def line(y: Expr, color: int) -> Expr:
            return column.blend(lambda x, weight: source.level(y, x, color) * weight)

        return [row.blend(lambda y, weight: (line(y, c) >> 4) * weight >> 16) + 2 >> 2 for c in range(colors)]


class _Triangle(NamedTuple):
    """The `count` pixels under a triangle, from `first` on. That one lies `offset` from the peak."""

    first: Expr
    count: Expr
    offset: Expr
    radius: Expr

    def weighted_sums(self, values_at: Callable[[Expr], list[Expr]], size: int, dtype: str) -> list[Expr]:
        """Of `size` values at each pixel."""
        sums, distance = [ir.variable(0, dtype) for _ in range(size)], ir.variable(self.offset)
        for i in ir.loop(self.count):
            weight = ir.let(self.radius - tirx.abs(distance.value))
            for total, value in zip(sums, values_at(self.first + i), strict=True):
                total.value += cast(value, dtype) * weight
            distance.value += 1
        return [total.value for total in sums]


class Antialiased(NamedTuple):
    """PyTorch's `interpolate(mode="bilinear", antialias=True)`: a triangle filter that widens as the image shrinks."""

    dtype: str

    def taps(self, axis: Axis, i: Expr) -> _Triangle:
        half, unit = cast(_HALF, "int64"), cast(2.0**-POSITION_BITS, self.dtype)
        center, radius = ir.let(axis.center(i)), ir.let(tirx.max(axis.step, half * 2))
        first = ir.let(tirx.max(center - radius + half, 0) >> POSITION_BITS)
        stop = tirx.min(center + radius + half >> POSITION_BITS, cast(axis.length, "int64"))
        offset = cast((first << POSITION_BITS) + half - center, self.dtype) * unit
        fields = cast(first, "int32"), cast(stop - first, "int32"), offset, cast(radius, self.dtype) * unit
        return _Triangle(*map(ir.let, fields))

    def levels(self, source: Pixels, row: _Triangle, column: _Triangle, colors: int) -> list[Expr]:
        """A channel of ones is filtered along with the colors, which gives the sum of the weights."""

        def line(y: Expr) -> list[Expr]:
            return column.weighted_sums(lambda x: [*(source.level(y, x, c) for c in range(colors)), 1], *kind)

        kind = colors + 1, self.dtype
        *sums, weights = row.weighted_sums(line, *kind)
        reciprocal = ir.let(1 / weights)
        return [total * reciprocal for total in sums]
