"""Faster R-CNN's proposal layer, as MXNet's MultiProposal computes it. Corners are inclusive pixels."""

from tvm import tirx

from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, clamp, compute_type, dtype_of, select
from tvm_vision.language.tabulate import Tabulate

from ..boxes.boxes import Box, Overlap
from ..nms.greedy import Suppress
from ..yolo.region import read_cell

_FILTERED = -1
"""The score of a box that is too small, or whose cell lies in the padding of the batch. It may still be proposed."""


@register
def proposal(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", info_dtype: str = "float32", iou_loss: bool = False
) -> Results:
    compute_dtype = compute_type(dtype)
    cls_prob = inputs.tensor("cls_prob", ["batch", "channels", "height", "width"], dtype)
    batch, channels, height, width = cls_prob.shape
    count = channels // 2
    bbox_pred = inputs.tensor("bbox_pred", [batch, 4 * count, height, width], dtype)
    im_info = inputs.tensor("im_info", [batch, 3], info_dtype, "constant")
    anchors = inputs.tensor("anchors", [count, 4], compute_dtype, "constant")
    stride = inputs.scalar("feature_stride", compute_dtype, least=1)
    overlap = Overlap(inputs.scalar("threshold", compute_dtype, least=0), offset=1)
    n = height * width * count
    first = inputs.count("rpn_pre_nms_top_n", at_most=n)
    post = inputs.count("rpn_post_nms_top_n")
    min_size = inputs.scalar("rpn_min_size", compute_dtype)

    def decode(let: Let, b: Expr, i: Expr) -> dict[str, Expr]:
        cell, a = let(i // count), let(i % count)
        image_height, image_width, scale = (let(cast(im_info[b, k], compute_dtype)) for k in range(3))
        x, y = let(cast(cell % width, compute_dtype)), let(cast(cell // width, compute_dtype))
        anchor = Box(*(let(v + shift * stride) for v, shift in zip(Box.at(anchors, a), (x, y) * 2, strict=True)))
        deltas = [let(cast(read_cell(bbox_pred, "NCHW", b, cell, 4 * a + k), compute_dtype)) for k in range(4)]
        moved = map(let, (_shift_corners if iou_loss else _shift_and_scale)(anchor, *deltas))
        box = Box(*(let(clamp(v, 0, size - 1)) for v, size in zip(moved, (image_width, image_height) * 2, strict=True)))

        min_side = let(min_size * scale)
        is_small = let(tirx.any(box.x2 - box.x1 + 1 < min_side, box.y2 - box.y1 + 1 < min_side))
        is_padding = tirx.any(x + 1 > image_width / stride, y + 1 > image_height / stride)
        margin = let(select(is_small, min_side * 0.5, 0))
        score = cast(read_cell(cls_prob, "NCHW", b, cell, count + a), compute_dtype)
        return {
            "boxes": Box(box.x1 - margin, box.y1 - margin, box.x2 + margin, box.y2 + margin),
            "scores": select(tirx.any(is_small, is_padding), _FILTERED, score),
        }

    boxes, scores = schedule(Tabulate((batch, n), decode)).values()
    kept, kept_count = schedule(Suppress(boxes, scores, None, overlap, tirx.min(post, first), top_k=first))

    def propose(let: Let, row: Expr) -> dict[str, Expr]:
        """An image's kept boxes are repeated until its rows are full. With none kept, the rows hold 0."""
        b = let(row // post)
        available = let(kept_count[b])

        def if_any(value: Expr) -> Expr:
            return tirx.if_then_else(available > 0, value, cast(0, dtype_of(value)))

        index = let(cast(if_any(kept[b, row % post % available]), "int32"))
        return {
            "rois": (cast(b, compute_dtype), *map(if_any, Box.at(boxes, b, index))),
            "scores": if_any(scores[b, index]),
        }

    return schedule(Tabulate((batch * post,), propose)) | {"count": kept_count}


def _shift_corners(anchor: Box, *deltas: Expr) -> Box:
    return Box(*(corner + delta for corner, delta in zip(anchor, deltas, strict=True)))


def _shift_and_scale(anchor: Box, dx: Expr, dy: Expr, dw: Expr, dh: Expr) -> Box:
    width, height = anchor.x2 - anchor.x1 + 1, anchor.y2 - anchor.y1 + 1
    cx, cy = dx * width + (anchor.x1 + (width - 1) * 0.5), dy * height + (anchor.y1 + (height - 1) * 0.5)
    return Box.around(cx, cy, tirx.exp(dw) * width - 1, tirx.exp(dh) * height - 1)
