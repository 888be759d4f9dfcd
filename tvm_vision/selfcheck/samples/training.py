"""Sample calls of the training operators."""

from typing import Any

import numpy as np

from . import Sample, batch_of_boxes, clustered_boxes, register
from .rois import FPN_SCALES, indexed_proposals

_YOLO_STRIDES = 8, 16, 32


@register
def match_boxes(rng: np.random.Generator) -> Sample:
    arguments = pyramid_anchors(96, 64), target_boxes(rng, 2, 40, 96, 64), np.array([37, 5], "int32"), 0.7, 0.3
    return Sample(arguments, {"allow_low_quality": True})


@register
def encode_boxes(rng: np.random.Generator) -> Sample:
    return Sample((batch_of_boxes(rng, 2, 300), clustered_boxes(rng, 300)), {}, 1e-5)


@register
def roi_align_backward(rng: np.random.Generator) -> Sample:
    gradient = rng.standard_normal((18, 6, 7, 7), "float32")
    arguments = gradient, indexed_proposals(rng, 2, 9, 160, 96), 2, *level_sizes(160, 96), FPN_SCALES, 2
    return Sample(arguments, {"canonical_scale": 56}, 1e-5)


@register
def task_aligned_assign(rng: np.random.Generator) -> Sample:
    return Sample(assignment_inputs(rng, 2, 96, 5, 9), {}, 1e-5)


def assignment_inputs(rng: np.random.Generator, batch: int, side: int, classes: int, count: int) -> tuple[Any, ...]:
    """An untrained YOLO model's predictions on square images, and targets, of which about a tenth are padding."""
    levels = [_grid(side, side, stride) + stride / 2 for stride in _YOLO_STRIDES]
    points = np.concatenate(levels).astype("float32")
    reach = 6 * np.repeat(_YOLO_STRIDES, [len(level) for level in levels])[:, None]
    boxes = np.tile(points, 2) + rng.random((batch, len(points), 4)) * reach * (-1, -1, 1, 1)
    scores = 1 / (1 + np.exp(4 - 2 * rng.standard_normal((batch, len(points), classes), "float32")))
    labels = rng.integers(classes, size=(batch, count))
    targets = target_boxes(rng, batch, count, side, side, (8, 250))
    return scores, boxes.astype("float32"), points, labels, targets, rng.random((batch, count)) < 0.9


def level_sizes(width: int, height: int) -> list[list[int]]:
    """The heights and the widths of the levels of `FPN_SCALES`, for an image of this size."""
    return np.ceil(np.outer((height, width), FPN_SCALES)).astype(int).tolist()


def target_boxes(
    rng: np.random.Generator, batch: int, n: int, width: int, height: int, sides: tuple[float, float] = (12, 400)
) -> np.ndarray:
    """float32 [batch, n, 4]: boxes inside an image, with log-uniform `sides`."""
    low, high = np.log(sides)
    size = np.exp(rng.uniform(low, high, (batch, n, 1))) * 2 ** rng.uniform(-0.5, 0.5, (batch, n, 2))
    size = np.minimum(size, (0.9 * width, 0.9 * height))
    corner = rng.random((batch, n, 2)) * ((width, height) - size)
    return np.concatenate([corner, corner + size], -1).astype("float32")


def pyramid_anchors(width: int, height: int) -> np.ndarray:
    """float32 [N, 4]: the anchors of Faster R-CNN's five levels, in three aspect ratios."""
    ratios = np.sqrt([[2.0, 0.5], [1.0, 1.0], [0.5, 2.0]])
    levels = []
    for stride in (4, 8, 16, 32, 64):
        centers = _grid(width, height, stride)[:, None]
        half = (ratios * stride * 4).round()
        levels.append(np.concatenate([centers - half, centers + half], -1).reshape(-1, 4))
    return np.concatenate(levels).astype("float32")


def _grid(width: int, height: int, stride: int) -> np.ndarray:
    """[N, 2]: the top left corner of each cell, row by row."""
    return np.stack(np.meshgrid(np.arange(0, width, stride), np.arange(0, height, stride)), -1).reshape(-1, 2)
