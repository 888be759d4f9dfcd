"""Box coding: between a box and its four regression outputs relative to an anchor, as in torchvision's box coders."""

import math
from collections.abc import Callable, Sequence

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, clamp, compute_type, dtype_of, select
from tvm_vision.language.tabulate import Fields, Tabulate

from ..images.placement import declare_image_sizes
from .boxes import Box

_MAX_LOG_SCALE = math.log(1000 / 16)
"""The clamp on dw and dh: torchvision's `bbox_xform_clip`."""


@attrs.frozen(eq=False)
class BoxCoder:
    """The run-time arguments of box coding. Its methods emit statements into the current program."""

    weights: Sequence[Expr]
    image_sizes: te.Tensor | None
    """[1 or B, 2]. With None, boxes are not clipped."""
    coding: str = "deltas"

    @classmethod
    def declare(
        cls, inputs: Inputs, batch: Expr, dtype: str, size_dtype: str | None, coding: str = "deltas", clip: bool = True
    ) -> "BoxCoder":
        weights = [inputs.scalar(f"weight_{name}", dtype) for name in "xywh"]
        return cls(weights, declare_image_sizes(inputs, batch, size_dtype) if clip else None, coding)

    def decode(self, b: Expr, anchor: Sequence[Expr], regression: Sequence[Expr]) -> Box:
        """Decodes one box, and clips it to the size of image b."""
        dtype = dtype_of(self.weights[0])
        corners = Box(*(ir.let(cast(corner, dtype)) for corner in anchor))
        steps = [ir.let(cast(number, dtype) / weight) for number, weight in zip(regression, self.weights, strict=True)]
        box = Box(*map(ir.let, (_from_deltas if self.coding == "deltas" else _from_distances)(corners, *steps)))
        if self.image_sizes is None:
            return box
        row = tirx.min(b, self.image_sizes.shape[0] - 1)
        size = [ir.let(cast(self.image_sizes[row, axis], dtype)) for axis in range(2)]
        return Box(*(ir.let(clamp(corner, 0, limit)) for corner, limit in zip(box, size * 2, strict=True)))

    def encode(self, anchor: Sequence[Expr], box: Sequence[Expr]) -> tuple[Expr, ...]:
        """The deltas that `decode` turns into this box."""
        weight_x, weight_y, weight_w, weight_h = self.weights
        x, y, width, height = _center_and_size(box, dtype_of(weight_x))
        anchor_x, anchor_y, anchor_width, anchor_height = _center_and_size(anchor, dtype_of(weight_x))
        return (
            weight_x * (x - anchor_x) / anchor_width,
            weight_y * (y - anchor_y) / anchor_height,
            weight_w * tirx.log(width / anchor_width),
            weight_h * tirx.log(height / anchor_height),
        )


def is_at_least(box: Box, side: Expr) -> Expr:
    return tirx.all(box.x2 - box.x1 >= side, box.y2 - box.y1 >= side)


@register
def decode_boxes(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    anchor_dtype: str = "float32",
    clip: bool = False,
    size_dtype: str | None = "int32",
) -> Results:
    """The caller reshapes any input to three leading axes. Anchors are broadcast along their axes of size 1."""
    deltas = inputs.tensor("deltas", ["batch", "rows", "columns", 4], dtype)
    shape = deltas.shape[:-1]
    anchor_at = _declare_anchors(inputs, shape, anchor_dtype)
    coder = BoxCoder.declare(inputs, shape[0], compute_type(dtype, anchor_dtype), size_dtype, clip=clip)

    def decode(_: Let, *index: Expr) -> Fields:
        return {"boxes": coder.decode(index[0], anchor_at(*index), Box.at(deltas, *index))}

    return schedule(Tabulate(shape, decode))


@register
def encode_boxes(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", anchor_dtype: str = "float32"
) -> Results:
    """Shapes are as in `decode_boxes`."""
    boxes = inputs.tensor("boxes", ["batch", "rows", "columns", 4], dtype)
    shape = boxes.shape[:-1]
    anchor_at = _declare_anchors(inputs, shape, anchor_dtype)
    coder = BoxCoder.declare(inputs, shape[0], compute_type(dtype, anchor_dtype), None, clip=False)

    def encode(_: Let, *index: Expr) -> Fields:
        return {"deltas": coder.encode(anchor_at(*index), Box.at(boxes, *index))}

    return schedule(Tabulate(shape, encode))


def _declare_anchors(inputs: Inputs, shape: Sequence[Expr], dtype: str) -> Callable[..., Box]:
    """Declares anchors that broadcast to `shape`, and returns a function from an index in that shape to its anchor."""
    anchors = inputs.tensor("anchors", ["anchor_batch", "anchor_rows", "anchor_columns", 4], dtype)
    sizes = anchors.shape[:-1]
    for size, wanted in zip(sizes, shape, strict=True):
        message = "anchors: expected 1 or {} along an axis, got {}"
        inputs.require(tirx.any(size == 1, size == wanted), message, wanted, size)
    return lambda *index: Box.at(anchors, *(tirx.min(i, size - 1) for i, size in zip(index, sizes, strict=True)))


def _center_and_size(corners: Sequence[Expr], dtype: str) -> list[Expr]:
    x1, y1, x2, y2 = (ir.let(cast(corner, dtype)) for corner in corners)
    width, height = ir.let(x2 - x1), ir.let(y2 - y1)
    return [x1 + width * 0.5, y1 + height * 0.5, width, height]


def _from_deltas(anchor: Box, dx: Expr, dy: Expr, dw: Expr, dh: Expr) -> Box:
    """R-CNN's coding: the center moves in units of the anchor's size, and the size is scaled by an exponential."""
    width, height = anchor.x2 - anchor.x1, anchor.y2 - anchor.y1
    limit = cast(_MAX_LOG_SCALE, dtype_of(dw))
    center = dx * width + (anchor.x1 + width * 0.5), dy * height + (anchor.y1 + height * 0.5)
    size = (tirx.exp(select(growth > limit, limit, growth)) * side for growth, side in ((dw, width), (dh, height)))
    return Box.around(*map(ir.let, (*center, *size)))


def _from_distances(anchor: Box, left: Expr, top: Expr, right: Expr, bottom: Expr) -> Box:
    """FCOS's coding: each side's distance from the anchor's center, in units of the anchor's size."""
    width, height = anchor.x2 - anchor.x1, anchor.y2 - anchor.y1
    x, y = (anchor.x1 + anchor.x2) * 0.5, (anchor.y1 + anchor.y2) * 0.5
    return Box(x - left * width, y - top * height, x + right * width, y + bottom * height)
