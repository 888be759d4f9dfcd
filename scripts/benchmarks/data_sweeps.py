"""Sweeps over kinds of data, for the operators whose time depends on the values as well as on the sizes."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

import tvm_vision as tv
from tvm_vision.selfcheck.samples import scores

from .suppression import crowd
from .sweeps import Move, Point, nearly_same_boxes, same_values
from .workload import seeded

_IOU = 0.5
_MAX_OUTPUT = 300
_PATTERNS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "random": lambda x: x,
    "ascending": np.sort,
    "descending": lambda x: 1 - np.sort(x),
    "constant": np.ones_like,
    "saturated": lambda x: np.minimum(2 * x, 1),
    "period 80": lambda x: x + (np.arange(len(x)) % 80 == 0),
    "period 133": lambda x: x + (np.arange(len(x)) % 133 == 0),
}
"""Each turns uniform scores into its kind."""
_SCENES = {"one object": (1, 0.03), "250 objects": (250, 0.03), "2,000 loose objects": (2000, 0.12)}
"""The number of objects and the jitter of their candidates."""


def _yolox_output() -> Iterator[np.ndarray]:
    """A trained YOLOX's output [N, 85] for a 416 x 416 input, if the tests' folder of real data is given."""
    if folder := os.environ.get("TEST_DATA"):
        yield np.load(Path(folder, "yolox_nano.npz"))["head"][0].astype("float32")


def _rows(*lengths: int) -> Iterator[tuple[str, np.ndarray]]:
    for length, (name, pattern) in itertools.product(lengths, _PATTERNS.items()):
        yield f"{length} {name}", pattern(scores(seeded(), length))
    for output in _yolox_output():
        yield "YOLOX's scores", (output[:, 4:5] * output[:, 5:]).ravel()


def _scenes(n: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for (scene, layout), name in itertools.product(_SCENES.items(), ("random", "ascending", "constant")):
        boxes, values = crowd(n, *layout)
        yield f"{n} around {scene}, {name}", boxes, _PATTERNS[name](values)


def _decoded(output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cells = [np.indices((416 // stride,) * 2).reshape(2, -1)[::-1].T for stride in (8, 16, 32)]
    strides = np.repeat([8, 16, 32], list(map(len, cells)))[:, None]
    center, half = (output[:, :2] + np.concatenate(cells)) * strides, np.exp(output[:, 2:4]) * strides / 2
    return np.hstack([center - half, center + half]).astype("float32"), output[:, 4:5] * output[:, 5:]


def sort(move: Move) -> Iterator[Point]:
    for name, row in _rows(30_000, 1_000_000):
        x = move(row)
        yield Point(name, partial(tv.sort, x), partial(torch.sort, x, stable=True), same_values)


def topk(move: Move) -> Iterator[Point]:
    for (name, row), k in itertools.product(_rows(30_000, 1_310_715), (100, 1000)):
        x = move(row)
        yield Point(f"{k} of {name}", partial(tv.topk, x, k), partial(torch.topk, x, k), same_values)


def nms(move: Move) -> Iterator[Point]:
    for name, *arrays in _scenes(10_000):
        given = *map(move, arrays), _IOU
        yield Point(name, partial(tv.nms, *given), partial(torchvision.ops.nms, *given), nearly_same_boxes)


def multiclass_nms(move: Move) -> Iterator[Point]:
    def baseline(boxes: torch.Tensor, table: torch.Tensor, threshold: float) -> tuple[torch.Tensor, ...]:
        box, label = torch.where(table > threshold)
        values = table[box, label]
        return box, values, torchvision.ops.batched_nms(boxes[box], values, label, _IOU)

    def agree(found: Any, theirs: tuple[torch.Tensor, ...]) -> bool:
        """torchvision leaves equal scores in any order, so they are sorted again."""
        box, values, kept = theirs
        kept = kept.sort().values
        best = kept[values[kept].argsort(descending=True, stable=True)[:_MAX_OUTPUT]]
        return nearly_same_boxes(found.indices[0, : found.count[0]], box[best])

    def point(name: str, boxes: np.ndarray, table: np.ndarray, threshold: float) -> Point:
        given = move(boxes), move(table)
        ours = partial(tv.multiclass_nms, given[0][None], given[1][None], _IOU, score_threshold=threshold)
        return Point(name, ours, partial(baseline, *given, threshold), agree)

    for (name, boxes, values), classes in itertools.product(_scenes(8400), (1, 80)):
        yield point(f"{name}, in one class of {classes}", boxes, np.pad(values[:, None], [(0, 0), (0, classes - 1)]), 0)
    for output, threshold in itertools.product(_yolox_output(), (0.25, 0.001, 0.00001)):
        yield point(f"YOLOX's output over {threshold}", *_decoded(output), threshold)


def yolov10_detect(move: Move) -> Iterator[Point]:
    def baseline(rows: torch.Tensor) -> torch.Tensor:
        best = rows[0, rows[0, :, 4].topk(_MAX_OUTPUT).indices]
        return best[best[:, 4] > 0.25]

    def agree(found: Any, rows: torch.Tensor) -> bool:
        return torch.equal(found.scores[0, : found.count[0]], rows[:, 4])

    for name, values in _rows(300, 8400, 65_536):
        rows = move(np.pad(values[None, :, None], [(0, 0), (0, 0), (4, 1)]))
        yield Point(name, partial(tv.yolov10_detect, rows, (640, 640)), partial(baseline, rows), agree)


DATA_SWEEPS = {sweep.__name__: sweep for sweep in (sort, topk, nms, multiclass_nms, yolov10_detect)}
