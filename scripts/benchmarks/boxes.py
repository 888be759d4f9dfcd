"""The IoU of all pairs, NMS of rotated boxes, and soft NMS."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision

import tvm_vision as tv
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import clustered_boxes, rotated_boxes, scores

from .workload import Workload, on_gpu, on_host, seeded

_IOU = 0.5
_SIGMA = 0.5
_SOFT_IOU = 0.3
_MIN_SCORE = 0.001
_ROTATED = {"box_format": "cxcywhr"}
_HAS_ROTATED_IOU = hasattr(torch.ops.torchvision, "box_iou_rotated")
"""Older releases of torchvision have none."""


def _row(name: str, operator: str, make: Callable[[], Any], options: dict[str, Any], **fields: Any) -> Workload:
    """Its check is that the result is the reference's, to the last bit."""

    def check(result: Any, *inputs: torch.Tensor) -> None:
        found = on_host(*result) if isinstance(result, tuple) else on_host(result)[0]
        assert_same(found, getattr(tv.reference, operator)(*on_host(*inputs), **options))

    return Workload(name, make, partial(getattr(tv, operator), **options), check, **fields)


def _two_lists(make: Callable[..., Any], n: int) -> tuple[torch.Tensor, ...]:
    rng = seeded()
    return on_gpu(make(rng, n), make(rng, n))


def _scored(make: Callable[..., Any], n: int) -> tuple[torch.Tensor, ...]:
    rng = seeded()
    return on_gpu(make(rng, n), scores(rng, n))


def _torch_rotated_iou(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torchvision.ops.box_iou(a, b, fmt="cxcywhr")


def _torch_rotated_nms(boxes: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Greedy NMS as a fixed point: keep each box that no kept box before it overlaps."""
    order = values.argsort(descending=True)
    beats = (_torch_rotated_iou(boxes[order], boxes[order]) > _IOU).triu_(1)
    kept = torch.ones_like(order, dtype=torch.bool)
    while not torch.equal(kept, unbeaten := ~beats[kept].any(0)):
        kept = unbeaten
    return order[kept]


def _torch_soft_nms(method: str, boxes: torch.Tensor, values: torch.Tensor) -> tuple[list[float], list[int]]:
    iou = torchvision.ops.box_iou(boxes, boxes)
    left = values.clone()
    taken = {}
    weights = torch.exp(-iou * iou / _SIGMA) if method == "gaussian" else torch.where(iou > _SOFT_IOU, 1 - iou, 1)
    weights.fill_diagonal_(0)
    while (score := float(left[best := int(left.argmax())])) > _MIN_SCORE:
        taken[best] = score
        left *= weights[best]
    return list(taken.values()), list(taken)


def _rotated_nms(n: int) -> Workload:
    baselines = {"torchvision's IoU": _torch_rotated_nms} if _HAS_ROTATED_IOU else {}
    options = {"iou_threshold": _IOU, **_ROTATED}
    return _row(
        f"rotated nms {n}", "nms", partial(_scored, rotated_boxes, n), options, baselines=baselines, synchronizes=True
    )


def _soft_nms(n: int, method: str) -> Workload:
    return _row(
        f"soft-nms {n}, {method}",
        "soft_nms",
        partial(_scored, clustered_boxes, n),
        {"method": method},
        baselines={"torch": partial(_torch_soft_nms, method)},
        adopt=lambda boxes, values, _: on_gpu(*on_host(boxes, values)),  # That case's C loop runs on the host.
        synchronizes=True,
    )


WORKLOADS = [
    _row(
        "box_iou 5000x5000",
        "box_iou",
        partial(_two_lists, clustered_boxes, 5000),
        {},
        baselines={"torchvision": torchvision.ops.box_iou},
    ),
    _row(
        "rotated box_iou 2000x2000",
        "box_iou",
        partial(_two_lists, rotated_boxes, 2000),
        _ROTATED,
        baselines={"torchvision": _torch_rotated_iou} if _HAS_ROTATED_IOU else {},
    ),
    *map(_rotated_nms, (2000, 20000)),
    *(_soft_nms(n, method) for n in (1000, 5000) for method in ("linear", "gaussian")),
]
