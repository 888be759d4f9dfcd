"""From pixels to normalized block histograms, by the conventions of OpenCV's CPU HOG.

A pixel's gradient votes for two neighboring orientation bins. The spatial weight of the vote in a cell is separable, so
every schedule first sums down the columns of a block, and then across them.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
from tvm import te, tirx
from tvm.tirx.op import fma

from tvm_vision.language.definition import Let, Request, Schedule
from tvm_vision.language.expr import STORED, Expr, cast, dtype_of, select
from tvm_vision.language.tabulate import Tabulate

from ..images.pyramid import unpack
from .geometry import Axis, Geometry

_ARCTANGENT = (-0.04432655554792128, 0.1555786518463281, -0.3258083974640975, 0.9997878412794807)
"""OpenCV's odd polynomial for 0 to 45 degrees, highest power first. Trained SVMs expect its error."""


class Arithmetic(NamedTuple):
    """The operations that a schedule may replace with faster approximations, which differ in the last few bits."""

    let: Let = lambda value: value
    root: Callable[[Expr], Expr] = tirx.sqrt
    quotient: Callable[[Expr, Expr], Expr] = operator.truediv


class Gradient(NamedTuple):
    magnitude: Expr
    direction: Expr
    """The orientation in units of bins. Bin b is centered on b, so this lies between -0.5 and nbins - 0.5."""


class Rescaling(NamedTuple):
    """One of the two rounds of L2-Hys normalization."""

    scale: Callable[[Expr], Expr]
    """The factor, from the sum of the squares of the block's values."""
    apply: Callable[[Expr, Expr], Expr]
    """A new value, from the old one and the factor."""

    def of(self, blocks: te.Tensor) -> te.Tensor:
        """The round as stages, for blocks that lie along the last axis."""
        k = te.reduce_axis((0, blocks.shape[-1]), "k")
        squares = te.compute(blocks.shape[:-1], lambda *at: te.sum(blocks[*at, k] * blocks[*at, k], k), "squares")
        return te.compute(blocks.shape, lambda *at: self.apply(blocks[at], self.scale(squares[at[:-1]])), "rescaled")


def mirror(i: Expr, size: Expr) -> Expr:
    """BORDER_REFLECT_101 for a position just outside [0, size). One far outside is clamped into the range."""
    return tirx.max(tirx.min(tirx.max(i, -i), 2 * size - 2 - i), 0)


def unit_clamp(value: Expr) -> Expr:
    return tirx.min(tirx.max(value, 0.0), 1.0)


