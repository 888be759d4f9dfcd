"""Masks, poses, rotated boxes and NMS-free detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vision.results import Detections, Poses, Segments

from ..boxes.iou import to_corners
from ..images.letterbox import to_image
from ..precision import widened
from ..registry import register
from .detect import suppressed
from .masks import inside, upsampled, weighted_sums


@register
def yolov10_detect(output: np.ndarray, input_wh: Sequence[int], **options: Any) -> Detections:
    return _axis_aligned(output, 0, input_wh, nms_free=True, **options)[0]


@register
def yolov8_segment(
    output: np.ndarray,
    prototypes: np.ndarray,
    input_wh: Sequence[int],
    *,
    image_wh: Sequence[int] | None = None,
    letterbox: str = "ultralytics",
    max_output: int = 100,
    **options: Any,
) -> Segments:
    size = input_wh if image_wh is None else image_wh
    options |= {"image_wh": image_wh, "letterbox": letterbox, "max_output": max_output}
    found, coefficients = _axis_aligned(output, prototypes.shape[1], input_wh, **options)
    masks = np.zeros((*found.scores.shape, *size[::-1]), bool)
    for b, count in enumerate(found.count):
        logits = weighted_sums(coefficients[b, :count], widened(prototypes[b])[0])
        masks[b, :count] = (upsampled(logits, input_wh, size, letterbox) > 0) & inside(found.boxes[b, :count], size)
    return Segments(*found, masks)


@register
def yolov8_pose(
    output: np.ndarray, input_wh: Sequence[int], *, keypoint_shape: Sequence[int] = (17, 3), **options: Any
) -> Poses:
    found, extras = _axis_aligned(output, keypoint_shape[0] * keypoint_shape[1], input_wh, **options)
    keypoints = extras.reshape(*found.scores.shape, *keypoint_shape)
    placement_options = {key: options[key] for key in ("image_wh", "clip", "letterbox") if key in options}
    keypoints[..., :2] = _moved(keypoints[..., :2], input_wh, **placement_options)
    keypoints[found.indices < 0] = 0
    return Poses(*found, keypoints)


@register
def yolov8_obb(
    output: np.ndarray, input_wh: Sequence[int], *, image_wh: Any = None, letterbox: str = "ultralytics", **options: Any
) -> Detections:
    found, _ = _chosen(output, 1, "cxcywhr", **options)
    centers, sizes = (found.boxes[..., i : i + 2].astype("float64") for i in (0, 2))
    near, far = (_moved(point, input_wh, image_wh, False, letterbox) for point in (centers, centers + sizes))
    found.boxes[..., :2], found.boxes[..., 2:4] = near, far - near
    found.boxes[found.indices < 0] = 0
    return found


def _moved(
    points: np.ndarray, input_wh: Sequence[int], image_wh: Any = None, clip: bool = True, letterbox: str = "ultralytics"
) -> np.ndarray:
    return to_image(points, input_wh, input_wh if image_wh is None else image_wh, clip, letterbox)


def _axis_aligned(
    output: np.ndarray,
    extras: int,
    input_wh: Sequence[int],
    *,
    image_wh: Any = None,
    clip: bool = True,
    letterbox: str = "ultralytics",
    **options: Any,
) -> tuple[Detections, np.ndarray]:
    found, numbers = _chosen(output, extras, "xyxy", **options)
    boxes = _moved(found.boxes, input_wh, image_wh, clip, letterbox)
    boxes[found.indices < 0] = 0
    return found._replace(boxes=boxes), numbers


def _chosen(
    output: np.ndarray, extras: int, box_format: str, *, nms_free: bool = False, **options: Any
) -> tuple[Detections, np.ndarray]:
    """Detections in input pixels, and the last `extras` numbers of each."""
    rows = widened(output if nms_free else output.transpose(0, 2, 1))[0]
    boxes, scores, numbers = np.split(rows, [4, rows.shape[2] - extras], -1)
    if box_format == "cxcywhr":
        boxes = np.concatenate([boxes, numbers * (-180 / np.pi)], -1)
    elif not nms_free:
        boxes = to_corners(boxes, "cxcywh")
    if nms_free:
        found = _best_rows(boxes, scores[..., 0], scores[..., 1].astype("int32"), **options)
    else:
        found = suppressed(boxes, scores, box_format=box_format, **{"multi_label": False} | options)
    return found, _rows_at(numbers, found.indices, 0)


def _best_rows(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    *,
    score_threshold: float | None = 0.25,
    max_output: int = 300,
    classes: Any = None,
    **unused: Any,
) -> Detections:
    is_kept = ~np.isnan(scores) if score_threshold is None else scores > score_threshold
    is_kept &= True if classes is None else np.isin(labels, classes)
    indices = np.full((len(boxes), max_output), -1, "int32")
    for b, order in enumerate(np.argsort(-scores, kind="stable")):
        kept = order[is_kept[b, order]][:max_output]
        indices[b, : len(kept)] = kept
    fields = _rows_at(boxes, indices, 0), _rows_at(scores, indices, 0), _rows_at(labels, indices, -1)
    return Detections(*fields, indices, (indices >= 0).sum(1, "int32"))


def _rows_at(values: np.ndarray, indices: np.ndarray, padding: int) -> np.ndarray:
    """Each image's rows by index, where -1 gives `padding`."""
    last = np.full((len(values), 1, *values.shape[2:]), padding, values.dtype)
    return np.concatenate([values, last], 1)[np.arange(len(values))[:, None], indices]
