"""Where an image lies in a network's input, and the way back from the input's pixels to the image's."""

from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select


class Pair(NamedTuple):
    width: Expr
    height: Expr

    def along(self, corner: Expr) -> Expr:
        """The width for the corner values x1 and x2, and the height for y1 and y2."""
        return select(corner % 2 == 0, self.width, self.height)


def covered(convention: str, input_size: Pair, image: Pair, let: Let) -> tuple[Pair, Pair]:
    """Where an image begins in the input, and how large it is there, in whole pixels."""
    let = _opaque(let)
    input_size = Pair(*map(let, input_size))
    filled, longest = (cast(let(side), "int64") for side in _gain(input_size, image))

    def scaled(available: Expr, length: Expr) -> Expr:
        if convention == "stretch":
            return tirx.max(available, 1)
        size = _scaled_length(convention, cast(length, "int64"), filled, tirx.max(longest, 1))
        return let(tirx.max(cast(_nearest(size, let) if convention == "ultralytics" else size, "int32"), 1))

    size = Pair(*map(scaled, input_size, image))
    margins = (tirx.max(available - length, 0) // 2 for available, length in zip(input_size, size, strict=True))
    return Pair(cast(0, "int32"), cast(0, "int32")) if convention == "top_left" else Pair(*map(let, margins)), size


def _opaque(let: Let) -> Let:
    """For an int32 that is not negative. TVM's simplifier looks through a binding, unless it holds an external call.

    Here that would take it 7 s, because each formula uses the one before it several times.
    """
    return lambda value: let(tirx.call_extern("int32", "abs", value))


def _gain(input_size: Pair, image: Pair) -> tuple[Expr, Expr]:
    """An image is scaled by the ratio of these two, so that it fills the input's width or its height."""
    is_wide = cast(input_size.width, "int64") * image.height < cast(input_size.height, "int64") * image.width
    return select(is_wide, *input_size), select(is_wide, *image)


def _scaled_length(convention: str | None, length: Expr, filled: Expr, longest: Expr) -> Expr:
    """In whole pixels for Darknet. The others compute it as a float64, and then round it in their own ways."""
    if convention == "darknet":
        return tirx.max(length * filled // longest, 1)
    return cast(length, "float64") * (cast(filled, "float64") / cast(longest, "float64"))


def _nearest(value: Expr, let: Let) -> Expr:
    """`nearbyint` of a float64 that is not negative. TVM would move that call from the host into every thread."""
    whole = let(cast(value, "int32"))
    fraction = value - cast(whole, "float64")
    return whole + cast(tirx.any(fraction > 0.5, tirx.all(fraction == 0.5, whole % 2 == 1)), "int32")


def declare_image_sizes(inputs: Inputs, batch: Expr, dtype: str | None) -> te.Tensor:
    """[1 or B, 2]. With no `dtype` it is one size, which comes as scalars."""
    sizes = inputs.table("image_wh", "images", 2, dtype, "int32", least=1)
    if dtype:
        rows, message = sizes.shape[0], "image_wh: expected shape [{}, 2], got [{}, 2]"
        inputs.require(tirx.any(rows == 1, rows == batch), message, batch, rows)
    return sizes


@attrs.frozen(eq=False)
class Placement:
    """How each image was fitted into the network's input. With no convention, boxes stay in input pixels."""

    convention: str | None
    input_size: Pair
    image_sizes: te.Tensor | None
    """[1 or B, 2]"""
    clip: Expr

    @classmethod
    def declare(cls, inputs: Inputs, batch: Expr, convention: str | None, size_dtype: str | None) -> "Placement":
        sizes = declare_image_sizes(inputs, batch, size_dtype) if convention else None
        input_size = Pair(*(inputs.scalar(name, "int32", least=1) for name in ("input_width", "input_height")))
        return cls(convention, input_size, sizes, inputs.scalar("clip", "int32"))

    def undo(self, boxes: te.Tensor, dtype: str) -> te.Tensor:
        """boxes[B, N, 4], or rotated ones [B, N, 5], in each image's own pixels, as `dtype`."""

        def corner(b: Expr, n: Expr, k: Expr) -> Expr:
            value = cast(boxes[b, n, k], dtype)
            if int(boxes.shape[2]) == 4:
                return self.moved(value, b, k)
            if self.image_sizes is None:
                return value
            return select(k < 4, self._to_image(value, k, self._size(b), is_place=k < 2), value)

        return te.compute(boxes.shape, corner, "image_boxes")

    def moved(self, value: Expr, b: Expr, k: Expr) -> Expr:
        """An x for even k, or else a y, in the pixels of image b."""
        size = self._size(b)
        if self.image_sizes is not None:
            value = self._to_image(value, k, size)
        high = cast(size.along(k), dtype_of(value))
        raised = select(tirx.all(self.clip != 0, value < 0), 0, value)
        return select(tirx.all(self.clip != 0, value > high), high, raised)

    def _size(self, b: Expr) -> Pair:
        if self.image_sizes is None:
            return self.input_size
        row = tirx.min(b, self.image_sizes.shape[0] - 1)
        return Pair(*(tirx.max(cast(self.image_sizes[row, i], "int32"), 1) for i in range(2)))

    def _to_image(self, value: Expr, corner: Expr, image: Pair, is_place: Expr = None) -> Expr:
        """Where `is_place` is false, the value is a length, which the pad does not change."""
        dtype = dtype_of(value)
        input_length, length = (cast(size.along(corner), "int64") for size in (self.input_size, image))
        if self.convention == "stretch":
            return value * cast(length, dtype) / cast(input_length, dtype)
        filled, longest = (cast(side, "int64") for side in _gain(self.input_size, image))
        scaled, pad = _scaled_length(self.convention, length, filled, longest), cast(0, dtype)
        if self.convention == "darknet":
            pad, filled, longest = cast(input_length - scaled, dtype) * 0.5, scaled, length
        elif self.convention == "ultralytics":
            pad = cast((input_length - cast(tirx.nearbyint(scaled), "int64")) // 2, dtype)
        value -= pad if is_place is None else select(is_place, pad, 0)
        return value * cast(longest, dtype) / cast(filled, dtype)


@register
def unletterbox(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    letterbox: str = "ultralytics",
    size_dtype: str | None = "int32",
) -> Results:
    boxes = inputs.tensor("boxes", ["batch", "n", 4], dtype)
    moved = Placement.declare(inputs, boxes.shape[0], letterbox, size_dtype).undo(boxes, compute_type(dtype))

    def corner(b: Expr, n: Expr, k: Expr) -> Expr:
        is_padding = tirx.all(*(cast(boxes[b, n, i], dtype_of(moved)) == 0 for i in range(4)))
        return select(is_padding, 0, moved[b, n, k])

    return {"boxes": te.compute(boxes.shape, corner, "unletterboxed")}
