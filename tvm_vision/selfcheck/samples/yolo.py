"""Sample calls of the YOLO operators."""

import numpy as np

from . import (
    YOLO_ANCHORS,
    Sample,
    batch_of_boxes,
    random_image,
    register,
    yolo_head,
    yolov8_output,
    yolox_output,
)


@register
def region(rng: np.random.Generator) -> Sample:
    return Sample((yolo_head(rng, 2, 3, 20, 13, 9), [(1, 2), (3, 2), (4, 5)]), {}, 1e-5)


@register
def letterbox(rng: np.random.Generator) -> Sample:
    return Sample((np.stack([random_image(rng, 333, 150, 3) for _ in range(2)]), (160, 96)))


@register
def unletterbox(rng: np.random.Generator) -> Sample:
    return Sample((batch_of_boxes(rng, 2, 700), (416, 416), [(640, 480), (333, 500)]), {}, 1e-5)


@register
def yolo_detect(rng: np.random.Generator) -> Sample:
    return Sample((_heads(rng), YOLO_ANCHORS, (160, 96)), {}, 1e-5)


@register
def yolox_detect(rng: np.random.Generator) -> Sample:
    return Sample((yolox_output(rng, 2, 315, 6), (160, 96)), {}, 1e-5)


@register
def yolov8_detect(rng: np.random.Generator) -> Sample:
    return Sample((yolov8_output(rng, 2, 315, 6), (160, 96)), {}, 1e-5)


def _heads(rng: np.random.Generator) -> list[np.ndarray]:
    return [yolo_head(rng, 2, 3, 6, 5 * zoom, 3 * zoom) for zoom in (1, 2, 4)]
