"""Rotated boxes, and the area that two of them share.

In the first box's own frame, that box is upright. Pressing the second one's outline into it, by clamping x and y,
leaves a curve around just the common part, whose area is the integral of x dy. That needs no list of vertices and no
branch, and it changes smoothly with the boxes, so edges that coincide are no special case.
"""

from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.elementary import sine
from tvm_vision.language.expr import Expr, cast, dtype_of, select

_LEAST_SLOPE = 2**-60


class RotatedBox(NamedTuple):
    """Its angle is within 45 degrees of upright. Its width runs along (cos, -sin), since y points down."""

    x: Expr
    y: Expr
    half_width: Expr
    half_height: Expr
    cos: Expr
    sin: Expr

    @classmethod
    def of(cls, x: Expr, y: Expr, width: Expr, height: Expr, degrees: Expr) -> "RotatedBox":
        """Whole quarter turns are taken out with no rounding, by swapping the sides."""
        quarters = ir.let(tirx.floor((degrees + 45) / 90))
        is_swapped, rest = ir.let(tirx.floor(quarters * 0.5) * 2 < quarters), ir.let(degrees - quarters * 90)
        sin = sine(select(tirx.abs(rest) > 46, 0, rest))  # Only an angle too large to have whole degrees leaves more.
        width, height = select(is_swapped, height, width), select(is_swapped, width, height)
        return cls(x, y, ir.let(width * 0.5), ir.let(height * 0.5), ir.let(tirx.sqrt(1 - sin * sin)), sin)

    @property
    def area(self) -> Expr:
        return self.half_width * self.half_height * 4

    def reach(self) -> tuple[Expr, Expr]:
        """Half the width and half the height of its upright bounds."""
        return _reach(self, self.cos, tirx.abs(self.sin))


def common_area(a: RotatedBox, b: RotatedBox) -> Expr:
    """0 where an edge of either box parts the two, and for a box that is empty, flipped or has a NaN."""
    dx, dy = ir.let(b.x - a.x), ir.let(b.y - a.y)
    turn = ir.let(b.cos * a.sin - b.sin * a.cos)
    # From here on b has its centre at (x, y) and its width along (cos, sin), mirrored so that neither is negative.
    x, y = ir.let(dx * a.cos - dy * a.sin), ir.let(dx * a.sin + dy * a.cos)
    y = ir.let(select(turn < 0, 0 - y, y))
    cos, sin = ir.let(select(turn == 0, 1, tirx.abs(b.cos * a.cos + b.sin * a.sin))), ir.let(tirx.abs(turn))
    per_cos, per_sin = (ir.let(1 / tirx.max(slope, cast(_LEAST_SLOPE, dtype_of(slope)))) for slope in (cos, sin))

    def along_width(x: Expr, y: Expr) -> Expr:
        return _edge_integral(a, ir.let(x), ir.let(y), b.half_width, cos, per_cos, per_sin)

    def along_height(x: Expr, y: Expr) -> Expr:
        return _edge_integral(a, ir.let(x), ir.let(y), b.half_height, sin, per_sin, per_cos)

    wx, wy, hx, hy = b.half_width * cos, b.half_width * sin, b.half_height * sin, b.half_height * cos
    area = sin * (along_width(x + hx, y - hy) - along_width(x - hx, y + hy))
    area += cos * (along_height(x + wx, 0 - y - wy) - along_height(x - wx, wy - y))
    distances = x, y, x * cos + y * sin, y * cos - x * sin
    sides = a.half_width, a.half_height, b.half_width, b.half_height
    reaches = *_reach(b, cos, sin), *_reach(a, cos, sin)
    meets = [tirx.abs(d) < side + reach for d, side, reach in zip(distances, sides, reaches, strict=True)]
    return ir.let(select(tirx.all(*meets, *(side > 0 for side in sides)), tirx.min(area, tirx.min(a.area, b.area)), 0))


def _edge_integral(box: RotatedBox, x: Expr, y: Expr, half: Expr, dx: Expr, per_dx: Expr, per_dy: Expr) -> Expr:
    """The integral of the clamped x, by length, over the part of an edge that is level with an upright box.

    The edge has its middle at (x, y), and x and y both grow along it.
    """

    def crossings(middle: Expr, side: Expr, per_step: Expr, low: Expr, high: Expr) -> list[Expr]:
        return [ir.let(tirx.min(tirx.max((end - middle) * per_step, low), high)) for end in (0 - side, side)]

    start, stop = crossings(y, box.half_height, per_dy, 0 - half, half)
    enters, leaves = crossings(x, box.half_width, per_dx, start, stop)
    outside = box.half_width * ((stop - leaves) - (enters - start))
    return ir.let(outside + (leaves - enters) * (x + dx * ((enters + leaves) * 0.5)))


def _reach(box: RotatedBox, cos: Expr, sin: Expr) -> tuple[Expr, Expr]:
    return box.half_width * cos + box.half_height * sin, box.half_width * sin + box.half_height * cos
