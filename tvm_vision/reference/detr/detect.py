"""Detections from the queries of a DETR."""

from typing import Any

import numpy as np

from tvm_vision.results import Detections

from ..boxes.iou import to_corners
from ..precision import widened
from ..registry import register


@register
def detr_detect(
    logits: np.ndarray,
    boxes: np.ndarray,
    image_wh: Any,
    *,
    activation: str = "sigmoid",
    score_threshold: float | None = 0.25,
    max_output: int = 300,
    classes: Any = None,
) -> Detections:
    logits, boxes = widened(logits, boxes)
    sizes = np.broadcast_to(np.asarray(image_wh, boxes.dtype), (len(boxes), 2))
    corners = to_corners(boxes, "cxcywh") * np.tile(sizes, 2)[:, None]
    shape = len(logits), max_output
    found = Detections(
        np.zeros((*shape, 4), boxes.dtype),
        np.zeros(shape, boxes.dtype),
        np.full(shape, -1, "int32"),
        np.full(shape, -1, "int32"),
        np.zeros(len(logits), "int32"),
    )
    for b, scores in enumerate(_scores(logits, activation)):
        is_kept = ~np.isnan(scores) if score_threshold is None else scores > score_threshold
        is_kept &= True if classes is None else np.isin(np.arange(scores.shape[1]), classes)
        best = np.argsort(-scores[is_kept], kind="stable")[:max_output]
        queries, labels = np.argwhere(is_kept)[best].T
        found.count[b] = len(best)
        for field, values in zip(found, (corners[b, queries], scores[queries, labels], labels, queries), strict=False):
            field[b, : len(best)] = values
    return found


def _scores(logits: np.ndarray, activation: str) -> np.ndarray:
    """[B, Q, classes], with NaN where a query does not compete in a class."""
    with np.errstate(over="ignore", invalid="ignore"):
        if activation == "sigmoid":
            return 1 / (1 + np.exp(-logits))
        terms = np.exp(logits - logits.max(-1, keepdims=True))
        scores = (terms / terms.sum(-1, keepdims=True))[..., :-1]
    return np.where(np.arange(scores.shape[2]) == scores.argmax(-1)[..., None], scores, np.nan)
