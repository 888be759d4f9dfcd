"""Greedy non-maximum suppression."""

from typing import Any

import numpy as np

from tvm_vision.results import Detections

from ..boxes.iou import iou, to_corners
from ..precision import widened
from ..registry import register


def only_best(scores: np.ndarray) -> np.ndarray:
    """NaN in all but each box's best class."""
    best = np.argsort(-scores, axis=-1, kind="stable")[..., :1]
    return np.where(np.arange(scores.shape[-1]) == best, scores, np.nan)


@register
def nms(boxes: np.ndarray, scores: np.ndarray, iou_threshold: float, **options: Any) -> np.ndarray:
    return batched_nms(boxes, scores, np.zeros(len(boxes)), iou_threshold, **options)


@register
def batched_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    idxs: np.ndarray,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_output: int | None = None,
    box_format: str = "xyxy",
    offset: int = 0,
) -> np.ndarray:
    boxes, scores = widened(boxes, scores)
    boxes = to_corners(boxes, box_format)
    number = scores.dtype.type
    (remaining,) = np.nonzero(~np.isnan(scores) if score_threshold is None else scores > number(score_threshold))
    remaining = remaining[np.argsort(-scores[remaining], kind="stable")]
    kept: list[int] = []
    while len(remaining) and len(kept) != max_output:
        best = remaining[0]
        remaining = remaining[1:]
        kept.append(best)
        is_suppressed = (iou(boxes[remaining], boxes[best], offset) > number(iou_threshold)) & (
            idxs[remaining] == idxs[best]
        )
        remaining = remaining[~is_suppressed]
    return np.array(kept, "int64")


@register
def multiclass_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_per_class: int | None = None,
    max_output: int = 300,
    class_agnostic: bool = False,
    multi_label: bool = True,
    box_format: str = "xyxy",
    offset: int = 0,
) -> Detections:
    given, scores = widened(boxes, scores)
    boxes = to_corners(given, box_format)
    shape = len(boxes), max_output
    form = {"box_format": box_format, "offset": offset}
    result = Detections(
        np.zeros((*shape, boxes.shape[-1]), boxes.dtype),
        np.zeros(shape, boxes.dtype),
        np.full(shape, -1, "int32"),
        np.full(shape, -1, "int32"),
        np.zeros(len(boxes), "int32"),
    )
    scores = scores if multi_label else only_best(scores)
    limit = max_output if max_per_class is None else min(max_per_class, max_output)
    for b, table in enumerate(scores):
        labels = [np.full(len(table), c) for c in range(table.shape[1])]
        if class_agnostic and labels:
            labels = [np.argsort(-table, axis=1, kind="stable")[:, 0]]
        found = []
        for label in labels:
            column = table[np.arange(len(table)), label]
            class_boxes = given[b] if given.ndim == 3 else given[b, np.arange(len(table)), label]
            kept = nms(class_boxes, column, iou_threshold, score_threshold=score_threshold, max_output=limit, **form)
            found += [(-column[n], n, label[n]) for n in kept]
        for row, (_, n, c) in enumerate(sorted(found)[:max_output]):
            result.boxes[b, row] = boxes[b, n] if boxes.ndim == 3 else boxes[b, n, c]
            result.scores[b, row] = table[n, c]
            result.classes[b, row] = c
            result.indices[b, row] = n
            result.count[b] += 1
    return result
