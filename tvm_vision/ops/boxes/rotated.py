"""Rotated boxes, and their intersection area by Green's theorem.

In the first box's coordinate frame, that box is axis-aligned. Clamping the second box's outline to it leaves a closed
curve around the intersection, whose area is the line integral of x dy. Unlike polygon clipping, that needs no vertex
list and no branch, and it is continuous in the boxes, so coincident edges are no special case.
"""

from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.elementary import sine
from tvm_vision.language.expr import Expr, cast, dtype_of, select

_MIN_SLOPE = 2**-60


class RotatedBox(NamedTuple):
    """A box whose angle is reduced to within 45 degrees of 0. Its width runs along (cos, -sin), since y points down."""

    x: Expr
    y: Expr
    half_width: Expr
    half_height: Expr
    cos: Expr
    sin: Expr

    @classmethod
    def of(cls, x: Expr, y: Expr, width: Expr, height: Expr, degrees: Expr) -> "RotatedBox":
        """Removes multiples of 90 degrees exactly, by swapping width and height."""
        quarters = ir.let(tirx.floor((degrees + 45) / 90))
        is_swapped = ir.let(tirx.floor(quarters * 0.5) * 2 < quarters)
        rest = ir.let(degrees - quarters * 90)
        sin = sine(select(tirx.abs(rest) > 46, 0, rest))  # Only huge angles, which lose whole degrees, leave more.
        width, height = select(is_swapped, height, width), select(is_swapped, width, height)
        return cls(x, y, ir.let(width * 0.5), ir.let(height * 0.5), ir.let(tirx.sqrt(1 - sin * sin)), sin)

    @property
    def area(self) -> Expr:
        return self.half_width * self.half_height * 4

    def half_extents(self) -> tuple[Expr, Expr]:
        """Half the width and half the height of its axis-aligned bounds."""
        return _half_extents(self, self.cos, tirx.abs(self.sin))


def intersection_area(a: RotatedBox, b: RotatedBox) -> Expr:
    """The intersection area: 0 if a separating axis exists, or if a box is empty, inverted or has a NaN."""
    dx, dy = ir.let(b.x - a.x), ir.let(b.y - a.y)
    relative_sin = ir.let(b.cos * a.sin - b.sin * a.cos)
    # From here on b has its center at (x, y) and its width along (cos, sin), mirrored so that neither is negative.
    x, y = ir.let(dx * a.cos - dy * a.sin), ir.let(dx * a.sin + dy * a.cos)
    y = ir.let(select(relative_sin < 0, 0 - y, y))
    cos, sin = (
        ir.let(select(relative_sin == 0, 1, tirx.abs(b.cos * a.cos + b.sin * a.sin))),
        ir.let(tirx.abs(relative_sin)),
    )
    inverse_cos, inverse_sin = (ir.let(1 / tirx.max(slope, cast(_MIN_SLOPE, dtype_of(slope)))) for slope in (cos, sin))

    def along_width(x: Expr, y: Expr) -> Expr:
        return _edge_integral(a, ir.let(x), ir.let(y), b.half_width, cos, inverse_cos, inverse_sin)

    def along_height(x: Expr, y: Expr) -> Expr:
        return _edge_integral(a, ir.let(x), ir.let(y), b.half_height, sin, inverse_sin, inverse_cos)

    wx, wy, hx, hy = b.half_width * cos, b.half_width * sin, b.half_height * sin, b.half_height * cos
    area = sin * (along_width(x + hx, y - hy) - along_width(x - hx, y + hy))
    area += cos * (along_height(x + wx, 0 - y - wy) - along_height(x - wx, wy - y))
    distances = x, y, x * cos + y * sin, y * cos - x * sin
    sides = a.half_width, a.half_height, b.half_width, b.half_height
    extents = *_half_extents(b, cos, sin), *_half_extents(a, cos, sin)
    meets = [tirx.abs(d) < side + extent for d, side, extent in zip(distances, sides, extents, strict=True)]
    return ir.let(select(tirx.all(*meets, *(side > 0 for side in sides)), tirx.min(area, tirx.min(a.area, b.area)), 0))


def _edge_integral(box: RotatedBox, x: Expr, y: Expr, half: Expr, dx: Expr, inverse_dx: Expr, inverse_dy: Expr) -> Expr:
    """The integral of the clamped x, by length, over the part of an edge that is within the y range of `box`.

    The edge has its middle at (x, y), and x and y both grow along it.
    """

    def crossings(middle: Expr, side: Expr, inverse_step: Expr, low: Expr, high: Expr) -> list[Expr]:
        return [ir.let(tirx.min(tirx.max((end - middle) * inverse_step, low), high)) for end in (0 - side, side)]

    start, stop = crossings(y, box.half_height, inverse_dy, 0 - half, half)
    enters, leaves = crossings(x, box.half_width, inverse_dx, start, stop)
    outside = box.half_width * ((stop - leaves) - (enters - start))
    return ir.let(outside + (leaves - enters) * (x + dx * ((enters + leaves) * 0.5)))


def _half_extents(box: RotatedBox, cos: Expr, sin: Expr) -> tuple[Expr, Expr]:
    return box.half_width * cos + box.half_height * sin, box.half_width * sin + box.half_height * cos
