"""Grids of sizes and options, each against PyTorch or torchvision, to find the cases where an operator is slower."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision
from torchvision.models.detection.roi_heads import paste_masks_in_image

import tvm_vision as tv
from tvm_vision.selfcheck.samples import clustered_boxes, scores
from tvm_vision.selfcheck.samples.rois import indexed_proposals, proposals

from .timing import Call
from .workload import seeded

Move = Callable[[Any], torch.Tensor]
"""Takes an array to the device."""

_MAX_ITEMS = 1 << 23
_TABLES = [
    (rows, length)
    for rows, length in itertools.product((1, 16, 256, 16384), (16, 300, 3000, 30_000, 300_000, 3_000_000))
    if rows * length <= _MAX_ITEMS
]


class Point(NamedTuple):
    name: str
    ours: Call
    baseline: Call
    agree: Callable[[Any, Any], bool] = torch.equal


def _close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return torch.allclose(ours, theirs, rtol=0, atol=1e-3)


def same_values(ours: Any, theirs: Any) -> bool:
    return torch.equal(ours[0], theirs[0])


def nearly_same_boxes(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """torchvision rounds otherwise, which can decide a pair at the threshold."""
    return len(set(ours.tolist()) ^ set(theirs.tolist())) <= len(ours) // 200


def sort(move: Move) -> Iterator[Point]:
    for rows, length in _TABLES:
        x = move(scores(seeded(), rows, length))
        yield Point(f"{rows}x{length}", partial(tv.sort, x), partial(torch.sort, x, stable=True), same_values)


def topk(move: Move) -> Iterator[Point]:
    for rows, length in _TABLES:
        x = move(scores(seeded(), rows, length))
        for k in (k for k in (1, 10, 200, 2000, 20_000) if k <= length):
            yield Point(f"{k} of {rows}x{length}", partial(tv.topk, x, k), partial(torch.topk, x, k), same_values)


def nms(move: Move) -> Iterator[Point]:
    for n, iou in itertools.product((1, 30, 300, 1500, 10_000), (0.05, 0.5, 0.95)):
        given = move(clustered_boxes(seeded(), n)), move(scores(seeded(), n)), iou
        calls = partial(tv.nms, *given), partial(torchvision.ops.nms, *given)
        yield Point(f"{n} at IoU {iou}", *calls, nearly_same_boxes)


def batched_nms(move: Move) -> Iterator[Point]:
    for n, classes in itertools.product((30, 1000, 5000, 30_000), (2, 80, 1203)):
        rng = seeded()
        given = *map(move, (clustered_boxes(rng, n), scores(rng, n), rng.integers(classes, size=n))), 0.5
        calls = partial(tv.batched_nms, *given), partial(torchvision.ops.batched_nms, *given)
        yield Point(f"{n} in {classes} classes", *calls, nearly_same_boxes)


def box_iou(move: Move) -> Iterator[Point]:
    for n, m in ((5, 5), (100, 100), (1, 200_000), (200_000, 1), (20, 200_000), (200_000, 20), (2000, 2000)):
        given = [move(clustered_boxes(seeded(), count)) for count in (n, m)]
        yield Point(f"{n}x{m}", partial(tv.box_iou, *given), partial(torchvision.ops.box_iou, *given), _close)


def roi_align(move: Move) -> Iterator[Point]:
    for channels, n, side, samples in itertools.product((3, 256), (1, 300), (1, 7, 28), (0, 2)):
        features = move(seeded().standard_normal((1, channels, 50, 76), "float32"))
        given = features, move(indexed_proposals(seeded(), 1, n, 1216, 800)), side, 1 / 16, samples
        calls = partial(tv.roi_align, *given), partial(torchvision.ops.roi_align, *given)
        yield Point(f"{n} at {side}x{side} in {channels} channels, sampling_ratio {samples}", *calls, _close)


def paste_masks(move: Move) -> Iterator[Point]:
    for n, side in itertools.product((1, 30), (100, 1500)):
        masks = move(scores(seeded(), n, 28, 28))
        boxes = move(proposals(seeded(), n, side, side))
        ours = partial(tv.paste_masks, masks, boxes, (side, side))
        baseline = partial(paste_masks_in_image, masks[:, None], boxes, (side, side))
        yield Point(f"{n} into {side}x{side}", ours, baseline, lambda ours, theirs: _close(ours, theirs[:, 0]))


def integral_image(move: Move) -> Iterator[Point]:
    def sums(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(2, dtype=torch.int32).cumsum(1, dtype=torch.int32)

    for shape in ((1, 24, 24), (1, 2, 500_000), (1, 500_000, 2), (1, 2000, 2000), (50_000, 4, 4), (64, 200, 200)):
        x = move(seeded().integers(256, size=shape, dtype="uint8"))
        calls = partial(tv.integral_image, x, channels_last=False), partial(sums, x)
        yield Point("x".join(map(str, shape)), *calls, lambda ours, theirs: torch.equal(ours[:, 1:, 1:], theirs))


SWEEPS = {s.__name__: s for s in (sort, topk, nms, batched_nms, box_iou, roi_align, paste_masks, integral_image)}
