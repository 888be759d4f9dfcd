"""Faster R-CNN's proposal layer."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vision.results import Proposals
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import call
from ..kinds import Array, Constant
from ..registry import operator


@operator
def proposal(
    cls_prob: Array,
    bbox_pred: Array,
    im_info: Constant,
    *,
    scales: Sequence[float] = (4, 8, 16, 32),
    ratios: Sequence[float] = (0.5, 1, 2),
    feature_stride: int = 16,
    threshold: float = 0.7,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    rpn_min_size: float = 16,
    iou_loss: bool = False,
) -> Proposals:
    """Regions of interest from a region proposal network, equal to those of MXNet's MultiProposal.

    Each cell of the H x W feature map has A = len(ratios) x len(scales) anchors, ordered by ratio and then by scale.

    Args:
        cls_prob: Floats [B, 2A, H, W]. The last A channels are the anchors' object scores.
        bbox_pred: [B, 4A, H, W], of the same type: dx, dy, dw, dh for each anchor.
        im_info: [B, 3]: each image's height and width in input pixels, and the scale that it was resized by.
        scales: The anchors' sizes, in multiples of `feature_stride`.
        ratios: The anchors' heights over their widths.
        feature_stride: The input pixels from one cell to the next.
        threshold: A kept box suppresses another when their IoU is `>` this.
        rpn_pre_nms_top_n: How many of each image's best boxes go into NMS. 0 or -1 means all.
        rpn_post_nms_top_n: How many rows each image has in the results.
        rpn_min_size: A box with a side below this times the image's scale gets the score -1.
        iou_loss: Whether `bbox_pred` moves an anchor's corners, in place of its center and size.

    Returns:
        Each image's proposals, best first.
    """
    place = place_of(cls_prob, "cls_prob")
    cls_prob, dtype = checks.tensor(place, "cls_prob", cls_prob, checks.FLOATS)
    bbox_pred, _ = checks.tensor(place, "bbox_pred", bbox_pred, (dtype,))
    compute_dtype = checks.compute_type(dtype)
    stride = int(checks.integer("feature_stride", feature_stride, 1))
    im_info, info_dtype = checks.constant(place, "im_info", im_info, compute_dtype)
    scales = _positive("scales", scales)
    ratios = _positive("ratios", ratios)
    for name, shape, values in (("cls_prob", cls_prob.shape, 2), ("bbox_pred", bbox_pred.shape, 4)):
        if len(shape) != 4 or checks.differ(shape[1], channels := values * len(scales) * len(ratios)):
            checks.check_shape(name, shape, ("B", f"{values}A", "H", "W"))
            needed = f"{values} x {len(scales)} scales x {len(ratios)} ratios = {channels}"
            raise ValueError(f"{name}: expected {needed} channels, got {shape[1]}")
    takes_all = not checks.is_symbol(rpn_pre_nms_top_n) and rpn_pre_nms_top_n in (-1, 0)
    fields = call(
        place,
        "proposal",
        cls_prob,
        bbox_pred,
        im_info,
        base_anchors(scales, ratios, stride, compute_dtype),
        float(stride),
        checks.real("threshold", threshold, 0),
        checks.limit("rpn_pre_nms_top_n", None if takes_all else rpn_pre_nms_top_n),
        checks.integer("rpn_post_nms_top_n", rpn_post_nms_top_n),
        checks.real("rpn_min_size", rpn_min_size),
        dtype=dtype,
        info_dtype=info_dtype,
        iou_loss=checks.flag("iou_loss", iou_loss),
    )
    return Proposals(*fields)


@functools.lru_cache(maxsize=64)
def base_anchors(scales: tuple[float, ...], ratios: tuple[float, ...], stride: int, dtype: str) -> np.ndarray:
    """The corners [A, 4] of the first cell's anchors. Sizes are rounded in float32, as MXNet rounds them."""
    anchors = []
    for ratio in map(np.float32, ratios):
        width = math.floor(math.sqrt(math.floor(np.float32(stride * stride) / ratio)) + 0.5)
        height = math.floor(width * ratio + 0.5)
        for scale in scales:
            half_size = np.array([width * scale - 1, height * scale - 1]) / 2
            anchors.append((stride - 1) / 2 + np.concatenate([-half_size, half_size]))
    return np.array(anchors, dtype)


def _positive(name: str, values: Any) -> tuple[float, ...]:
    numbers = checks.host_array(name, values, "float64").ravel().tolist()
    if not numbers or not (min(numbers) > 0 and sum(numbers) < math.inf):
        raise ValueError(f"{name}: expected one or more positive numbers, got {values!r}")
    return tuple(numbers)
