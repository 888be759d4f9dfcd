"""Seeded inputs that look like a detector's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .cascades import haar_inputs, random_cascade, stump_inputs, textures

YOLO_ANCHORS = [[(116, 90), (156, 198), (373, 326)], [(30, 61), (62, 45), (59, 119)], [(10, 13), (16, 30), (33, 23)]]


class Sample(NamedTuple):
    arguments: tuple[Any, ...]
    options: dict[str, Any] = {}  # noqa: RUF012
    tolerance: float = 0.0


def clustered_boxes(rng: np.random.Generator, n: int, per_object: int = 20) -> np.ndarray:
    """float32 [n, 4]: jittered copies of a few objects' boxes, at a density that does not depend on n."""
    objects = max(n // per_object, 1)
    owner = rng.integers(objects, size=n)
    size = (64 * rng.lognormal(0, 0.5, (objects, 1)) * rng.lognormal(0, 0.25, (objects, 2)))[owner]
    centre = rng.uniform(0, 100 * objects**0.5, (objects, 2))[owner] + size * rng.normal(0, 0.1, (n, 2))
    half = size * rng.lognormal(0, 0.15, (n, 2)) / 2
    return np.hstack([centre - half, centre + half]).astype("float32")


def scores(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.random(shape, "float32")


def yolo_head(rng: np.random.Generator, batch: int, anchors: int, classes: int, width: int, height: int) -> np.ndarray:
    """float32 NCHW logits, with low objectness in most boxes."""
    x = rng.normal(0, 1.5, (batch, anchors, 5 + classes, height, width))
    x[:, :, 2:4] *= 0.3
    x[:, :, 4:] -= 1.5
    return x.reshape(batch, anchors * (5 + classes), height, width).astype("float32")


def yolox_output(rng: np.random.Generator, batch: int, rows: int, classes: int) -> np.ndarray:
    boxes = rng.normal([0.5, 0.5, 1, 1], 0.4, (batch, rows, 4))
    return np.concatenate([boxes, rng.random((batch, rows, 1 + classes)) ** 3], -1).astype("float32")


def yolov8_output(rng: np.random.Generator, batch: int, rows: int, classes: int) -> np.ndarray:
    boxes = rng.uniform([0, 0, 20, 20], [160, 96, 60, 60], (batch, rows, 4))
    return (
        np.concatenate([boxes, rng.random((batch, rows, classes)) ** 8], -1).transpose(0, 2, 1).astype("float32", "C")
    )


def rpn_outputs(rng: np.random.Generator, batch: int, anchors: int, width: int, height: int) -> tuple[np.ndarray, ...]:
    """cls_prob, bbox_pred and im_info, for pictures that fill a little less than the feature map at stride 16."""
    sizes = rng.uniform(0.7, 1, (batch, 2)) * (16 * height, 16 * width)
    info = np.column_stack([sizes.round(), rng.uniform(1, 2, batch)])
    deltas = rng.normal(0, 0.3, (batch, 4 * anchors, height, width))
    return scores(rng, batch, 2 * anchors, height, width), deltas.astype("float32"), info.astype("float32")


def picture(rng: np.random.Generator, width: int, height: int, *channels: int) -> np.ndarray:
    """uint8 [H, W, *channels]: patches with hard edges, some flat and some grainy."""
    patches = rng.integers(256, size=(height // 7 + 1, width // 11 + 1, *channels)).repeat(7, 0).repeat(11, 1)
    patches = patches[:height, :width]
    return (patches + patches % 3 * rng.integers(-4, 5, patches.shape)).clip(0, 255).astype("uint8")


def linear_svm(rng: np.random.Generator, descriptor_size: int = 3780) -> np.ndarray:
    """float32 [D + 1], with scores on both sides of 0."""
    weights = rng.normal(0, 3 / descriptor_size**0.5, descriptor_size)
    return np.append(weights - weights.mean(), -0.1).astype("float32")


def _pictures(rng: np.random.Generator) -> np.ndarray:
    return np.stack([picture(rng, 290, 170, 1) for _ in range(2)])


def _batch_of_boxes(rng: np.random.Generator) -> np.ndarray:
    return np.stack([clustered_boxes(rng, 700) for _ in range(2)])


def _heads(rng: np.random.Generator) -> list[np.ndarray]:
    return [yolo_head(rng, 2, 3, 6, 5 * zoom, 3 * zoom) for zoom in (1, 2, 4)]


SAMPLES: dict[str, Callable[[np.random.Generator], Sample]] = {
    "argsort": lambda rng: Sample((scores(rng, 20, 3000).round(3),)),
    "sort": lambda rng: Sample((scores(rng, 3, 2500).round(3),), {"descending": True}),
    "topk": lambda rng: Sample((scores(rng, 3, 30000), 100)),
    "nms": lambda rng: Sample((clustered_boxes(rng, 5000), scores(rng, 5000), 0.5)),
    "batched_nms": lambda rng: Sample((clustered_boxes(rng, 2000), scores(rng, 2000), rng.integers(5, size=2000), 0.5)),
    "multiclass_nms": lambda rng: Sample((_batch_of_boxes(rng), scores(rng, 2, 700, 5), 0.5), {"score_threshold": 0.3}),
    "integral_image": lambda rng: Sample((textures(rng, 2, 257, 70),), {"dtype": "int32"}),
    "haar_features": lambda rng: Sample(haar_inputs(rng, 100, 150, 12)),
    "best_stumps": lambda rng: Sample(stump_inputs(rng, 40, 1500)),
    "cascade_detect": lambda rng: Sample((textures(rng, 1, 80, 50)[0], random_cascade(rng, (20, 20), (3, 5, 9)))),
    "proposal": lambda rng: Sample(rpn_outputs(rng, 2, 12, 25, 19), {}, 1e-5),
    "region": lambda rng: Sample((yolo_head(rng, 2, 3, 20, 13, 9), [(1, 2), (3, 2), (4, 5)]), {}, 1e-5),
    "unletterbox": lambda rng: Sample((_batch_of_boxes(rng), (416, 416), [(640, 480), (333, 500)]), {}, 1e-5),
    "yolo_detect": lambda rng: Sample((_heads(rng), YOLO_ANCHORS, (160, 96)), {}, 1e-5),
    "yolox_detect": lambda rng: Sample((yolox_output(rng, 2, 315, 6), (160, 96)), {}, 1e-5),
    "yolov8_detect": lambda rng: Sample((yolov8_output(rng, 2, 315, 6), (160, 96)), {}, 1e-5),
    "hog": lambda rng: Sample((_pictures(rng),), {}, 1e-5),
    "hog_scores": lambda rng: Sample((_pictures(rng), linear_svm(rng)), {}, 1e-5),
    "hog_detect": lambda rng: Sample((picture(rng, 200, 170), linear_svm(rng)), {"hit_threshold": -0.4}, 1e-5),
}
"""A call of each operator, with its default structural options."""
