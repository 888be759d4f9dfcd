"""Soft-NMS."""

import math

import numpy as np

from tvm_vision.results import Rescored

from ..boxes.iou import iou, to_corners
from ..precision import widened
from ..registry import register


@register
def soft_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    *,
    idxs: np.ndarray | None = None,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    score_threshold: float = 0.001,
    max_output: int | None = None,
    box_format: str = "xyxy",
) -> Rescored:
    boxes, scores = widened(boxes, scores)
    boxes = to_corners(boxes, box_format)
    number = scores.dtype.type
    remaining = np.arange(len(scores))
    selected = list[int]()
    while len(passing := remaining[scores[remaining] > number(score_threshold)]) and len(selected) != max_output:
        selected.append(best := passing[scores[passing].argmax()])
        remaining = remaining[remaining != best]
        others = remaining if idxs is None else remaining[idxs[remaining] == idxs[best]]
        overlap = iou(boxes[others], boxes[best], 0)
        with np.errstate(all="ignore"):
            if method == "gaussian":
                scores[others] *= _decay(overlap * overlap / number(sigma))
            else:
                scores[others] *= np.where(overlap > number(iou_threshold), 1 - overlap, 1)
    return Rescored(scores[selected], np.array(selected, "int64"))


def _decay(x: np.ndarray) -> np.ndarray:
    """`exp(-x)`, rounded as the operator rounds it. Among thousands of scores, the last bit affects the order."""
    terms, most = (14, 708) if x.dtype == "float64" else (8, 87)
    halvings = np.floor(np.minimum(x, most) * (1 / math.log(2)) + 0.5)
    rest = (halvings * (355 / 512) - x) + halvings * (math.log(2) - 355 / 512)
    series = np.array([1 / math.factorial(k) for k in range(terms)], x.dtype)
    return np.where(x < most, np.ldexp(np.polyval(series[::-1], rest), -halvings.astype("int32")), 0)
