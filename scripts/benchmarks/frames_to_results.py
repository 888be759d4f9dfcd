"""YOLO pre- and post-processing at 640 x 640: from 1080p frames to the input, and from the output to results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

import tvm_vision as tv
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import random_image
from tvm_vision.selfcheck.samples.yolo_tasks import prototypes

from .workload import Workload, on_gpu, on_host, require, seeded

_INPUT = (640, 640)
_IMAGE = (1920, 1080)
_TOP = 140
_ZOOM = 3
_ROWS = 8400
_OBJECTS = 20
_SCORE = 0.25
_IOU = 0.45


def _same_as_reference(run: Callable[..., Any]) -> Callable[..., None]:
    """The check of `run(library, *inputs)`."""

    def check(found: Any, *inputs: Tensor) -> None:
        expected = run(tv.reference, *on_host(*inputs))
        require(expected.any() and np.array_equal(found.cpu(), expected), "the result differs from the reference")

    return check


def _torch_letterbox(frames: Tensor) -> Tensor:
    planes = F.interpolate(frames.permute(0, 3, 1, 2).half(), scale_factor=1 / _ZOOM, mode="bilinear")
    return F.pad(planes.flip(1), (0, 0, _TOP, _TOP), value=114).div_(255).contiguous()


def _letterbox(batch: int) -> Workload:
    def run(library: Any, frames: Any) -> Any:
        return library.letterbox(frames, _INPUT, dtype="float16")

    def make() -> tuple[Tensor, ...]:
        return on_gpu(random_image(seeded(), _IMAGE[0], _IMAGE[1] * batch, 3).reshape(batch, *_IMAGE[::-1], 3))

    name = f"letterbox 1080p to 640x640, batch {batch}"
    return Workload(name, make, partial(run, tv), _same_as_reference(run), {"torch": _torch_letterbox})


def _inside(boxes: Tensor, height: int, width: int) -> Tensor:
    x1, y1, x2, y2 = boxes.T[..., None, None]
    count = partial(torch.arange, device=boxes.device)
    x, y = count(width), count(height)[:, None]
    return ((x1 <= x) & (x < x2)) & ((y1 <= y) & (y < y2))


def _torch_masks(coefficients: Tensor, planes: Tensor, boxes: Tensor) -> Tensor:
    logits = torch.tensordot(coefficients, planes, 1) * _inside(boxes / 4, *planes.shape[1:])
    return F.interpolate(logits[None], _INPUT, mode="bilinear")[0] > 0


def _objects(rng: np.random.Generator, count: int) -> np.ndarray:
    """Boxes as cx, cy, w, h within the image's part of the input."""
    return rng.uniform([40, 180, 30, 30], [600, 460, 200, 200], (count, 4))


def _corners(boxes: Tensor) -> Tensor:
    return torchvision.ops.box_convert(boxes, "cxcywh", "xyxy")


def _prototype_masks() -> Workload:
    def run(library: Any, coefficients: Any, planes: Any, boxes: Any) -> Any:
        return library.prototype_masks(coefficients, planes, boxes, _INPUT)

    def make() -> tuple[Tensor, ...]:
        rng = seeded()
        *arrays, boxes = rng.standard_normal((100, 32), "float32"), prototypes(rng, 32, 160, 160), _objects(rng, 100)
        return *on_gpu(*arrays), _corners(on_gpu(boxes)[0].float())

    name = "prototype masks 100 to 640x640"
    return Workload(name, make, partial(run, tv), _same_as_reference(run), {"torch": _torch_masks})


def _whole_image_masks() -> Workload:
    """At the prototypes' own size, PyTorch needs no interpolation."""
    size = 160, 160

    def run(library: Any, coefficients: Any, planes: Any, boxes: Any) -> Any:
        return library.prototype_masks(coefficients, planes, boxes, size)

    def theirs(coefficients: Tensor, planes: Tensor, boxes: Tensor) -> Tensor:
        """It does not crop, since these boxes leave nothing out."""
        return torch.tensordot(coefficients, planes, 1) > 0

    def make() -> tuple[Tensor, ...]:
        rng = seeded()
        boxes = np.tile(np.array([0, 0, *size], "float32"), (100, 1))
        return on_gpu(rng.standard_normal((100, 32), "float32"), prototypes(rng, 32, *size), boxes)

    name = "prototype masks 100 of the whole image to 160x160"
    return Workload(name, make, partial(run, tv), _same_as_reference(run), {"torch, no cropping": theirs})


def sparse_output(classes: int, extras: int = 0, low: float = 0, high: float = 1) -> np.ndarray:
    """[1, 4+C+extras, 8400], as from a trained YOLOv8: ten rows see each of twenty objects, and the others nothing."""
    rng = seeded()
    rows = np.hstack(
        [_objects(rng, _ROWS), rng.random((_ROWS, classes)) / 100, rng.uniform(low, high, (_ROWS, extras))]
    )
    objects = rows[:_OBJECTS].copy()
    for seen, row in zip(rng.permutation(_ROWS)[: 10 * _OBJECTS].reshape(_OBJECTS, 10), objects, strict=True):
        rows[seen] = row * rng.normal(1, 0.005, (10, len(row)))
        rows[seen, 4 + rng.integers(classes)] = rng.uniform(0.3, 0.95, 10)
    return np.ascontiguousarray(rows.T[None], "float32")