@attrs.frozen(eq=False)
class Blocks(Request[te.Tensor]):
    """The blocks of `image`, `Axis.step` apart, as float32 [B, rows, columns, K], or if planar [B, K, rows, columns].

    K runs over [cell x][cell y][bin]. The image is uint8 [B, H, W, C], or uint32 [B, H, W, 1] from a packed `Pyramid`.
    """

    image: te.Tensor
    geometry: Geometry
    l2hys_threshold: Expr
    planar: bool
    margin: int
    """The width of a border that is read only for the gradients of the pixels next to it."""
    is_in_tail: Callable[[Expr, Expr], Expr]
    """Whether pixel (y, x) is among the last `width % 4` of its row."""

    @property
    def channels(self) -> int:
        return 3 if self._is_packed else self.elements

    @property
    def elements(self) -> int:
        """How many values are read for a pixel: 1 if it is gray or packed, else 3."""
        return min(int(self.image.shape[3]), 3)

    @property
    def _is_packed(self) -> bool:
        return dtype_of(self.image) == "uint32"

    @property
    def rows(self) -> Expr:
        return self.geometry.y.steps_in(self.image.shape[1] - 2 * self.margin)

    @property
    def columns(self) -> Expr:
        return self.geometry.x.steps_in(self.image.shape[2] - 2 * self.margin)

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.index(self.image.shape[0], self.rows, self.columns, self.geometry.block_length)

    def index(self, b: Expr, row: Expr, column: Expr, k: Expr) -> tuple[Expr, ...]:
        return (b, k, row, column) if self.planar else (b, row, column, k)

    def source_row(self, y: Expr) -> Expr:
        return mirror(y + self.margin, self.image.shape[1])

    def source_column(self, x: Expr) -> Expr:
        return mirror(x + self.margin, self.image.shape[2])

    def pixel(self, element: Callable[[int], Expr]) -> list[Expr]:
        """A pixel's channels, given a way to read its elements."""
        return [unpack(element(0), c) if self._is_packed else element(c) for c in range(self.channels)]

    def gamma_corrected(self, pixel: Expr) -> Expr:
        return tirx.sqrt(cast(pixel, "float32")) if self.geometry.gamma else cast(pixel, "float32")

    def gradient(self, differences: Sequence[tuple[Expr, Expr]], y: Expr, x: Expr, arithmetic: Arithmetic) -> Gradient:
        """The gradient of pixel (y, x), from each channel's central differences (dx, dy)."""
        let = arithmetic.let
        geometry = self.geometry
        dx, dy, squared = self._strongest([(let(dx), let(dy)) for dx, dy in differences], y, x, let)
        bins_per_180 = geometry.nbins / (2 if geometry.signed_gradient else 1)
        across, down = tirx.abs(dx), tirx.abs(dy)
        slope = let(arithmetic.quotient(tirx.min(across, down), tirx.max(across, down) + 2.22e-16))
        power = let(slope * slope)
        series, *lower = (cast(c * bins_per_180 / math.pi, "float32") for c in _ARCTANGENT)
        for coefficient in lower:
            series = fma(series, power, coefficient)
        angle = let(series * slope)
        angle = let(select(down > across, bins_per_180 / 2 - angle, angle))
        if geometry.signed_gradient:
            angle = let(select(dx < 0, bins_per_180 - angle, angle))
        angle = select((dy if geometry.signed_gradient else dx * dy) < 0, geometry.nbins - angle, angle)
        return Gradient(let(arithmetic.root(squared)), let(angle - 0.5))

    def bin_fraction(self, direction: Expr, bin: Expr) -> Expr:
        """The linear interpolation weight of an orientation in a bin. The first and the last bin are neighbors."""
        last = self.geometry.nbins - 1
        distance = tirx.abs(direction - cast(bin, "float32"))
        direct = unit_clamp(1 - distance)
        return select(bin % max(last, 1) == 0, direct + unit_clamp(distance - last), direct)

    def vote(self, gradient: Gradient, bin: Expr) -> Expr:
        """What a pixel adds to a bin, before it is weighted for a cell."""
        return gradient.magnitude * self.bin_fraction(gradient.direction, bin)

    def normalization(self, arithmetic: Arithmetic) -> tuple[Rescaling, Rescaling]:
        """L2-Hys: a block is scaled to unit length and clipped, and then scaled to unit length again."""

        def inverse_length(epsilon: float) -> Callable[[Expr], Expr]:
            return lambda sum_of_squares: arithmetic.quotient(
                cast(1, "float32"), arithmetic.root(sum_of_squares) + epsilon
            )

        def clipped(value: Expr, scale: Expr) -> Expr:
            return tirx.min(value * scale, self.l2hys_threshold)

        first, second = inverse_length(0.1 * self.geometry.block_length), inverse_length(1e-3)
        return Rescaling(first, clipped), Rescaling(second, operator.mul)

    def compute(self, schedule: Schedule) -> te.Tensor:
        blocks = self._histograms(schedule)
        for rescaling in self.normalization(Arithmetic()):
            blocks = rescaling.of(blocks)

        def element(*index: Expr) -> Expr:
            return blocks[(index[0], *index[2:], index[1]) if self.planar else index]

        return te.compute(self.shape, element, "blocks", STORED)

    def _histograms(self, schedule: Schedule) -> te.Tensor:
        """[B, rows, columns, K], not yet normalized."""
        geometry = self.geometry
        x, y = self.geometry.x, self.geometry.y
        batch, height, width, _ = self.image.shape
        magnitude, direction = schedule(Tabulate((batch, height, width), self._tabulated_gradient)).values()
        down, py = _weights(y, "down")
        along, px = _weights(x, "along")

        def column_sum(b: Expr, row: Expr, plane: Expr, column: Expr) -> Expr:
            at = b, row * y.step + py, column
            vote = self.vote(Gradient(magnitude[at], direction[at]), plane % geometry.nbins)
            return te.sum(down[plane // geometry.nbins, py] * vote, py)

        def histogram(b: Expr, row: Expr, column: Expr, k: Expr) -> Expr:
            return te.sum(
                along[k // geometry.column_length, px] * sums[b, row, k % geometry.column_length, column * x.step + px],
                px,
            )

        sums = te.compute((batch, self.rows, geometry.column_length, width), column_sum, "column_sums")
        return te.compute((batch, self.rows, self.columns, geometry.block_length), histogram, "histograms")

    def _tabulated_gradient(self, let: Let, b: Expr, y: Expr, x: Expr) -> dict[str, Expr]:
        top, row, bottom = (let(self.source_row(y + i)) for i in (-1, 0, 1))
        left, column, right = (let(self.source_column(x + i)) for i in (-1, 0, 1))

        def difference(after: tuple[Expr, Expr], before: tuple[Expr, Expr]) -> list[Expr]:
            pixels = (self.pixel(lambda element: self.image[b, *at, element]) for at in (after, before))
            return [self.gamma_corrected(end) - self.gamma_corrected(start) for end, start in zip(*pixels, strict=True)]

        dx, dy = difference((row, right), (row, left)), difference((bottom, column), (top, column))
        differences = list(zip(dx, dy, strict=True))
        return self.gradient(differences, y, x, Arithmetic(let))._asdict()

    def _strongest(self, differences: list[tuple[Expr, Expr]], y: Expr, x: Expr, let: Let) -> tuple[Expr, ...]:
        """dx, dy and the squared length, of the channel where that is greatest.

        Near-ties are common, so the lengths are rounded just as OpenCV rounds them. It breaks a tie toward the first
        channel, but toward the last in a row's tail: the pixels that its SIMD loop leaves over.
        """
        best, *others = ((dx, dy, let(dx * dx + dy * dy)) for dx, dy in differences)
        for other in others:
            is_stronger = other[2] > best[2]
            if self.geometry.x.win_stride % 4 or self.geometry.x.window % 4:
                is_stronger = tirx.any(is_stronger, tirx.all(other[2] >= best[2], self.is_in_tail(y, x)))
            best = tuple(let(select(is_stronger, new, old)) for new, old in zip(other, best, strict=True))
        return best


def _weights(axis: Axis, name: str) -> tuple[te.Tensor, tirx.IterVar]:
    """The table [cell, pixel], and an axis for summing over the pixels."""
    table = te.compute((axis.cells, axis.block), lambda cell, pixel: axis.weight(cell, pixel), name, STORED)
    return table, te.reduce_axis((0, axis.block), "pixel")
