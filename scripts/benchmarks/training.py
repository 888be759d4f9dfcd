"""The training operators, at the sizes of Faster R-CNN and YOLO. Ultralytics is a baseline if it is installed."""

import functools
import importlib.util
import os
from typing import Any

import numpy as np
import torch
from torchvision.models.detection._utils import Matcher
from torchvision.ops import MultiScaleRoIAlign, box_iou, poolers

import tvm_vision as tv
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples.rois import FPN_SCALES
from tvm_vision.selfcheck.samples.training import assignment_inputs, level_sizes, pyramid_anchors, target_boxes

from .workload import Workload, on_gpu, on_host, require, seeded

_IMAGE_WH = 1216, 800
_BATCH = 2
_CHANNELS = 256
_SAMPLES = 2
_HEIGHTS, _WIDTHS = level_sizes(*_IMAGE_WH)
_LEVEL_SHAPES = [(_BATCH, _CHANNELS, *size) for size in zip(_HEIGHTS, _WIDTHS, strict=True)]


def _gradient_and_boxes(count: int, side: int) -> tuple[torch.Tensor, ...]:
    rng = seeded()
    gradient = rng.standard_normal((_BATCH * count, _CHANNELS, side, side), "float32")
    return on_gpu(gradient, target_boxes(rng, _BATCH, count, *_IMAGE_WH, (24, 600)))


def _require_close(found: Any, expected: Any) -> None:
    """torchvision's CUDA code fuses the steps of a sample's position, which moves it by a last digit."""
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=5e-4)


def _roi_backward(count: int, side: int) -> Workload:
    @functools.cache
    def by_level(gradient: torch.Tensor, boxes: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """torchvision is not timed for this."""
        rois, levels = poolers._convert_to_roi_format(list(boxes)), poolers.LevelMapper(2, 5)(list(boxes))
        return [(gradient[levels == i], rois[levels == i]) for i in range(len(FPN_SCALES))]

    def theirs(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return [
            torch.ops.torchvision._roi_align_backward(*own, scale, side, side, *shape, _SAMPLES, False)
            for own, scale, shape in zip(by_level(*inputs), FPN_SCALES, _LEVEL_SHAPES, strict=True)
        ]

    return Workload(
        f"training: roi_align backward {_BATCH}x{count} at {side}x{side}",
        lambda: _gradient_and_boxes(count, side),
        lambda gradient, boxes: tv.roi_align_backward(gradient, boxes, _BATCH, _HEIGHTS, _WIDTHS, FPN_SCALES, _SAMPLES),
        lambda found, *inputs: _require_close(found, theirs(*inputs)),
        {"torchvision": theirs},
    )


def _roi_autograd(count: int, side: int) -> Workload:
    pooler = MultiScaleRoIAlign(list("0123"), side, _SAMPLES)

    def make() -> tuple[Any, ...]:
        features = [torch.randn(shape, device="cuda", requires_grad=True) for shape in _LEVEL_SHAPES]
        return *_gradient_and_boxes(count, side), features

    def ours(gradient: torch.Tensor, boxes: torch.Tensor, features: list[torch.Tensor]) -> Any:
        pooled = tv.multiscale_roi_align(features, boxes, side, FPN_SCALES, _SAMPLES)
        return torch.autograd.grad(pooled, features, gradient)

    def theirs(gradient: torch.Tensor, boxes: torch.Tensor, features: list[torch.Tensor]) -> Any:
        pooled = pooler(dict(zip("0123", features, strict=True)), list(boxes), [_IMAGE_WH[::-1]] * _BATCH)
        return torch.autograd.grad(pooled, features, gradient)

    return Workload(
        f"training: roi_align and autograd {_BATCH}x{count} at {side}x{side}",
        make,
        ours,
        lambda found, *inputs: _require_close(found, theirs(*inputs)),
        {"torchvision": theirs},
    )


def _matching(count: int) -> Workload:
    """The region proposal network's rule, on one image's 242,991 anchors."""

    def theirs(anchors: torch.Tensor, targets: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return Matcher(0.7, 0.3, True)(box_iou(targets[0], anchors))

    return Workload(
        f"training: match_boxes, {count} targets",
        lambda: on_gpu(
            pyramid_anchors(*_IMAGE_WH), target_boxes(seeded(), 1, count, *_IMAGE_WH), np.array([count], "i4")
        ),
        functools.partial(tv.match_boxes, high=0.7, low=0.3, allow_low_quality=True),
        lambda found, *inputs: require(torch.equal(found[0], theirs(*inputs)), "the matches are not torchvision's"),
        {"torchvision": theirs},
    )


@functools.cache
def _ultralytics_assigner() -> Any:
    os.environ["YOLO_OFFLINE"] = "true"
    return importlib.import_module("ultralytics.utils.tal").TaskAlignedAssigner(10, 80, 0.5, 6.0)


def _assignment(count: int) -> Workload:
    """A batch of 16 at 640 x 640 with 80 classes, in the types that Ultralytics' loss has under autocast."""

    def make() -> tuple[torch.Tensor, ...]:
        scores, boxes, points, labels, targets, _ = on_gpu(*assignment_inputs(seeded(), 16, 640, 80, count))
        labels = labels[..., None].float()
        return scores.half(), boxes, points, labels, targets, torch.ones_like(labels)

    def check(found: tv.Assignment, *inputs: torch.Tensor) -> None:
        """The reference is slow, so it gets the last image alone."""
        last = on_host(*(tensor if tensor.ndim == 2 else tensor[-1:] for tensor in inputs))
        assert_same(on_host(*(part[-1:] for part in found)), tv.reference.task_aligned_assign(*last), 1e-5)

    def theirs(*inputs: torch.Tensor) -> Any:
        with torch.autocast("cuda"):
            return _ultralytics_assigner()(*inputs)

    baselines = {"Ultralytics": theirs} if importlib.util.find_spec("ultralytics") else {}
    return Workload(f"training: task_aligned_assign, {count} targets", make, tv.task_aligned_assign, check, baselines)


WORKLOADS = [
    _roi_backward(512, 7),
    _roi_backward(128, 14),
    _roi_autograd(512, 7),
    *(make(count) for make in (_matching, _assignment) for count in (7, 100, 500)),
]
