"""Boxes, and when one suppresses another."""

from typing import NamedTuple

import attrs
from tvm import te, tirx

from .expr import Expr, cast, pick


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


def corners(boxes: te.Tensor, box_format: str, dtype: str) -> te.Tensor:
    """`boxes[..., 4]` as x1, y1, x2, y2 of type `dtype`."""

    def corner(*index: Expr) -> Expr:
        return pick(index[-1], _FORMATS[box_format](*(cast(value, dtype) for value in Box.at(boxes, *index[:-1]))))

    return te.compute(boxes.shape, corner, "corners")


@attrs.frozen(eq=False)
class Overlap:
    """The rule of suppression: boxes that `touch` and whose IoU `exceeds` the threshold. It is symmetric.

    Most pairs fail `touch`, which takes four comparisons. A box with a NaN corner touches nothing.
    """

    threshold: Expr
    offset: int = 0
    """Added to every width and height: 1 where corners are inclusive pixels."""

    def touch(self, a: Box, b: Box) -> Expr:
        return tirx.all(
            a.x1 <= self._grown(b.x2), b.x1 <= self._grown(a.x2), a.y1 <= self._grown(b.y2), b.y1 <= self._grown(a.y2)
        )

    def exceeds(self, a: Box, b: Box) -> Expr:
        """For boxes that touch. An intersection with a positive width and height rules out empty boxes."""
        common = Box(tirx.max(a.x1, b.x1), tirx.max(a.y1, b.y1), tirx.min(a.x2, b.x2), tirx.min(a.y2, b.y2))
        iou = self._area(common) / (self._area(a) + self._area(b) - self._area(common))
        return tirx.all(self._width(common) > 0, self._height(common) > 0, iou > self.threshold)

    def _grown(self, length: Expr) -> Expr:
        return length + self.offset if self.offset else length

    def _width(self, box: Box) -> Expr:
        return self._grown(box.x2 - box.x1)

    def _height(self, box: Box) -> Expr:
        return self._grown(box.y2 - box.y1)

    def _area(self, box: Box) -> Expr:
        return self._width(box) * self._height(box)
