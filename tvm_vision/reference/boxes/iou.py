"""Bounding box formats, and the IoU."""

import numpy as np

from ..precision import widened
from ..registry import register
from .rotated import rotated_iou


def to_corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    point = boxes[..., :2]
    size = boxes[..., 2:]
    if box_format in ("xyxy", "cxcywhr"):
        return boxes
    return np.concatenate([point, point + size] if box_format == "xywh" else [point - size / 2, point + size / 2], -1)


def iou(a: np.ndarray, b: np.ndarray, offset: int) -> np.ndarray:
    """Of corners [..., 4] or rotated boxes [..., 5], which are broadcast."""

    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.maximum(high - low + offset, 0).prod(-1)

    with np.errstate(all="ignore"):
        if a.shape[-1] == 5:
            ratio = rotated_iou(a, b, offset)
        else:
            common = area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
            ratio = common / (area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - common)
    return np.where(ratio > 0, ratio, 0)


@register
def box_iou(boxes1: np.ndarray, boxes2: np.ndarray, *, box_format: str = "xyxy", offset: int = 0) -> np.ndarray:
    rows, columns = (to_corners(boxes, box_format) for boxes in widened(boxes1, boxes2))
    return iou(rows[:, None], columns[None], offset)
