"""OpenCV's groupRectangles with its usual eps of 0.2, for which integer arithmetic gives the same result."""

from typing import NamedTuple

from tvm import tirx

from tvm_vision.language.expr import Expr, cast


class Rectangle(NamedTuple):
    x: Expr
    y: Expr
    width: Expr
    height: Expr

    @property
    def edges(self) -> tuple[Expr, ...]:
        return self.x, self.y, self.x + self.width, self.y + self.height

    @property
    def tolerance(self) -> Expr:
        """OpenCV's `delta`: how far an edge of a similar rectangle can be from the same edge of this one."""
        return (self.width + self.height) // 10

    @property
    def widened(self) -> "Rectangle":
        """With a fifth of its size added on each side."""
        dx, dy = (self.width + 2) // 5, (self.height + 2) // 5
        return Rectangle(self.x - dx, self.y - dy, self.width + 2 * dx, self.height + 2 * dy)

    def nearly_contains(self, other: "Rectangle") -> Expr:
        left, top, right, bottom = self.widened.edges
        x1, y1, x2, y2 = other.edges
        return tirx.all(x1 >= left, y1 >= top, x2 <= right, y2 <= bottom)

    def clipped(self, width: Expr, height: Expr) -> "Rectangle":
        """The intersection with an image. If that is empty, a side is 0 or less."""
        left, top, right, bottom = tirx.max(self.x, 0), tirx.max(self.y, 0), *self.edges[2:]
        return Rectangle(left, top, tirx.min(right, width) - left, tirx.min(bottom, height) - top)


def mean(total: Expr, members: Expr, dtype: str) -> Expr:
    """OpenCV takes means in float64 for HOG, and in float32 for cascades."""
    return cast(tirx.nearbyint(cast(total, dtype) * (cast(1, dtype) / cast(members, dtype))), "int32")


def absorbs(outer: Rectangle, outer_members: Expr, inner: Rectangle, inner_members: Expr) -> Expr:
    """Whether the inner group is dropped: it lies almost inside the outer, which has more members or it has few."""
    is_weak = tirx.any(outer_members > tirx.max(inner_members, 3), inner_members < 3)
    return tirx.all(is_weak, outer.nearly_contains(inner))
