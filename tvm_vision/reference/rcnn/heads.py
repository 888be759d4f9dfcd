"""Post-processing of two-stage and dense detectors. Every anchor is decoded, and excluded scores become NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vision.results import Detections, Proposals

from ..nms.suppression import batched_nms, multiclass_nms
from ..precision import widened
from ..registry import register


@register
def decode_boxes(
    deltas: np.ndarray, anchors: np.ndarray, *, weights: Sequence[float] = (1, 1, 1, 1), image_wh: Any = None
) -> np.ndarray:
    deltas, anchors = widened(deltas, anchors)
    steps = deltas / np.array(weights, deltas.dtype)
    size = anchors[..., 2:] - anchors[..., :2]
    with np.errstate(all="ignore"):
        center = steps[..., :2] * size + (anchors[..., :2] + size / 2)
        extent = np.exp(np.minimum(steps[..., 2:], deltas.dtype.type(np.log(62.5)))) * size / 2
        boxes = np.concatenate([center - extent, center + extent], -1)
    return boxes if image_wh is None else _clipped(boxes, image_wh)


@register
def fpn_proposal(
    logits: Sequence[np.ndarray],
    deltas: Sequence[np.ndarray],
    anchors: np.ndarray,
    image_wh: Any,
    *,
    weights: Sequence[float] = (1, 1, 1, 1),
    score_threshold: float = 0.0,
    iou_threshold: float = 0.7,
    min_size: float = 0.001,
    top_k: int | None = 1000,
    max_output: int = 1000,
) -> Proposals:
    logits = widened(*logits)
    parts = []
    start = 0
    for level, (x, steps) in enumerate(zip(logits, deltas, strict=True)):
        batch, count, height, width = x.shape
        n = count * height * width
        level_anchors = anchors[start : start + n].reshape(height * width, count, 4).swapaxes(0, 1).reshape(n, 4)
        steps = steps.reshape(batch, count, 4, height * width).swapaxes(2, 3).reshape(batch, n, 4)
        decoded = decode_boxes(steps, level_anchors.astype(x.dtype), weights=weights, image_wh=image_wh)
        parts.append((decoded, _only_top(x.reshape(batch, n), top_k), np.full((batch, n), level)))
        start += n
    boxes, sort_scores, levels = (np.concatenate(part, 1) for part in zip(*parts, strict=True))
    scores = _sigmoid(sort_scores)
    sort_scores = np.where(_is_at_least(boxes, min_size) & (scores >= score_threshold), sort_scores, np.nan)
    rois = np.zeros((batch, max_output, 5), boxes.dtype)
    kept_scores = np.zeros((batch, max_output), boxes.dtype)
    counts = np.zeros(batch, "int32")
    for b in range(batch):
        kept = batched_nms(boxes[b], sort_scores[b], levels[b], iou_threshold, max_output=max_output)
        rois[b, :, 0] = b
        counts[b] = len(kept)
        if len(kept):
            rows = np.resize(kept, max_output)
            rois[b, :, 1:] = boxes[b, rows]
            kept_scores[b] = scores[b, rows]
    return Proposals(rois.reshape(-1, 5), kept_scores.ravel(), counts)


@register
def rcnn_detect(
    logits: np.ndarray,
    deltas: np.ndarray,
    proposals: np.ndarray,
    image_wh: Any,
    count: Any = None,
    *,
    weights: Sequence[float] = (10, 10, 5, 5),
    score_threshold: float | None = 0.05,
    iou_threshold: float = 0.5,
    min_size: float = 0.01,
    max_output: int = 100,
) -> Detections:
    shape = *proposals.shape[:2], logits.shape[1]
    scores = _foreground(widened(logits)[0].reshape(shape))
    anchors = proposals[:, :, None].astype(scores.dtype)
    boxes = decode_boxes(deltas.reshape(*shape, 4), anchors, weights=weights, image_wh=image_wh)
    scores[~_is_at_least(boxes, min_size)] = np.nan
    if count is not None:
        scores[np.arange(shape[1]) >= np.reshape(count, (-1, 1))] = np.nan
    return multiclass_nms(boxes, scores, iou_threshold, score_threshold=score_threshold, max_output=max_output)


@register
def dense_detect(
    logits: np.ndarray,
    deltas: np.ndarray,
    anchors: np.ndarray,
    image_wh: Any,
    centerness: np.ndarray | None = None,
    *,
    level_sizes: Sequence[int] | None = None,
    activation: str = "sigmoid",
    coding: str = "deltas",
    weights: Sequence[float] = (1, 1, 1, 1),
    score_threshold: float | None = 0.05,
    iou_threshold: float = 0.5,
    top_k: int | None = 1000,
    max_output: int = 300,
) -> Detections:
    logits, deltas = widened(logits, deltas)
    anchors = anchors.astype(logits.dtype)
    batch, n, classes = logits.shape
    if coding == "deltas":
        boxes = decode_boxes(deltas, anchors, weights=weights)
    else:
        extent = deltas / np.array(weights, deltas.dtype) * np.tile(anchors[:, 2:] - anchors[:, :2], 2)
        center = (anchors[:, :2] + anchors[:, 2:]) / 2
        boxes = np.concatenate([center - extent[..., :2], center + extent[..., 2:]], -1)
    if activation == "softmax":
        scores = sort_scores = _only_top(_foreground(logits), top_k)
    else:
        scores = _sigmoid(logits)
        sort_scores = logits
        if centerness is not None:
            scores = sort_scores = np.sqrt(scores * _sigmoid(centerness.astype(logits.dtype)))
        levels = np.split(sort_scores.reshape(batch, n * classes), np.cumsum(level_sizes or [n])[:-1] * classes, 1)
        sort_scores = np.concatenate([_only_top(level, top_k) for level in levels], 1).reshape(logits.shape)
    if score_threshold is not None:
        sort_scores = np.where(scores > score_threshold, sort_scores, np.nan)
    found = multiclass_nms(_clipped(boxes, image_wh), sort_scores, iou_threshold, max_output=max_output)
    images, rows = np.nonzero(found.indices >= 0)
    found.scores[images, rows] = scores[images, found.indices[images, rows], found.classes[images, rows]]
    return found


@register
def heatmap_keypoints(heatmaps: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    heatmaps, boxes = widened(heatmaps, boxes)
    result = np.zeros((*heatmaps.shape[:2], 3), boxes.dtype)
    with np.errstate(all="ignore"):
        for maps, box, points in zip(heatmaps, boxes, result, strict=True):
            size = np.fmax(box[2:] - box[:2], 1)
            pixels = np.ceil(np.minimum(size, 4096))
            for heatmap, point in zip(maps, points, strict=True):
                upsampled = _cubic(_cubic(heatmap, pixels[0]).T, pixels[1]).T
                y, x = np.unravel_index(upsampled.argmax(), upsampled.shape)
                point[:] = *(np.array([x + 0.5, y + 0.5], box.dtype) * (size / pixels) + box[:2]), upsampled[y, x]
    return result


def _cubic(rows: np.ndarray, pixels: np.floating) -> np.ndarray:
    """Each row, resized by Keys's cubic convolution with a = -0.75."""
    length = rows.shape[1]
    source = length / pixels * (np.arange(pixels, dtype=rows.dtype) + 0.5) - 0.5
    t = source - np.floor(source)
    total = 0
    for step, d in zip(range(-1, 3), (t + 1, t, 1 - t, 1 - t + 1), strict=True):
        weight = (1.25 * d - 2.25) * d * d + 1 if step in (0, 1) else ((-0.75 * d + 3.75) * d - 6) * d + 3
        total = total + rows[:, (np.floor(source).astype(int) + step).clip(0, length - 1)] * weight
    return np.asarray(total)


def _clipped(boxes: np.ndarray, image_wh: Any) -> np.ndarray:
    sizes = np.tile(np.reshape(image_wh, (-1, 2)), 2).astype(boxes.dtype)
    return boxes.clip(0, sizes.reshape(-1, *[1] * (boxes.ndim - 2), 4)).reshape(boxes.shape)


def _is_at_least(boxes: np.ndarray, side: float) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2] >= side).all(-1)


def _only_top(scores: np.ndarray, k: int | None) -> np.ndarray:
    """NaN in all but the best k along axis 1."""
    result = scores.copy()
    np.put_along_axis(
        result, np.argsort(-scores, 1, kind="stable")[:, scores.shape[1] if k is None else k :], np.nan, 1
    )
    return result


def _sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _foreground(logits: np.ndarray) -> np.ndarray:
    """The softmax, with NaN in class 0."""
    with np.errstate(invalid="ignore"):
        terms = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf))
        scores = terms / terms.sum(-1, keepdims=True)
    scores[..., :1] = np.nan
    return scores
