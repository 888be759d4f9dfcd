"""Instance masks from prototypes: a linear combination, upsampled bilinearly, thresholded at 0 and cropped to a box."""

from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select, unravel

from ..boxes.boxes import Box, corners
from ..images.placement import Pair, covered
from ..images.sampling import Span, Tap


class Axis(NamedTuple):
    """One mask along one axis. The center of pixel i lies at `scale * (i + 0.5) + shift` among `length` cells."""

    length: Expr
    scale: Expr
    shift: Expr
    cells: Span
    """Logits outside these are 0."""
    pixels: Span
    """The mask is False outside these."""

    def tap(self, i: Expr) -> Tap:
        dtype = dtype_of(self.scale)
        position = self.scale * (cast(i, dtype) + 0.5) + self.shift
        position = ir.let(tirx.min(tirx.max(position, 0), cast(self.length - 1, dtype)))
        low = ir.let(tirx.min(cast(position, "int32"), self.length - 1))
        return Tap(low, ir.let(tirx.min(low + 1, self.length - 1)), ir.let(position - cast(low, dtype)))

    def cells_read(self) -> Span:
        """The cells that interpolating the `pixels` reads. There has to be at least one pixel."""
        return Span(self.tap(self.pixels.first).low, ir.let(self.tap(self.pixels.stop - 1).high + 1))


@attrs.frozen(eq=False)
class Masks(Request[te.Tensor]):
    """bool [..., K, height, width], where `...` is a batch or nothing. Products are summed in order, unfused."""

    coefficients: te.Tensor
    """[..., K, P]. Those of an empty box are not read."""
    prototypes: te.Tensor
    """[..., P, h, w], which cover the network's input."""
    boxes: te.Tensor
    """[..., K, 4] in the result's pixels, and in the type to compute in."""
    input_size: Pair
    size: Pair
    """The size of the original image, which was letterboxed into the input by `convention`."""
    convention: str = "stretch"
    crops_logits: bool = False
    """Whether the logits are cropped before upsampling, rather than the mask after it. `size` is then the input's."""

    @property
    def shape(self) -> tuple[Expr, ...]:
        return *self.boxes.shape[:-1], self.size.height, self.size.width

    @property
    def count(self) -> Expr:
        return self.boxes.shape[0] * (self.boxes.shape[1] if self.boxes.ndim == 3 else 1)

    def locate(self, number: Expr) -> list[Expr]:
        return [ir.let(i) for i in unravel(number, self.boxes.shape[:-1])]

    def placement(self, let: Let) -> tuple[Pair, Pair]:
        return covered(self.convention, self.input_size, self.size, let)

    def axes(self, mask: list[Expr], placement: tuple[Pair, Pair]) -> tuple[Axis, Axis]:
        """A mask's geometry along x and along y."""
        box = Box(*map(ir.let, Box.at(self.boxes, *mask)))
        dtype = dtype_of(self.boxes)

        def axis(k: int) -> Axis:
            count = self.prototypes.shape[-1 - k]
            length = self.size[k]
            start, size = (p[k] for p in placement)
            ratio = ir.let(cast(count, dtype) / cast(self.input_size[k], dtype))
            scale = ratio if self.crops_logits else ir.let(ratio * (cast(size, dtype) / cast(length, dtype)))
            shift = ir.let(cast(start, dtype) * ratio - 0.5)
            if not self.crops_logits:
                return Axis(count, scale, shift, Span(0, count), Span.between(box[k], box[2 + k], length))
            cells = Span.between(box[k] * ratio, box[2 + k] * ratio, count)
            # A cell reaches half a cell past its edges. The rest of the margin is for rounding.
            low, high = (cast(cells.first, dtype) - 0.75) / ratio - 1, (cast(cells.stop, dtype) + 0.75) / ratio
            return Axis(count, scale, shift, cells, Span.between(low, select(cells.size > 0, high, low), length))

        return axis(0), axis(1)

    def term(self, mask: list[Expr], p: Expr, y: Expr, x: Expr) -> Expr:
        dtype = dtype_of(self.boxes)
        return cast(self.coefficients[*mask, p], dtype) * cast(self.prototypes[*mask[:-1], p, y, x], dtype)

    def compute(self, schedule: Schedule) -> te.Tensor:
        *_, planes, height, width = self.prototypes.shape
        with ir.Program("masks") as program:
            masks = program.array("masks", self.shape, "bool")
            logits = program.array("logits", (self.count, height, width), dtype_of(self.boxes))
            for number in schedule.each(self.count):
                mask = self.locate(number)
                for y in ir.loop(self.size.height):
                    for x in ir.loop(self.size.width):
                        masks[*mask, y, x] = False
                columns, rows = self.axes(mask, self.placement(ir.let))
                with ir.when(columns.pixels.size > 0, rows.pixels.size > 0):
                    read = columns.cells_read()
                    summed = tirx.max(read.first, columns.cells.first), tirx.min(read.stop, columns.cells.stop)
                    for y in ir.loop(*rows.cells_read()):
                        for x in ir.loop(*read):
                            logits[number, y, x] = 0
                        for p in ir.loop(select(rows.cells.holds(y), planes, 0)):
                            for x in ir.loop(*summed):
                                logits[number, y, x] += self.term(mask, p, y, x)
                    for y in ir.loop(*rows.pixels):
                        row = rows.tap(y)
                        for x in ir.loop(*columns.pixels):
                            column = columns.tap(x)
                            masks[*mask, y, x] = row.blend(lambda i: column.blend(lambda j: logits[number, i, j])) > 0
        return masks.tensor


def require_cells(inputs: Inputs, prototypes: te.Tensor) -> None:
    *_, height, width = prototypes.shape
    inputs.require(tirx.min(width, height) > 0, "prototypes: expected at least one cell, got {} x {}", width, height)


@register
def prototype_masks(
    inputs: Inputs,
    schedule: Schedule,
    *,
    coefficient_dtype: str = "float32",
    prototype_dtype: str = "float32",
    box_dtype: str = "float32",
) -> Results:
    coefficients = inputs.tensor("coefficients", ["k", "planes"], coefficient_dtype)
    prototypes = inputs.tensor("prototypes", ["planes", "height", "width"], prototype_dtype)
    given = inputs.tensor("boxes", ["k", 4], box_dtype, "strided")
    require_cells(inputs, prototypes)
    size = Pair(inputs.count("input_width", least=1), inputs.count("input_height", least=1))
    boxes = corners(given, "xyxy", compute_type(coefficient_dtype, prototype_dtype, box_dtype))
    return {"masks": schedule(Masks(coefficients, prototypes, boxes, size, size, crops_logits=True))}
