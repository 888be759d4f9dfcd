"""Faster R-CNN's proposal layer, as MXNet's MultiProposal computes it. Corners are inclusive pixels."""

import attrs
from tvm import te, tirx

from .boxes import Box, Overlap
from .definition import Inputs, Request, Results, Schedule
from .expr import STORED, Expr, cast, clamp, compute_type, pick, select
from .region import read_cell
from .suppression import Suppress

_FILTERED = -1
"""The score of a box that is too small, or whose cell lies in the padding of the batch. It may still be proposed."""


@attrs.frozen(eq=False)
class RepeatKept(Request[Results]):
    """The fields of `Proposals`: `rows` for each image, going round its kept boxes. With none kept, they hold 0."""

    boxes: te.Tensor
    scores: te.Tensor
    kept: te.Tensor
    count: te.Tensor
    rows: Expr


def proposal(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", info_dtype: str = "float32", iou_loss: bool = False
) -> Results:
    wide = compute_type(dtype)
    cls_prob = inputs.tensor("cls_prob", ["batch", "channels", "height", "width"], dtype)
    batch, channels, height, width = cls_prob.shape
    count = channels // 2
    bbox_pred = inputs.tensor("bbox_pred", [batch, 4 * count, height, width], dtype)
    im_info = inputs.tensor("im_info", [batch, 3], info_dtype)
    anchors = inputs.tensor("anchors", [count, 4], wide)
    stride = inputs.scalar("feature_stride", wide)
    overlap = Overlap(inputs.scalar("threshold", wide), offset=1)
    n = height * width * count
    first, post = inputs.count("rpn_pre_nms_top_n", at_most=n), inputs.count("rpn_post_nms_top_n")
    min_size = inputs.scalar("rpn_min_size", wide)

    def decode(b: Expr, i: Expr) -> tuple[Box, Expr]:
        """A box and its score."""
        cell, a = i // count, i % count
        image_height, image_width, scale = (cast(im_info[b, k], wide) for k in range(3))
        x, y = cast(cell % width, wide), cast(cell // width, wide)
        anchor = Box(*(value + shift * stride for value, shift in zip(Box.at(anchors, a), (x, y, x, y), strict=True)))
        deltas = [cast(read_cell(bbox_pred, "NCHW", b, cell, 4 * a + k), wide) for k in range(4)]
        moved = (_shift_corners if iou_loss else _shift_and_scale)(anchor, *deltas)
        box = Box(*(clamp(v, 0, size - 1) for v, size in zip(moved, (image_width, image_height) * 2, strict=True)))

        least = min_size * scale
        is_small = tirx.any(box.x2 - box.x1 + 1 < least, box.y2 - box.y1 + 1 < least)
        is_padding = tirx.any(x + 1 > image_width / stride, y + 1 > image_height / stride)
        margin = select(is_small, least * 0.5, 0)
        score = cast(read_cell(cls_prob, "NCHW", b, cell, count + a), wide)
        grown = Box(box.x1 - margin, box.y1 - margin, box.x2 + margin, box.y2 + margin)
        return grown, select(tirx.any(is_small, is_padding), _FILTERED, score)

    boxes = te.compute((batch, n, 4), lambda b, i, k: pick(k, decode(b, i)[0]), "boxes")
    scores = te.compute((batch, n), lambda b, i: decode(b, i)[1], "scores", tag=STORED)
    no_threshold = cast(float("nan"), wide)
    kept, kept_count = schedule(Suppress(boxes, scores, no_threshold, overlap, tirx.min(post, first), first=first))
    return schedule(RepeatKept(boxes, scores, kept, kept_count, post))


def _shift_corners(anchor: Box, *deltas: Expr) -> Box:
    return Box(*(corner + delta for corner, delta in zip(anchor, deltas, strict=True)))


def _shift_and_scale(anchor: Box, dx: Expr, dy: Expr, dw: Expr, dh: Expr) -> Box:
    width, height = anchor.x2 - anchor.x1 + 1, anchor.y2 - anchor.y1 + 1
    cx, cy = dx * width + (anchor.x1 + (width - 1) * 0.5), dy * height + (anchor.y1 + (height - 1) * 0.5)
    return Box.around(cx, cy, tirx.exp(dw) * width - 1, tirx.exp(dh) * height - 1)
