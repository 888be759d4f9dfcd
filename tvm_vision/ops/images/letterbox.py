"""From uint8 images to a network's input: resize, pad, normalize, and give each color a plane."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, pick, select

from .gray import GRAY_WEIGHTS
from .placement import Pair, covered
from .resize import Antialiased, Axis, Filter, Linear, Source


class Normalization(NamedTuple):
    """`(level * scale - mean) / std`. `mean` and `std` have a value for each plane, or are empty."""

    scale: Expr
    mean: Sequence[Expr] = ()
    std: Sequence[Expr] = ()

    def __call__(self, level: Expr, plane: Expr) -> Expr:
        scaled = cast(level, dtype_of(self.scale)) * self.scale
        return (scaled - pick(plane, self.mean)) / pick(plane, self.std) if self.mean else scaled


@attrs.frozen(eq=False)
class Letterbox(Request[te.Tensor]):
    """[count, planes, height, width]: each image placed by the convention, with `pad` around it, and normalized."""

    images: Sequence[te.Tensor]
    """One array [B, H, W, C], or several [H, W, C]. C is 1, 3 or 4, and a fourth channel is ignored."""
    count: Expr
    planes: int
    size: Pair
    convention: str
    filter: Filter
    pad: Expr
    swap_rb: Expr
    normalized: Normalization
    dtype: str

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.count, self.planes, self.size.height, self.size.width

    @property
    def channels(self) -> int:
        return int(self.images[0].shape[-1])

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
        pixels = ir.at_address("image", address, "uint8")
        return Source(pixels, *axes or self._axes(Pair(*size), ir.let), self.channels, self._gray_weights())

    def levels(self, source: Source, row: Expr, column: Expr) -> list[Expr]:
        """In a program: a resized pixel's colors in the image's order, one for each plane."""
        if self.channels >= self.planes:
            return self.filter.levels(source, row, column, self.planes)
        return [ir.let(self.filter.levels(source, row, column, 1)[0])] * self.planes

    def store(self, result: ir.Array, b: Expr, color: Expr, y: Expr, x: Expr, level: Expr) -> None:
        plane = select(self.swap_rb != 0, self.planes - 1 - cast(color, "int32"), color)
        result[b, plane, y, x] = self.normalized(level, plane)

    def pad_row(self, result: ir.Array, source: Source, b: Expr, y: Expr) -> None:
        """In a program: fills the part of a row that lies to the left and to the right of the image, or all of it."""
        columns = source.columns
        stop = ir.let(columns.start + select(source.rows.covers(y), columns.size, 0))
        for plane in ir.loop(self.planes):
            border = ir.let(cast(self.normalized(self.pad, plane), self.dtype))
            for span in ((0, columns.start), (stop, self.size.width)):
                for x in ir.loop(*span):
                    result[b, plane, y, x] = border

    def resize_row(self, result: ir.Array, source: Source, b: Expr, y: Expr) -> None:
        """In a program: fills the rest of a row that the image covers."""
        row, columns = self.filter.taps(source.rows, y), source.columns
        for x in ir.loop(columns.start, columns.start + columns.size):
            for color, level in enumerate(self.levels(source, row, self.filter.taps(columns, x))):
                self.store(result, b, color, y, x, level)

    def compute(self, schedule: Schedule) -> te.Tensor:
        with ir.Program("letterbox") as program:
            result = program.array("input", self.shape, self.dtype)
            for task in schedule.each(self.count * self.size.height):
                b, y = ir.let(task // self.size.height), ir.let(task % self.size.height)
                source = self.source(b, None)
                self.pad_row(result, source, b, y)
                with ir.when(source.rows.covers(y)):
                    self.resize_row(result, source, b, y)
        return result.tensor

    def _axes(self, size: Pair, let: Let) -> tuple[Axis, Axis]:
        starts, sizes = covered(self.convention, self.size, size, let)
        columns, rows = (Axis.of(*axis, let) for axis in zip(size, starts, sizes, strict=True))
        return columns, rows

    def _gray_weights(self) -> list[Expr]:
        """For one plane from a color image, which is BGR with `swap_rb` and RGB without."""
        if self.planes > 1 or self.channels == 1:
            return []
        pairs = zip(GRAY_WEIGHTS, reversed(GRAY_WEIGHTS), strict=True)
        return [select(self.swap_rb != 0, cast(bgr, "int32"), rgb) for bgr, rgb in pairs]


def _size_of(image: te.Tensor) -> Pair:
    return Pair(image.shape[-2], image.shape[-3])


def _declare_images(inputs: Inputs, list_length: int, channels: int) -> tuple[list[te.Tensor], Expr]:
    """The arrays, and how many images they hold."""
    if list_length:
        shapes = [[f"height{i}", f"width{i}", channels] for i in range(list_length)]
        images = [inputs.tensor(f"image{i}", shape, "uint8", label=f"images[{i}]") for i, shape in enumerate(shapes)]
        count = inputs.count("count", at_most=list_length)
    else:
        images = [inputs.tensor("images", ["batch", "height", "width", channels], "uint8")]
        count = images[0].shape[0]
    for image in images:
        width, height = _size_of(image)
        message = f"{inputs.labels[image.name] or image.name}: expected at least one pixel, got {{}} x {{}}"
        inputs.require(tirx.min(width, height) > 0, message, width, height)
    return images, count


@register
def letterbox(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    letterbox: str = "ultralytics",
    list_length: int = 0,
    image_channels: int = 3,
    input_channels: int = 3,
    normalized: bool = False,
    antialias: bool = False,
) -> Results:
    """With `list_length`, it takes that many arrays [H, W, C] in place of one batch, and uses the first `count`.

    With `normalized`, it also takes a mean for each of the input's channels, and then a standard deviation for each.
    """
    compute_dtype = compute_type(dtype)
    images, count = _declare_images(inputs, list_length, image_channels)
    size = Pair(inputs.count("input_width", least=1), inputs.count("input_height", least=1))
    pad = inputs.scalar("pad", compute_dtype)
    swap_rb = inputs.scalar("swap_rb", "int32")
    scale = inputs.scalar("scale", compute_dtype)
    planes = range(input_channels if normalized else 0)
    mean, std = ([inputs.scalar(f"{name}{plane}", compute_dtype) for plane in planes] for name in ("mean", "std"))
    method: Filter = Antialiased(compute_dtype) if antialias else Linear()
    values = Normalization(scale, mean, std)
    request = Letterbox(images, count, input_channels, size, letterbox, method, pad, swap_rb, values, dtype)
    return {"input": schedule(request)}
