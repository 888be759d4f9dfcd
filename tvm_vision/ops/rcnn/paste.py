"""Mask R-CNN's mask pasting, as in torchvision: each small mask is resized to its box in an image of zeros.

A mask is padded with one cell of zeros. Its box is expanded to match, and then truncated to whole pixels.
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


class PaddedTap(NamedTuple):
    """Linear interpolation along one axis: two cells and their weights. A cell of the padding has weight 0."""

    low: Expr
    high: Expr
    low_weight: Expr
    high_weight: Expr

    def mix(self, at_low: Expr, at_high: Expr) -> Expr:
        return self.low_weight * at_low + self.high_weight * at_high


class AxisResize(NamedTuple):
    """The resize along one axis of a mask of `side` cells, whose padding begins at the pixel `start`."""

    side: Expr
    start: Expr
    scale: Expr
    """Mask cells per image pixel."""
    pixels: Span
    """The pixels of the image that it covers."""

    def tap(self, i: Expr) -> PaddedTap:
        """The interpolation for one of the `pixels`."""
        dtype = dtype_of(self.scale)
        position = self.scale * (cast(cast(i, dtype_of(self.start)) - self.start, dtype) + 0.5) - 0.5
        position = ir.let(tirx.min(tirx.max(position, 0), cast(self.side + 1, dtype)))
        # The padding shifts the cells by one, so the integer part of a position is the second of the mask's two cells.
        high = ir.let(cast(position, "int32"))
        weight = ir.let(position - cast(high, dtype))
        inside = Span(0, self.side)
        cells = (ir.let(tirx.min(tirx.max(cell, 0), self.side - 1)) for cell in (high - 1, high))
        weights = select(inside.holds(high - 1), 1 - weight, 0), select(inside.holds(high), weight, 0)
        return PaddedTap(*cells, *map(ir.let, weights))


@attrs.frozen(eq=False)
class PasteMasks(Request[te.Tensor]):
    """[K, height, width]: floats, or whether they are `>` a threshold that is not negative."""

    masks: te.Tensor
    """[K, mask height, mask width]."""
    boxes: te.Tensor
    """[K, 4]."""
    size: Pair
    threshold: Expr = None

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.masks.shape[0], self.size.height, self.size.width

    @property
    def compute_dtype(self) -> str:
        return compute_type(dtype_of(self.masks))

    @property
    def dtype(self) -> str:
        return self.compute_dtype if self.threshold is None else "bool"

    def axes(self, k: Expr) -> tuple[AxisResize, AxisResize]:
        """The resize of mask k along x and along y."""
        _, mask_height, mask_width = self.masks.shape
        dtype = compute_type(dtype_of(self.boxes))
        box = Box(*(ir.let(cast(corner, dtype)) for corner in Box.at(self.boxes, k)))
        # As in torchvision, the mask's width sets the expansion along both axes.
        expansion = ir.let(cast(mask_width + 2, dtype) / cast(mask_width, dtype))

        def axis(low: Expr, high: Expr, side: Expr, length: Expr) -> AxisResize:
            center = ir.let((high + low) * 0.5)
            half = ir.let((high - low) * 0.5 * expansion)
            first, last = ir.let(tirx.trunc(center - half)), ir.let(tirx.trunc(center + half))
            count = ir.let(cast(last - first + 1, self.compute_dtype))
            pixels = Span.between(first, select(count < cast(math.inf, self.compute_dtype), last + 1, first), length)
            return AxisResize(side, first, ir.let(cast(side + 2, self.compute_dtype) / count), pixels)

        return axis(box.x1, box.x2, mask_width, self.size.width), axis(box.y1, box.y2, mask_height, self.size.height)

    def across(self, k: Expr, y: Expr, column: PaddedTap) -> Expr:
        """Row y of mask k, interpolated at a column of pixels."""
        return column.mix(*(cast(self.masks[k, y, x], self.compute_dtype) for x in (column.low, column.high)))

    def finished(self, value: Expr) -> Expr:
        return value if self.threshold is None else value > self.threshold

    def pixel(self, k: Expr, row: PaddedTap, column: PaddedTap) -> Expr:
        return self.finished(row.mix(self.across(k, row.low, column), self.across(k, row.high, column)))

    def compute(self, schedule: Schedule) -> te.Tensor:
        count, height, width = self.shape
        with ir.Program("paste_masks") as program:
            pasted = program.array("pasted", self.shape, self.dtype)
            for task in schedule.each(count * height):
                k, y = ir.let(task // height), ir.let(task % height)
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
    square: bool = True,
) -> Results:
    sides = ["side", "side"] if square else ["mask_height", "mask_width"]
    masks = inputs.tensor("masks", ["k", *sides], dtype, "strided")
    boxes = inputs.tensor("boxes", ["k", 4], box_dtype, "strided")
    inputs.require(tirx.min(*masks.shape[1:]) > 0, "masks: expected at least one cell, got {} x {}", *masks.shape[1:])
    size = Pair(inputs.count("image_width", least=1), inputs.count("image_height", least=1))
    threshold = tirx.max(inputs.scalar("threshold", compute_type(dtype), least=0), 0) if has_threshold else None
    return {"pasted": schedule(PasteMasks(masks, boxes, size, threshold))}
