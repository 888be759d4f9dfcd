"""Task-aligned assignment on whole tables of targets by anchors."""

import numpy as np

from tvm_vision.results import Assignment

from ..precision import widened
from ..registry import register


@register
@np.errstate(all="ignore")
def task_aligned_assign(
    scores: np.ndarray,
    boxes: np.ndarray,
    points: np.ndarray,
    labels: np.ndarray,
    targets: np.ndarray,
    valid: np.ndarray,
    *,
    top_k: int = 10,
    top_k2: int | None = None,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_size: float = 16.0,
) -> Assignment:
    scores, boxes, points, targets = widened(scores, boxes, points, targets)
    batch, n, classes = scores.shape
    labels, valid = (array.reshape(targets.shape[:2]) for array in (labels, valid))
    valid = (valid != 0) & (labels >= 0) & (labels < classes)
    labels = np.where(valid, labels, 0).astype("int64")
    found = Assignment(
        np.full((batch, n), classes, "int64"),
        np.zeros_like(boxes),
        np.zeros_like(scores),
        np.zeros((batch, n), bool),
        np.zeros((batch, n), "int64"),
    )
    for b in range(batch if targets.shape[1] else 0):
        is_inside = _contains(targets[b], points, min_size) & valid[b, :, None]
        overlap = np.where(is_inside, np.fmax(_complete_iou(targets[b, :, None], boxes[b]), 0), 0)
        metric = np.where(is_inside, np.fmax(scores[b].T[labels[b]] ** alpha * overlap**beta, 0), 0)
        is_picked = _best(metric, top_k) & is_inside
        most_overlapped = np.where(is_inside, overlap, -1).argmax(0) == np.arange(len(metric))[:, None]
        is_picked = np.where(is_picked.sum(0) > 1, most_overlapped, is_picked)
        if top_k2 not in (None, top_k):
            is_picked &= _best(np.where(is_picked, metric, 0), top_k2)
        metric, overlap = (np.where(is_picked, table, 0) for table in (metric, overlap))
        peak_metric, peak_overlap = (table.max(1, keepdims=True, initial=0) for table in (metric, overlap))
        found.foreground[b] = is_picked.any(0)
        found.indices[b] = is_picked.argmax(0)
        found.labels[b] = labels[b, found.indices[b]]
        found.boxes[b] = targets[b, found.indices[b]]
        found.scores[b, np.arange(n), found.labels[b]] = (metric * peak_overlap / (peak_metric + 1e-9)).max(0)
    return found


def _contains(targets: np.ndarray, points: np.ndarray, min_size: float) -> np.ndarray:
    """[G, N]."""
    low, high = np.split(targets[:, None], 2, -1)
    center = (low + high) / 2
    half = np.maximum(high - low, min_size) / 2
    return (np.minimum(points - (center - half), (center + half) - points) > 1e-9).all(-1)


def _complete_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    epsilon = 1e-7
    (a_low, a_high), (b_low, b_high) = np.split(a, 2, -1), np.split(b, 2, -1)
    a_size, b_size = (size + np.array([0, epsilon], size.dtype) for size in (a_high - a_low, b_high - b_low))
    common = np.maximum(np.minimum(a_high, b_high) - np.maximum(a_low, b_low), 0).prod(-1)
    iou = common / (a_size.prod(-1) + b_size.prod(-1) - common + epsilon)
    diagonal = np.square(np.maximum(a_high, b_high) - np.minimum(a_low, b_low)).sum(-1) + epsilon
    distance = np.square(b_low + b_high - a_low - a_high).sum(-1) / 4
    a_angle, b_angle = (np.arctan(size[..., 0] / size[..., 1]) for size in (a_size, b_size))
    aspect = 4 / np.pi**2 * np.square(b_angle - a_angle)
    return iou - (distance / diagonal + aspect * (aspect / (1 - iou + aspect + epsilon)))


def _best(table: np.ndarray, count: int) -> np.ndarray:
    """Whether each value is among the highest of its row."""
    is_best = np.zeros(table.shape, bool)
    np.put_along_axis(is_best, np.argsort(-table, axis=1, kind="stable")[:, :count], True, 1)
    return is_best
