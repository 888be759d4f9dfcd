"""Mask R-CNN's small masks, each stretched over its box in an image of zeros, as torchvision pastes them.

A mask gets a border of one cell of zeros. Its box grows to match, and is then cut to whole pixels.
"""

import math
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select

from ..boxes.boxes import Box
from ..images.placement import Pair
from ..images.sampling import Span


class BorderedTap(NamedTuple):
    """The two cells that a pixel lies between, and their weights. A cell of the border has no weight."""

    low: Expr
    high: Expr
    low_weight: Expr
    high_weight: Expr

    def mix(self, at_low: Expr, at_high: Expr) -> Expr:
        return self.low_weight * at_low + self.high_weight * at_high


class Stretch(NamedTuple):
    """Along one axis, a mask of `side` cells whose border begins at the pixel `start`."""

    side: Expr
    start: Expr
    scale: Expr
    """Cells for each pixel."""
    pixels: Span
    """Those of the image that it covers."""

    def tap(self, i: Expr) -> BorderedTap:
        """In a program, for one of the `pixels`."""
        dtype = dtype_of(self.scale)
        position = self.scale * (cast(cast(i, dtype_of(self.start)) - self.start, dtype) + 0.5) - 0.5
        position = ir.let(tirx.min(tirx.max(position, 0), cast(self.side + 1, dtype)))
        # The border shifts the cells by one, so the whole part of a position is the later of the mask's two.
        high = ir.let(cast(position, "int32"))
        weight, inside = ir.let(position - cast(high, dtype)), Span(0, self.side)
        cells = (ir.let(tirx.min(tirx.max(cell, 0), self.side - 1)) for cell in (high - 1, high))
        weights = select(inside.holds(high - 1), 1 - weight, 0), select(inside.holds(high), weight, 0)
        return BorderedTap(*cells, *map(ir.let, weights))


@attrs.frozen(eq=False)
class PasteMasks(Request[te.Tensor]):
    """[K, height, width]: floats, or whether they are `>` a threshold that is not negative."""

    masks: te.Tensor
    """[K, M, M]."""
    boxes: te.Tensor
    """[K, 4]."""
    size: Pair
    threshold: Expr = None

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.masks.shape[0], self.size.height, self.size.width

    @property
    def wide(self) -> str:
        return compute_type(dtype_of(self.masks))

    @property
    def dtype(self) -> str:
        return self.wide if self.threshold is None else "bool"

    def axes(self, k: Expr) -> tuple[Stretch, Stretch]:
        """In a program: the columns and the rows of mask k."""
        side, dtype = self.masks.shape[1], compute_type(dtype_of(self.boxes))
        box = Box(*(ir.let(cast(corner, dtype)) for corner in Box.at(self.boxes, k)))
        growth = ir.let(cast(side + 2, dtype) / cast(side, dtype))

        def axis(low: Expr, high: Expr, length: Expr) -> Stretch:
            centre, half = ir.let((high + low) * 0.5), ir.let((high - low) * 0.5 * growth)
            first, last = ir.let(tirx.trunc(centre - half)), ir.let(tirx.trunc(centre + half))
            count = ir.let(cast(last - first + 1, self.wide))
            pixels = Span.between(first, select(count < cast(math.inf, self.wide), last + 1, first), length)
            return Stretch(side, first, ir.let(cast(side + 2, self.wide) / count), pixels)

        return axis(box.x1, box.x2, self.size.width), axis(box.y1, box.y2, self.size.height)

    def across(self, k: Expr, y: Expr, column: BorderedTap) -> Expr:
        """A mask's row y, at a column of pixels."""
        return column.mix(*(cast(self.masks[k, y, x], self.wide) for x in (column.low, column.high)))

    def finished(self, value: Expr) -> Expr:
        return value if self.threshold is None else value > self.threshold

    def pixel(self, k: Expr, row: BorderedTap, column: BorderedTap) -> Expr:
        return self.finished(row.mix(self.across(k, row.low, column), self.across(k, row.high, column)))

    def compute(self, schedule: Schedule) -> te.Tensor:
        count, height, width = self.shape
        with ir.Program("paste_masks") as program:
            pasted = program.array("pasted", self.shape, self.dtype)
            for job in schedule.each(count * height):
                k, y = ir.let(job // height), ir.let(job % height)
                for x in ir.loop(width):
                    pasted[k, y, x] = 0
                columns, rows = self.axes(k)
                with ir.when(rows.pixels.holds(y)):
                    row = rows.tap(y)
                    for x in ir.loop(*columns.pixels):
                        pasted[k, y, x] = self.pixel(k, row, columns.tap(x))
        return pasted.tensor


@register
def paste_masks(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    box_dtype: str = "float32",
    has_threshold: bool = False,
) -> Results:
    masks = inputs.tensor("masks", ["k", "side", "side"], dtype, "strided")
    boxes = inputs.tensor("boxes", ["k", 4], box_dtype, "strided")
    inputs.require(masks.shape[1] > 0, "masks: expected at least one cell, got {} x {}", *masks.shape[1:])
    size = Pair(inputs.count("image_width", least=1), inputs.count("image_height", least=1))
    threshold = tirx.max(inputs.scalar("threshold", compute_type(dtype), least=0), 0) if has_threshold else None
    return {"pasted": schedule(PasteMasks(masks, boxes, size, threshold))}
