"""Bounding boxes, their formats, and the IoU test of NMS."""

from typing import Any, ClassVar, NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, pick, select
from tvm_vision.options import ROTATED

from .rotated import RotatedBox, intersection_area

_SLACK = 2**-10
"""A relative margin, far above the rounding error of a float32 IoU."""
_MIN_AREA = 2**-100
"""Products of smaller areas could underflow float32."""
_MAX_ASPECT = 256
"""The IoU of a rotated box with a higher aspect ratio is too imprecise for `_SLACK` to cover."""


class Box(NamedTuple):
    x1: Expr
    y1: Expr
    x2: Expr
    y2: Expr

    @classmethod
    def at(cls, boxes: te.Tensor, *index: Expr) -> "Box":
        """A box from a tensor or an array whose last axis holds the corners."""
        return cls(*(boxes[(*index, corner)] for corner in range(4)))

    @classmethod
    def around(cls, cx: Expr, cy: Expr, width: Expr, height: Expr) -> "Box":
        return cls(cx - width * 0.5, cy - height * 0.5, cx + width * 0.5, cy + height * 0.5)


_FORMATS = {"xyxy": Box, "xywh": lambda x, y, w, h: Box(x, y, x + w, y + h), "cxcywh": Box.around}


def columns_at(boxes: te.Tensor | ir.Array, *index: Expr) -> list[Expr]:
    """All columns of one box: four, or five if it is rotated."""
    return [boxes[(*index, column)] for column in range(int(boxes.shape[-1]))]


def corners(boxes: te.Tensor, box_format: str, dtype: str) -> te.Tensor:
    """`boxes[..., 4]` as x1, y1, x2, y2 of type `dtype`. Rotated boxes keep their five columns."""
    if box_format == ROTATED:
        return te.compute(boxes.shape, lambda *index: cast(boxes[index], dtype), "rotated")

    def corner(*index: Expr) -> Expr:
        return pick(index[-1], _FORMATS[box_format](*(cast(value, dtype) for value in Box.at(boxes, *index[:-1]))))

    return te.compute(boxes.shape, corner, "corners")


def touch(a: Box, b: Box) -> Expr:
    """Whether two boxes have a point in common. A box with a NaN corner touches nothing."""
    return tirx.all(a.x1 <= b.x2, b.x1 <= a.x2, a.y1 <= b.y2, b.y1 <= a.y2)


@attrs.frozen(eq=False)
class Overlap:
    """The test of NMS: whether the IoU of two boxes `exceeds` the threshold.

    That is possible only if their `shrunk` boxes `touch`, a prefilter of four comparisons which rejects most pairs.
    """

    threshold: Expr
    offset: int = 0
    """Added to every width and height: 1 where corners are inclusive pixels."""

    kind: ClassVar[Any] = Box
    """The type of box that `read` returns and the other methods take."""

    @staticmethod
    def of(box_format: str, threshold: Expr, offset: int = 0) -> "Overlap":
        """The test for boxes of a format, after `corners` has converted them."""
        return (RotatedOverlap if box_format == ROTATED else Overlap)(threshold, offset)

    def read(self, boxes: te.Tensor | ir.Array, *index: Expr) -> Any:
        """Loads a box into local variables."""
        return Box(*map(ir.let, columns_at(boxes, *index)))

    def shrunk(self, box: Any) -> Box:
        """The box, shrunk by t / (1 + t) of its size on every side, for the threshold t.

        An IoU over t needs an intersection wider than that fraction of both widths together, and likewise higher.
        `_SLACK` covers the IoU's rounding. A box that is inverted, or whose area might underflow, is not shrunk.
        """
        fraction = self._fraction()
        shrinks = ir.let(tirx.all(fraction > 0, box.x1 < box.x2, box.y1 < box.y2, self._area(box) > _MIN_AREA))
        dx, dy = (ir.let(select(shrinks, fraction * size, 0)) for size in (self._width(box), self._height(box)))
        return Box(
            *map(ir.let, (box.x1 + dx, box.y1 + dy, box.x2 + self._plus_offset(-dx), box.y2 + self._plus_offset(-dy)))
        )

    def exceeds(self, box: Any, kept: Any) -> Expr:
        """Whether the IoU is over the threshold. It never is for an empty or inverted box."""
        ratio, *conditions = self._ratio(box, kept)
        return tirx.all(*conditions, ratio > self.threshold)

    def iou(self, a: Any, b: Any) -> Expr:
        """The IoU, which is 0 for boxes that share no area, including empty, inverted and NaN ones."""
        ratio, *conditions = self._ratio(a, b)
        return select(tirx.all(*conditions, ratio > 0), ratio, 0)

    def _ratio(self, a: Any, b: Any) -> tuple[Expr, ...]:
        """Intersection over union, followed by the conditions under which it is valid."""
        common = Box(tirx.max(a.x1, b.x1), tirx.max(a.y1, b.y1), tirx.min(a.x2, b.x2), tirx.min(a.y2, b.y2))
        ratio = self._area(common) / (self._area(a) + self._area(b) - self._area(common))
        return ratio, self._width(common) > 0, self._height(common) > 0

    def _fraction(self) -> Expr:
        return ir.let(select(self.threshold > 0, self.threshold / (self.threshold + 1) - _SLACK, 0))

    def _plus_offset(self, length: Expr) -> Expr:
        return length + self.offset if self.offset else length

    def _width(self, box: Box) -> Expr:
        return self._plus_offset(box.x2 - box.x1)

    def _height(self, box: Box) -> Expr:
        return self._plus_offset(box.y2 - box.y1)

    def _area(self, box: Box) -> Expr:
        return self._width(box) * self._height(box)


@attrs.frozen(eq=False)
class RotatedOverlap(Overlap):
    """The same test for rotated boxes. The IoU's last bit depends on the order of the two boxes."""

    kind: ClassVar[Any] = RotatedBox

    def read(self, boxes: te.Tensor | ir.Array, *index: Expr) -> RotatedBox:
        x, y, width, height, degrees = map(ir.let, columns_at(boxes, *index))
        return RotatedBox.of(x, y, self._plus_offset(width), self._plus_offset(height), degrees)

    def shrunk(self, box: RotatedBox) -> Box:
        """The axis-aligned bounds, shrunk by the same fraction as an axis-aligned box.

        That is safe because a strip along one edge of the bounds holds at most its proportional part of the box. A very
        thin box is not shrunk, since its IoU is less precise.
        """
        long, short = (ir.let(choose(box.half_width, box.half_height)) for choose in (tirx.max, tirx.min))
        shrinks = tirx.all(short * _MAX_ASPECT > long, box.area > _MIN_AREA)
        scale = ir.let(select(shrinks, 1 - self._fraction() * 2, 1))
        dx, dy = (ir.let(half_extent * scale + long * _SLACK) for half_extent in box.half_extents())
        return Box(*map(ir.let, (box.x - dx, box.y - dy, box.x + dx, box.y + dy)))

    def _ratio(self, a: RotatedBox, b: RotatedBox) -> tuple[Expr, ...]:
        common = intersection_area(a, b)
        return (ir.let(common / (a.area + b.area - common)),)
