"""The proposal layer of Faster R-CNN for 600 x 1000 images: the best 6000 boxes in, 300 out."""

from functools import cache, partial
from typing import Any

import torch
import torchvision

import tvm_vision as tv
from tvm_vision.api.rcnn.proposal import base_anchors
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import rpn_outputs

from .workload import Workload, on_gpu, on_host, seeded, tenfold

_SCALES = (8, 16, 32)
_RATIOS = (0.5, 1, 2)
_HEIGHT = 38
_WIDTH = 63


@cache
def _anchors() -> tuple[torch.Tensor, torch.Tensor]:
    """The centers and sizes of all anchors, which the PyTorch version keeps on the GPU."""
    (anchors,) = on_gpu(base_anchors(_SCALES, _RATIOS, 16, "float32"))
    y, x = torch.meshgrid(*(16 * torch.arange(n, device="cuda") for n in (_HEIGHT, _WIDTH)), indexing="ij")
    centers = (torch.stack([x, y], -1)[:, :, None] + (anchors[:, :2] + anchors[:, 2:]) / 2).flatten(0, 2)
    return centers, (anchors[:, 2:] - anchors[:, :2] + 1).repeat(_HEIGHT * _WIDTH, 1)


def _torch_proposal(cls_prob: torch.Tensor, bbox_pred: torch.Tensor, im_info: torch.Tensor) -> list[torch.Tensor]:
    """The layer as it is usually written, without MXNet's padding."""
    centers, sizes = _anchors()
    scores, best = cls_prob[:, cls_prob.shape[1] // 2 :].permute(0, 2, 3, 1).flatten(1).topk(6000)
    deltas = bbox_pred.permute(0, 2, 3, 1).reshape(len(best), -1, 4).take_along_dim(best[..., None], 1)
    middle = centers[best] + deltas[..., :2] * sizes[best]
    reach = deltas[..., 2:].exp() * sizes[best] / 2
    boxes = torch.cat([middle - reach, middle + reach], -1).clamp(min=0).minimum(im_info[:, None, [1, 0, 1, 0]] - 1)
    return [b[torchvision.ops.nms(b, s, 0.7)[:300]] for b, s in zip(boxes, scores, strict=True)]


def _check(result: Any, *inputs: torch.Tensor) -> None:
    assert_same(on_host(*result), tv.reference.proposal(*on_host(*inputs), scales=_SCALES), 1e-5)


def _inputs(batch: int) -> tuple[torch.Tensor, ...]:
    return on_gpu(*rpn_outputs(seeded(), batch, 9, _WIDTH, _HEIGHT))


def _proposal(batch: int) -> Workload:
    name = f"proposal {_HEIGHT}x{_WIDTH}x9, batch {batch}"
    baselines = {"torch+torchvision": _torch_proposal}
    return Workload(name, partial(_inputs, batch), partial(tv.proposal, scales=_SCALES), _check, baselines, case="")


WORKLOADS = [_proposal(1), _proposal(8), *tenfold(lambda k: _proposal(3 * k))]
