"""The post-processing of Faster R-CNN with a feature pyramid, and of RetinaNet, for 800 x 1216 images."""

from functools import cache, partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torchvision.models import detection
from torchvision.models.detection.rpn import concat_box_prediction_layers

import tvm_vision as tv
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples.heads import box_head_outputs, dense_outputs, fpn_outputs, pyramid

from .workload import Workload, on_gpu, on_host, require, seeded

_WIDTH = 1216
_HEIGHT = 800
_PROPOSALS = 1000
_CLASSES = 91
_SIZE = _WIDTH, _HEIGHT
_LEVEL_SIZES = [9 * rows * columns for rows, columns in pyramid(*_SIZE, 8)]


@cache
def _stock(family: str) -> Any:
    """A model with torchvision's default settings, whose layers are never run."""
    backbone = torch.nn.Identity()
    backbone.out_channels = 1
    return getattr(detection, family)(backbone, _CLASSES).eval()


def _fpn_inputs(batch: int) -> tuple[Any, ...]:
    logits, deltas, anchors, _ = fpn_outputs(seeded(), batch, *_SIZE)
    return on_gpu(*logits), on_gpu(*deltas), *on_gpu(anchors)


def _torch_proposals(logits: Any, deltas: Any, anchors: torch.Tensor) -> Any:
    rpn = _stock("FasterRCNN").rpn
    batch = len(logits[0])
    sizes = [level[0].numel() for level in logits]
    objectness, steps = concat_box_prediction_layers(logits, deltas)
    boxes = rpn.box_coder.decode(steps, [anchors] * batch).view(batch, -1, 4)
    return rpn.filter_proposals(boxes, objectness, [_SIZE[::-1]] * batch, sizes)


def _check_proposals(result: Any, logits: Any, deltas: Any, anchors: torch.Tensor) -> None:
    expected = tv.reference.fpn_proposal(on_host(*logits), on_host(*deltas), *on_host(anchors), _SIZE)
    assert_same(on_host(*result), expected, 1e-5)


def _torch_box_head(logits: torch.Tensor, deltas: torch.Tensor, proposals: torch.Tensor) -> Any:
    heads = _stock("FasterRCNN").roi_heads
    return heads.postprocess_detections(logits, deltas, list(proposals), [_SIZE[::-1]] * len(proposals))


def _check_box_head(result: Any, *inputs: torch.Tensor) -> None:
    """Scores near 1 crowd together, where their last digit decides their order. So rows are compared by box."""
    found, expected = tv.Detections(*on_host(*result)), tv.reference.rcnn_detect(*on_host(*inputs), _SIZE)
    require((np.diff(found.scores) <= 0).all(), "the scores do not fall")
    assert_same(_by_box(found), _by_box(expected), 1e-5)


def _by_box(found: tv.Detections) -> tuple[np.ndarray, ...]:
    rows = np.arange(len(found.count))[:, None], np.lexsort((found.classes, found.indices))
    return *(field[rows] for field in found[:-1]), found.count


def _torch_retinanet(logits: torch.Tensor, deltas: torch.Tensor, anchors: torch.Tensor) -> Any:
    outputs = {"cls_logits": logits.split(_LEVEL_SIZES, 1), "bbox_regression": deltas.split(_LEVEL_SIZES, 1)}
    return _stock("RetinaNet").postprocess_detections(outputs, [anchors.split(_LEVEL_SIZES)], [_SIZE[::-1]])


def _check_retinanet(result: Any, *inputs: torch.Tensor) -> None:
    assert_same(on_host(*result), tv.reference.dense_detect(*on_host(*inputs), _SIZE, level_sizes=_LEVEL_SIZES), 1e-5)


def _clustered_outputs() -> tuple[torch.Tensor, ...]:
    """About 20,000 scores pass, in runs of neighboring anchors of one class, as around objects."""
    rng = seeded()
    logits, deltas, anchors, _ = dense_outputs(rng, 1, *_SIZE, _CLASSES, per_cell=9)[0]
    logits -= 5
    for start, c in zip(rng.integers(len(anchors) - 200, size=100), rng.integers(8, size=100), strict=True):
        logits[0, start : start + 200, c] += 10
    return on_gpu(logits, deltas, anchors)


def _without_top_k(library: Any, *inputs: Any) -> Any:
    return library.dense_detect(*inputs, _SIZE, level_sizes=_LEVEL_SIZES, top_k=None)


def _torch_without_top_k(*inputs: torch.Tensor) -> Any:
    with mock.patch.object(_stock("RetinaNet"), "topk_candidates", inputs[0].numel()):
        return _torch_retinanet(*inputs)


def _check_without_top_k(result: Any, *inputs: torch.Tensor) -> None:
    assert_same(on_host(*result), _without_top_k(tv.reference, *on_host(*inputs)), 1e-5)


def _proposals(batch: int) -> Workload:
    return Workload(
        f"fpn proposals, batch {batch}",
        partial(_fpn_inputs, batch),
        partial(tv.fpn_proposal, image_wh=_SIZE),
        _check_proposals,
        {"torchvision": _torch_proposals},
        adopt=lambda logits, deltas, anchors: (logits, deltas, anchors[0]),
    )


def _box_head(batch: int) -> Workload:
    return Workload(
        f"box head {_PROPOSALS}x{_CLASSES}, batch {batch}",
        lambda: on_gpu(*box_head_outputs(seeded(), batch, _PROPOSALS, _CLASSES)[:3]),
        partial(tv.rcnn_detect, image_wh=_SIZE),
        _check_box_head,
        {"torchvision": _torch_box_head},
        adopt=lambda logits, deltas, proposals: (logits, deltas, torch.stack(proposals)),
    )


WORKLOADS = [
    *map(_proposals, (1, 8)),
    *map(_box_head, (1, 8)),
    Workload(
        f"retinanet head {sum(_LEVEL_SIZES)}x{_CLASSES}, batch 1",
        lambda: on_gpu(*dense_outputs(seeded(), 1, *_SIZE, _CLASSES, per_cell=9)[0][:3]),
        partial(tv.dense_detect, image_wh=_SIZE, level_sizes=_LEVEL_SIZES),
        _check_retinanet,
        {"torchvision": _torch_retinanet},
    ),
    Workload(
        f"retinanet head {sum(_LEVEL_SIZES)}x{_CLASSES}, clustered scores, no top-k",
        _clustered_outputs,
        partial(_without_top_k, tv),
        _check_without_top_k,
        {"torchvision": _torch_without_top_k},
    ),
]
