"""From uint8 images to a network's input: OpenCV's linear resize, a border, and a plane for each colour."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select

from .placement import Pair, covered

COLOURS = 3
_WEIGHT_BITS, _POSITION_BITS = 11, 32


class Tap(NamedTuple):
    """Along one axis, the two pixels that a resized one lies between, and the second's weight out of 2048."""

    low: Expr
    high: Expr
    weight: Expr


class Axis(NamedTuple):
    """Along one axis, an image's `length` pixels become `size` of the input's, from `start` on."""

    length: Expr
    start: Expr
    size: Expr
    step: Expr
    """length / size, in fixed point."""

    def covers(self, i: Expr) -> Expr:
        return tirx.all(i >= self.start, i < self.start + self.size)

    def tap(self, i: Expr) -> Tap:
        """In a program. Outside the image, it is that of the nearest pixel."""
        own, half = cast(tirx.min(tirx.max(i - self.start, 0), self.size - 1), "int64"), 1 << _POSITION_BITS - 1
        position = ir.let(tirx.max(((own * 2 + 1) * self.step >> 1) - cast(half, "int64"), 0))
        low = ir.let(cast(position >> _POSITION_BITS, "int32"))
        finer = cast(cast(position, "uint32") >> _POSITION_BITS - _WEIGHT_BITS - 1, "int32")
        weight = ir.let(finer + 1 >> 1)
        # A pixel that has no weight is not fetched.
        return Tap(low, ir.let(tirx.min(low + tirx.min(weight, 1), self.length - 1)), weight)


class Source(NamedTuple):
    """One image, as a program reads it."""

    bytes: ir.Array
    columns: Axis
    rows: Axis

    def level(self, row: Tap, column: Tap, colour: Expr) -> Expr:
        """A resized pixel's value, rounded at the steps where OpenCV rounds it."""

        def blend(tap: Tap, weighted: Callable[[Expr, Expr], Expr]) -> Expr:
            return weighted(tap.low, (1 << _WEIGHT_BITS) - tap.weight) + weighted(tap.high, tap.weight)

        def line(y: Expr) -> Expr:
            first = y * self.columns.length
            return blend(column, lambda x, weight: cast(self.bytes[(first + x) * COLOURS + colour], "int32") * weight)

        return blend(row, lambda y, weight: (line(y) >> 4) * weight >> 16) + 2 >> 2


@attrs.frozen(eq=False)
class Letterbox(Request[te.Tensor]):
    """[count, 3, height, width]: each image placed by the convention, with `pad` around it, times `scale`."""

    images: Sequence[te.Tensor]
    """One array [B, H, W, 3], or several [H, W, 3]."""
    count: Expr
    size: Pair
    convention: str
    pad: Expr
    swap_rb: Expr
    scale: Expr
    dtype: str

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.count, COLOURS, self.size.height, self.size.width

    def shared_axes(self, let: Let) -> tuple[Axis, Axis] | None:
        """The columns and the rows, if all images have one size. A GPU's host can then work them out."""
        return self._axes(_size_of(self.images[0]), let) if len(self.images) == 1 else None

    def source(self, b: Expr, axes: tuple[Axis, Axis] | None) -> Source:
        """In a program: image b, given the `shared_axes` or None."""
        chosen = [ir.variable(0, dtype) for dtype in ("uint64", "int32", "int32")]
        for number, image in enumerate(self.images):
            start = image[b, 0, 0, 0] if image.ndim == 4 else image[0, 0, 0]
            with ir.when(*[b == number] * (number > 0)):
                for variable, value in zip(chosen, (ir.address(start), *_size_of(image)), strict=True):
                    variable.value = value
        address, *size = (variable.value for variable in chosen)
        return Source(ir.at_address("image", address, "uint8"), *axes or self._axes(Pair(*size), ir.let))

    def _axes(self, size: Pair, let: Let) -> tuple[Axis, Axis]:
        def axis(length: Expr, start: Expr, size: Expr) -> Axis:
            step = let((cast(length, "int64") << _POSITION_BITS) // cast(size, "int64"))
            # A host holds that as a uint64, which TVM's runtime cannot pass to a kernel, so it goes in halves.
            whole, fraction = (cast(let(cast(half, "uint32")), "int64") for half in (step >> _POSITION_BITS, step))
            return Axis(length, start, size, (whole << _POSITION_BITS) + fraction)

        columns, rows = map(axis, size, *covered(self.convention, self.size, size, let))
        return columns, rows

    def plane(self, colour: Expr) -> Expr:
        return select(self.swap_rb != 0, COLOURS - 1 - cast(colour, "int32"), colour)

    def scaled(self, level: Expr) -> Expr:
        return cast(level, dtype_of(self.scale)) * self.scale

    def compute(self, schedule: Schedule) -> te.Tensor:
        with ir.Program("letterbox") as program:
            result = program.array("input", self.shape, self.dtype)
            for job in schedule.each(self.count * self.size.height):
                b, y = ir.let(job // self.size.height), ir.let(job % self.size.height)
                source, border = self.source(b, None), ir.let(cast(self.scaled(self.pad), self.dtype))
                for colour in ir.loop(COLOURS):
                    for x in ir.loop(self.size.width):
                        result[b, colour, y, x] = border
                row, columns = source.rows.tap(y), source.columns
                with ir.when(source.rows.covers(y)):
                    for x in ir.loop(columns.start, columns.start + columns.size):
                        column = columns.tap(x)
                        for colour in range(COLOURS):
                            result[b, self.plane(colour), y, x] = self.scaled(source.level(row, column, colour))
        return result.tensor


def _size_of(image: te.Tensor) -> Pair:
    return Pair(image.shape[-2], image.shape[-3])


@register
def letterbox(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", letterbox: str = "ultralytics", list_length: int = 0
) -> Results:
    """With `list_length`, it takes that many arrays [H, W, 3] in place of one batch, and uses the first `count`."""
    if list_length:
        shapes = [[f"height{i}", f"width{i}", COLOURS] for i in range(list_length)]
        images = [inputs.tensor(f"image{i}", shape, "uint8", label=f"images[{i}]") for i, shape in enumerate(shapes)]
        count = inputs.count("count", at_most=list_length)
    else:
        images = [inputs.tensor("images", ["batch", "height", "width", COLOURS], "uint8")]
        count = images[0].shape[0]
    for image in images:
        width, height = _size_of(image)
        message = f"{inputs.labels[image.name] or image.name}: expected at least one pixel, got {{}} x {{}}"
        inputs.require(tirx.min(width, height) > 0, message, width, height)
    size, wide = Pair(inputs.count("input_width"), inputs.count("input_height")), compute_type(dtype)
    pad, swap_rb, scale = inputs.scalar("pad", wide), inputs.scalar("swap_rb", "int32"), inputs.scalar("scale", wide)
    return {"input": schedule(Letterbox(images, count, size, letterbox, pad, swap_rb, scale, dtype))}