def _output(*arguments: Any) -> tuple[Tensor, ...]:
    return on_gpu(sparse_output(*arguments))


def _nms_free_output() -> tuple[Tensor]:
    rng = seeded()
    scores = np.sort(np.r_[rng.uniform(0.3, 0.95, _OBJECTS), rng.random(300 - _OBJECTS) / 100])[::-1]
    (rows,) = on_gpu(np.column_stack([_objects(rng, 300), scores, rng.integers(80, size=300)]).astype("float32"))
    return (torch.cat([_corners(rows[:, :4]), rows[:, 4:]], 1)[None],)


def _candidates(output: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows whose best score passes, that score, and its class."""
    scores, labels = output[0, 4 : 4 + classes].max(0)
    (passing,) = torch.where(scores > _SCORE)
    return output[0].T[passing], scores[passing], labels[passing]


def _to_image(points: Tensor) -> Tensor:
    """In place, for x and y by turns."""
    points[..., 0::2].mul_(_ZOOM).clamp_(0, _IMAGE[0])
    points[..., 1::2].sub_(_TOP).mul_(_ZOOM).clamp_(0, _IMAGE[1])
    return points


def _torch_detect(output: Tensor, classes: int = 80) -> tuple[Tensor, ...]:
    rows, scores, labels = _candidates(output, classes)
    boxes = _corners(rows[:, :4])
    kept = torchvision.ops.batched_nms(boxes, scores, labels, _IOU)
    return _to_image(boxes[kept]), scores[kept], labels[kept], rows[kept, 4 + classes :]


def _torch_segment(output: Tensor, planes: Tensor) -> tuple[Tensor, ...]:
    boxes, *fields, coefficients = _torch_detect(output)
    logits = torch.tensordot(coefficients, planes[0, :, _TOP // 4 : -_TOP // 4], 1)
    masks = F.interpolate(logits[None], _IMAGE[::-1], mode="bilinear")[0] > 0
    return boxes, *fields, masks & _inside(boxes, *_IMAGE[::-1])


def _torch_pose(output: Tensor) -> tuple[Tensor, ...]:
    *fields, numbers = _torch_detect(output, 1)
    keypoints = numbers.unflatten(1, (17, 3))
    _to_image(keypoints[..., :2])
    return *fields, keypoints


def _torch_obb(output: Tensor) -> tuple[Tensor, ...]:
    """Not exact: boxes overlap as Gaussians do, and one that is itself suppressed still suppresses."""
    rows, scores, labels = _candidates(output, 15)
    scores, order = scores.sort(descending=True)
    rows = rows[order]
    labels = labels[order]
    cos, sin = rows[:, -1].cos(), rows[:, -1].sin()
    along, across = (rows[:, 2:4] ** 2 / 12).T
    own = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin
    xx, yy, xy = ((v[:, None] + v) / 2 for v in own)
    dx, dy = (rows[:, None, :2] - rows[:, :2]).unbind(2)
    mixed = xx * yy - xy**2
    spread = (along * across).sqrt()
    distance = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (8 * mixed) + (mixed / spread.outer(spread)).log() / 2
    overlap = 1 - (1 - (-distance).exp()).clamp(min=0).sqrt()
    (kept,) = torch.where(~((overlap > _IOU) & (labels[:, None] == labels)).triu(1).any(0))
    boxes = rows[kept, :4]
    boxes[:, 1] -= _TOP
    return torch.cat([boxes * _ZOOM, -rows[kept, -1:].rad2deg()], 1), scores[kept], labels[kept]


def _torch_nms_free(output: Tensor) -> tuple[Tensor, ...]:
    rows = output[0, output[0, :, 4] > _SCORE]
    return _to_image(rows[:, :4]), rows[:, 4], rows[:, 5].int()


def _one_call(function: str, make: Callable[[], Any], baselines: dict[str, Any], **options: Any) -> Workload:
    def run(library: Any, *outputs: Any) -> Any:
        return getattr(library, function)(*outputs, _INPUT, image_wh=_IMAGE, **options)

    def check(found: Any, *outputs: Tensor) -> None:
        assert_same(on_host(*found), run(tv.reference, *on_host(*outputs)), 1e-5)
        (baseline,) = baselines.values()
        count = int(found.count[0])
        require(count >= _OBJECTS - 5, f"only {count} of {_OBJECTS} objects were found")
        if baseline is not _torch_obb:
            require(
                torch.allclose(baseline(*outputs)[0], found.boxes[0, :count], atol=0.01), "PyTorch gives other boxes"
            )

    return Workload(f"{function}, output to 1080p", make, partial(run, tv), check, baselines)


WORKLOADS = [
    *map(_letterbox, (1, 8)),
    _prototype_masks(),
    _whole_image_masks(),
    _one_call("yolov8_detect", partial(_output, 80), {"torch+torchvision": _torch_detect}, multi_label=False),
    _one_call(
        "yolov8_segment",
        lambda: (*_output(80, 32, -1), *on_gpu(prototypes(seeded(), 1, 32, 160, 160))),
        {"torch+torchvision": _torch_segment},
    ),
    _one_call("yolov8_pose", partial(_output, 1, 51, 0, 640), {"torch+torchvision": _torch_pose}),
    _one_call("yolov8_obb", partial(_output, 15, 1, -0.7, 2.3), {"torch, approximate": _torch_obb}),
    _one_call("yolov10_detect", _nms_free_output, {"torch": _torch_nms_free}),
]
