"""Anchor matching on the whole table of IoUs, and box encoding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..boxes.iou import box_iou
from ..precision import widened
from ..registry import register


@register
def match_boxes(
    anchors: np.ndarray, targets: np.ndarray, count: Any, high: float, low: float, *, allow_low_quality: bool = False
) -> np.ndarray:
    anchors = np.broadcast_to(anchors, (len(targets), *anchors.shape[-2:]))
    matches = np.full(anchors.shape[:2], -1, "int64")
    for b in np.flatnonzero(np.minimum(count, targets.shape[1]) > 0):
        table = box_iou(targets[b, : count[b]], anchors[b])
        best = table.max(0)
        is_matched = best >= best.dtype.type(high)
        if allow_low_quality:
            is_matched |= (table == table.max(1, keepdims=True, initial=0)).any(0)
        matches[b] = np.select([is_matched, best >= best.dtype.type(low)], [table.argmax(0), -2], -1)
    return matches


@register
@np.errstate(all="ignore")
def encode_boxes(boxes: np.ndarray, anchors: np.ndarray, *, weights: Sequence[float] = (1, 1, 1, 1)) -> np.ndarray:
    boxes, anchors = widened(boxes, anchors)
    size, anchor_size = (own[..., 2:] - own[..., :2] for own in (boxes, anchors))
    shift = (boxes[..., :2] + size / 2) - (anchors[..., :2] + anchor_size / 2)
    return np.concatenate([shift / anchor_size, np.log(size / anchor_size)], -1) * np.array(weights, boxes.dtype)
