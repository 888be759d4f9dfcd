"""YOLO decoding, in float64 until the result is rounded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from tvm_vision.results import Detections

from ..boxes.iou import to_corners
from ..images.letterbox import unletterbox
from ..nms.suppression import multiclass_nms, only_best
from ..precision import widened
from ..registry import register


@register
def region(
    x: np.ndarray,
    anchors: Any,
    *,
    activation: str = "sigmoid",
    object_threshold: float = 0.0,
    class_threshold: float = 0.0,
    scale_xy: float = 1.0,
    layout: str = "NCHW",
) -> np.ndarray:
    logits, cells, grid = _boxes_of(x if layout == "NCHW" else x.transpose(0, 3, 1, 2), len(anchors))
    center = cells + expit(logits[..., :2]) * scale_xy - (scale_xy - 1) / 2
    size = np.exp(logits[..., 2:4]) * np.asarray(anchors)
    objectness = expit(logits[..., 4:5])
    scores = np.where(objectness < object_threshold, 0, objectness) * _probabilities(logits[..., 5:], activation)
    rows = np.concatenate([center / grid, size / grid, objectness, np.where(scores <= class_threshold, 0, scores)], -1)
    return _rows(rows).astype(x.dtype)


@register
def yolo_detect(
    heads: Sequence[np.ndarray],
    anchors: Sequence[Any],
    input_wh: Sequence[int],
    *,
    activation: str = "sigmoid",
    scale_xy: Any = None,
    decode: str = "darknet",
    score_mode: str = "product",
    activated: bool = False,
    letterbox: str = "darknet",
    num_classes: int | None = None,
    **options: Any,
) -> Detections:
    squash = (lambda values: values) if activated else expit
    tables = []
    scale_xy = {"darknet": 1, "v5": 2}[decode] if scale_xy is None else scale_xy
    for head, sizes, scale in zip(heads, anchors, np.broadcast_to(scale_xy, len(heads)), strict=True):
        logits, cells, grid = _boxes_of(head, len(sizes))
        center = (cells + squash(logits[..., :2]) * scale - (scale - 1) / 2) * input_wh / grid
        growth = (2 * squash(logits[..., 2:4])) ** 2 if decode == "v5" else np.exp(logits[..., 2:4])
        objectness = squash(logits[..., 4:5])
        classes = logits[..., 5:][..., :num_classes]
        classes = classes if activated else _probabilities(classes, activation)
        scores = {"product": objectness * classes, "class": classes, "objectness": objectness}[score_mode]
        tables.append(_rows(np.concatenate([center, growth * np.asarray(sizes), scores], -1)))
    return _detect(np.concatenate(tables, 1), heads[0], input_wh, letterbox, **options)


@register
def yolox_detect(
    output: np.ndarray,
    input_wh: Sequence[int],
    *,
    strides: Sequence[int] | None = (8, 16, 32),
    letterbox: str | None = None,
    multi_label: bool = False,
    **options: Any,
) -> Detections:
    center, size, objectness, classes = np.split(output.astype("float64"), [2, 4, 5], -1)
    if strides:
        width, height = input_wh
        cells = np.array([(x, y, s) for s in strides for y in range(0, height, s) for x in range(0, width, s)])
        center, size = center * cells[:, 2:] + cells[:, :2], np.exp(size) * cells[:, 2:]
    if letterbox is None and options.get("image_wh") is not None:
        raise TypeError("letterbox: it has to be given with image_wh")
    table = np.concatenate([center, size, objectness * classes], -1)
    return _detect(table, output, input_wh, letterbox or "top_left", multi_label=multi_label, **options)


@register
def yolov8_detect(
    output: np.ndarray,
    input_wh: Sequence[int],
    *,
    letterbox: str = "ultralytics",
    multi_label: bool = False,
    **options: Any,
) -> Detections:
    return _detect(output.transpose(0, 2, 1), output, input_wh, letterbox, multi_label=multi_label, **options)


def suppressed(
    boxes: np.ndarray,
    scores: np.ndarray,
    *,
    score_threshold: float | None = 0.25,
    iou_threshold: float = 0.45,
    class_agnostic: bool = False,
    multi_label: bool = True,
    classes: Any = None,
    **options: Any,
) -> Detections:
    scores = only_best(scores) if class_agnostic or not multi_label else scores
    if classes is not None:
        scores = np.where(np.isin(np.arange(scores.shape[-1]), classes), scores, np.nan)
    return multiclass_nms(
        boxes, scores, iou_threshold, score_threshold=score_threshold, class_agnostic=class_agnostic, **options
    )


def _boxes_of(head: np.ndarray, anchors: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An NCHW head as [B, H, W, A, 5+C], each cell's (x, y) to match, and the grid's (width, height)."""
    batch, channels, height, width = head.shape
    logits = head.astype("float64").reshape(batch, anchors, channels // anchors, height, width).transpose(0, 3, 4, 1, 2)
    cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)[:, :, None]
    return logits, cells, np.array([width, height])


def _rows(boxes: np.ndarray) -> np.ndarray:
    batch, height, width, anchors, channels = boxes.shape
    return boxes.reshape(batch, height * width * anchors, channels)


def _probabilities(logits: np.ndarray, activation: str) -> np.ndarray:
    return softmax(logits, -1) if activation == "softmax" and logits.size else expit(logits)


def _detect(
    table: np.ndarray,
    given: np.ndarray,
    input_wh: Sequence[int],
    letterbox: str,
    *,
    image_wh: Any = None,
    clip: bool = True,
    num_classes: int | None = None,
    **options: Any,
) -> Detections:
    """From rows of cx, cy, w, h in input pixels and class scores, computed in the type that suits `given`."""
    table = table.astype(widened(given)[0].dtype)
    found = suppressed(to_corners(table[..., :4], "cxcywh"), table[..., 4:][..., :num_classes], **options)
    image_wh = input_wh if image_wh is None else image_wh
    return found._replace(boxes=unletterbox(found.boxes, input_wh, image_wh, clip=clip, letterbox=letterbox))
