"""Seeded inputs that look like a detector's, and a sample call of each operator.

Every module of this package is imported, so a function marked with `@register` appears in `SAMPLES`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

YOLO_ANCHORS = [[(116, 90), (156, 198), (373, 326)], [(30, 61), (62, 45), (59, 119)], [(10, 13), (16, 30), (33, 23)]]


class Sample(NamedTuple):
    arguments: tuple[Any, ...]
    options: dict[str, Any] = {}  # noqa: RUF012
    tolerance: float = 0.0


SampleMaker = Callable[[np.random.Generator], Sample]

SAMPLES: dict[str, SampleMaker] = {}
"""A call of each operator, with its default structural options."""


def register(make: SampleMaker) -> SampleMaker:
    """A decorator that makes a function the sample of the public function of the same name."""
    if SAMPLES.setdefault(make.__name__, make) is not make:
        raise ValueError(f"there is already a sample called {make.__name__!r}")
    return make


def clustered_boxes(rng: np.random.Generator, n: int, per_object: int = 20) -> np.ndarray:
    """float32 [n, 4]: jittered copies of a few objects' boxes, at a density that does not depend on n."""
    objects = max(n // per_object, 1)
    owner = rng.integers(objects, size=n)
    size = (64 * rng.lognormal(0, 0.5, (objects, 1)) * rng.lognormal(0, 0.25, (objects, 2)))[owner]
    center = rng.uniform(0, 100 * objects**0.5, (objects, 2))[owner] + size * rng.normal(0, 0.1, (n, 2))
    half = size * rng.lognormal(0, 0.15, (n, 2)) / 2
    return np.hstack([center - half, center + half]).astype("float32")


def rotated_boxes(rng: np.random.Generator, n: int, per_object: int = 20) -> np.ndarray:
    """float32 [n, 5]: as `clustered_boxes`, of oblong objects at any angle."""
    objects = max(n // per_object, 1)
    owner = rng.integers(objects, size=n)
    size = ((90, 45) * rng.lognormal(0, 0.5, (objects, 1)) * rng.lognormal(0, 0.25, (objects, 2)))[owner]
    center = rng.uniform(0, 100 * objects**0.5, (objects, 2))[owner] + size * rng.normal(0, 0.07, (n, 2))
    degrees = rng.uniform(-180, 180, objects)[owner] + rng.normal(0, 5, n)
    return np.column_stack([center, size * rng.lognormal(0, 0.1, (n, 2)), degrees]).astype("float32")


def batch_of_boxes(rng: np.random.Generator, batch: int, n: int) -> np.ndarray:
    return np.stack([clustered_boxes(rng, n) for _ in range(batch)])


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
    """cls_prob, bbox_pred and im_info, for images that fill a little less than the feature map at stride 16."""
    sizes = rng.uniform(0.7, 1, (batch, 2)) * (16 * height, 16 * width)
    info = np.column_stack([sizes.round(), rng.uniform(1, 2, batch)])
    deltas = rng.normal(0, 0.3, (batch, 4 * anchors, height, width))
    return scores(rng, batch, 2 * anchors, height, width), deltas.astype("float32"), info.astype("float32")


def random_image(rng: np.random.Generator, width: int, height: int, *channels: int) -> np.ndarray:
    """uint8 [H, W, *channels]: patches with hard edges, some flat and some grainy."""
    patches = rng.integers(256, size=(height // 7 + 1, width // 11 + 1, *channels)).repeat(7, 0).repeat(11, 1)
    patches = patches[:height, :width]
    return (patches + patches % 3 * rng.integers(-4, 5, patches.shape)).clip(0, 255).astype("uint8")


def linear_svm(rng: np.random.Generator, descriptor_size: int = 3780) -> np.ndarray:
    """float32 [D + 1], with scores on both sides of 0."""
    weights = rng.normal(0, 3 / descriptor_size**0.5, descriptor_size)
    return np.append(weights - weights.mean(), -0.1).astype("float32")


for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
