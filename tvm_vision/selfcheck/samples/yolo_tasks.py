"""Sample calls for masks, poses, rotated boxes and NMS-free models."""

import numpy as np

from . import Sample, clustered_boxes, register, yolov8_output


@register
def prototype_masks(rng: np.random.Generator) -> Sample:
    boxes = clustered_boxes(rng, 9, 3)
    return Sample((rng.standard_normal((9, 20), "float32"), prototypes(rng, 20, 24, 40), boxes, (160, 96)))


@register
def yolov8_segment(rng: np.random.Generator) -> Sample:
    output = with_extras(rng, yolov8_output(rng, 2, 315, 6), 8, -1, 1)
    return Sample((output, prototypes(rng, 2, 8, 24, 40), (160, 96)), {"max_output": 20}, 1e-5)


@register
def yolov8_pose(rng: np.random.Generator) -> Sample:
    return Sample((with_extras(rng, yolov8_output(rng, 2, 315, 1), 51, -9, 170), (160, 96)), {}, 1e-5)


@register
def yolov8_obb(rng: np.random.Generator) -> Sample:
    return Sample((with_extras(rng, yolov8_output(rng, 2, 315, 6), 1, -0.7, 2.3), (160, 96)), {}, 1e-5)


@register
def yolov10_detect(rng: np.random.Generator) -> Sample:
    return Sample((nms_free_rows(rng, 2, 300), (160, 96)), {}, 1e-5)


def prototypes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Planes that change smoothly along their rows."""
    return rng.standard_normal(shape, "float32").cumsum(-1)


def with_extras(rng: np.random.Generator, output: np.ndarray, count: int, low: float, high: float) -> np.ndarray:
    """An output of YOLOv8 with further channels."""
    return np.concatenate([output, rng.uniform(low, high, (len(output), count, output.shape[2]))], 1, dtype="float32")


def nms_free_rows(rng: np.random.Generator, batch: int, rows: int, extras: int = 0) -> np.ndarray:
    corner = rng.uniform(-9, 90, (batch, rows, 2))
    size = rng.uniform(5, 80, (batch, rows, 2))
    scores = rng.random((batch, rows, 1)) ** 4
    labels = rng.integers(6, size=(batch, rows, 1))
    columns = corner, corner + size, scores, labels, rng.normal(0, 1, (batch, rows, extras))
    return np.concatenate(columns, -1, dtype="float32")
