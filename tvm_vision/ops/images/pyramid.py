"""An image pyramid, resized as by OpenCV's INTER_LINEAR_EXACT.

All levels are packed into one image, the atlas. A detector runs its single-scale kernels once over the atlas, whatever
the number of levels, and ignores the windows that do not lie within one level.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, as_int64, cast, select, unravel
from tvm_vision.language.table_checks import CheckTables
from tvm_vision.tables import Level

_FRACTION_BITS = 8
_ONE = 1 << _FRACTION_BITS


class Tap(NamedTuple):
    """Linear interpolation along one axis: the two source pixels, and the weight of the second in 256ths."""

    first: Expr
    second: Expr
    weight: Expr


def reflect(i: Expr, size: Expr) -> Expr:
    """Mirrors any position into [0, size), without repeating the edge: OpenCV's BORDER_REFLECT_101."""
    period = tirx.max(2 * size - 2, 1)
    phase = tirx.max(i, -i) % period
    return tirx.min(phase, period - phase)


@attrs.frozen(eq=False)
class Pyramid(Request[te.Tensor]):
    """The atlas of `image` [H, W, C]: uint8 [height, width, channels], from the image's first `channels` channels.

    Each level's region is filled with its image and a reflected border. Pixels outside every region are not written.
    A batch [B, H, W, C] gives a batch of atlases.
    """

    image: te.Tensor
    levels: te.Tensor
    width: Expr
    height: Expr
    channels: int
    packed: bool = False
    """Whether the atlas is uint32 [height, width, 1] instead, a byte for each channel, so that a pixel is one load."""

    @classmethod
    def declare(cls, inputs: Inputs, image: te.Tensor, channels: int, packed: bool = False) -> "Pyramid":
        """Declares the fields of an `api.sliding_window.atlas.Atlas` as the operator's next arguments."""
        levels = inputs.tensor("levels", ["level_count", len(Level._fields)], "int32", "constant")
        pyramid = cls(image, levels, inputs.count("atlas_width"), inputs.count("atlas_height"), channels, packed)
        height, width = image.shape[-3:-1]
        has_pixels = tirx.any(levels.shape[0] == 0, tirx.min(width, height) > 0)
        inputs.require(has_pixels, "levels: expected none for an image of {} x {} pixels", width, height)
        message = "levels: row {} is not an image inside a region inside the atlas"
        inputs.require_rows(levels.shape[0], pyramid._is_inside, message)
        return pyramid

    @property
    def shape(self) -> tuple[Expr, ...]:
        return *self.image.shape[:-3], self.height, self.width, 1 if self.packed else self.channels

    @property
    def dtype(self) -> str:
        return "uint32" if self.packed else "uint8"

    @property
    def tasks(self) -> Expr:
        """The number of (image, level) pairs."""
        return math.prod(self.image.shape[:-3], start=self.levels.shape[0])

    def task(self, number: Expr) -> tuple[list[Expr], Level]:
        """One (image, level) pair. The image's index is a list, which is empty if there is no batch axis."""
        *image, level = map(ir.let, unravel(number, (*self.image.shape[:-3], self.levels.shape[0])))
        return image, Level(*map(ir.let, self.level(level)))

    def level(self, number: Expr) -> Level:
        return Level(*(self.levels[number, field] for field in range(len(Level._fields))))

    def _is_inside(self, number: Expr) -> Expr:
        level = Level(*as_int64(self.level(number)))
        across = level.left, level.x, level.width, level.right, self.width
        down = level.top, level.y, level.height, level.bottom, self.height
        return tirx.all(_is_nested(*across), _is_nested(*down))

    def column_tap(self, level: Level, x: Expr, let: Let) -> Tap:
        """For column `x` of the atlas."""
        return _tap(let(reflect(x - level.x, level.width)), level.width, self.image.shape[-2], let)

    def row_tap(self, level: Level, y: Expr, let: Let) -> Tap:
        return _tap(let(reflect(y - level.y, level.height)), level.height, self.image.shape[-3], let)

    def reader(self, image: list[Expr]) -> Callable[[Expr, Expr, int], Expr]:
        return lambda y, x, channel: self.image[*image, y, x, channel]

    def pixel(self, row: Tap, column: Tap, read: Callable[[Expr, Expr, int], Expr]) -> list[Expr]:
        """One pixel's values in the atlas. `read(y, x, channel)` gives an element of its image.

        Nothing is rounded before the end, so it makes no difference which axis is blended first.
        """

        def value(channel: int) -> Expr:
            return rounded(blend(row, lambda y: blend(column, lambda x: read(y, x, channel))))

        values = [value(channel) for channel in range(self.channels)]
        return [sum(value << 8 * channel for channel, value in enumerate(values))] if self.packed else values

    def compute(self, schedule: Schedule) -> te.Tensor:
        with ir.Program("pyramid") as program:
            atlas = program.array("atlas", self.shape, self.dtype)
            for number in schedule.each(self.tasks):
                image, level = self.task(number)
                for y in ir.loop(level.top, level.bottom):
                    for x in ir.loop(level.left, level.right):
                        row, column = self.row_tap(level, y, ir.let), self.column_tap(level, x, ir.let)
                        for channel, value in enumerate(self.pixel(row, column, self.reader(image))):
                            atlas[*image, y, x, channel] = value
        return atlas.tensor


def _is_nested(low: Expr, start: Expr, size: Expr, high: Expr, limit: Expr) -> Expr:
    return tirx.all(low >= 0, start >= low, size > 0, start + size <= high, high <= limit)


def unpack(word: Expr, channel: int) -> Expr:
    return cast(word, "int32") >> 8 * channel & 0xFF


def blend(tap: Tap, read: Callable[[Expr], Expr]) -> Expr:
    return cast(read(tap.first), "int32") * (_ONE - tap.weight) + cast(read(tap.second), "int32") * tap.weight


def rounded(blended_twice: Expr) -> Expr:
    return (blended_twice + _ONE * _ONE // 2) >> 2 * _FRACTION_BITS


def _tap(i: Expr, size: Expr, source_size: Expr, let: Let) -> Tap:
    scale = cast(1, "float64") / let(cast(size, "float64") / cast(source_size, "float64"))
    position = let(scale * (cast(i, "float64") + cast(0.5, "float64")) - cast(0.5, "float64"))
    position = let(select(position < 0, 0, position))
    first = let(tirx.min(cast(position, "int32"), source_size - 1))
    weight = cast(tirx.nearbyint((position - cast(first, "float64")) * _ONE), "int32")
    return Tap(first, let(tirx.min(first + 1, source_size - 1)), let(weight))


@register
def pyramid(inputs: Inputs, schedule: Schedule, *, channels: int = 1) -> Results:
    image = inputs.tensor("image", ["height", "width", channels], "uint8")
    given = Pyramid.declare(inputs, image, channels)
    _, (levels,) = schedule(CheckTables(inputs.row_requirements, [given.levels]))
    return {"atlas": schedule(attrs.evolve(given, levels=levels))}
