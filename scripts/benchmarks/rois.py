"""RoIAlign and pasted masks, at the sizes of torchvision's Mask R-CNN."""

from functools import partial
from typing import Any

import torch
import torchvision
from torchvision.models.detection.roi_heads import paste_masks_in_image

import tvm_vision as tv
from tvm_vision.selfcheck.samples import scores
from tvm_vision.selfcheck.samples.rois import FPN_SCALES, indexed_proposals, proposals

from .workload import Workload, on_gpu, seeded

_WIDTH = 1216
_HEIGHT = 800
_CHANNELS = 256
_SAMPLES = 2
_TOLERANCE = {torch.float32: 5e-4, torch.float16: 3e-3}
"""torchvision's CUDA code fuses the steps of a sample's position, which moves it by a last digit."""


def _require_close(found: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=_TOLERANCE[found.dtype])


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).cuda()


def _multiscale(n: int, side: int, dtype: torch.dtype, batch: int, channels_last: bool = False) -> Workload:
    pooler = torchvision.ops.MultiScaleRoIAlign(list("0123"), side, _SAMPLES)
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def adopt(features: Any, boxes: Any, *_: Any) -> tuple[Any, ...]:
        return [level.contiguous(memory_format=layout) for level in features.values()], boxes

    def make() -> tuple[Any, ...]:
        rng = seeded()
        sizes = [(int(_HEIGHT * scale), int(_WIDTH * scale)) for scale in FPN_SCALES]
        features = {size: _noise(batch, _CHANNELS, *size).to(dtype) for size in sizes}
        return adopt(features, list(on_gpu(*(proposals(rng, n, _WIDTH, _HEIGHT) for _ in range(batch)))))

    def theirs(features: Any, boxes: Any) -> torch.Tensor:
        """It pools in the type of the boxes, as under autocast."""
        return pooler({str(i): level.float() for i, level in enumerate(features)}, boxes, [(_HEIGHT, _WIDTH)] * batch)

    case = f"multiscale roi_align {n} at {side}x{side}, {str(dtype).removeprefix('torch.')}, batch {batch}"
    return Workload(
        case + ", channels-last" * channels_last,
        make,
        partial(tv.multiscale_roi_align, output_size=side, scales=FPN_SCALES, sampling_ratio=_SAMPLES),
        lambda found, *inputs: _require_close(found, theirs(*inputs)),
        {"torchvision": theirs},
        case=case,
        adopt=adopt,
    )


def _single_level() -> Workload:
    options: dict[str, Any] = {"output_size": 7, "spatial_scale": 1 / 16, "sampling_ratio": _SAMPLES}
    theirs = partial(torchvision.ops.roi_align, **options)
    return Workload(
        "roi_align 300 at 7x7 of 1x1024x38x63",
        lambda: (_noise(1, 1024, 38, 63), *on_gpu(indexed_proposals(seeded(), 1, 300, 1000, 600))),
        partial(tv.roi_align, **options),
        lambda found, *inputs: _require_close(found, theirs(*inputs)),
        {"torchvision": theirs},
    )


def _paste(n: int) -> Workload:
    def theirs(masks: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return paste_masks_in_image(masks[:, None], boxes, (_HEIGHT, _WIDTH))[:, 0]

    return Workload(
        f"paste {n} masks into {_HEIGHT}x{_WIDTH}",
        lambda: on_gpu(scores(seeded(), n, 28, 28), proposals(seeded(), n, _WIDTH, _HEIGHT)),
        partial(tv.paste_masks, image_wh=(_WIDTH, _HEIGHT)),
        lambda found, *inputs: _require_close(found, theirs(*inputs)),
        {"torchvision": theirs},
        adopt=lambda masks, boxes: (masks[:, 0], boxes),
    )


_TYPES = torch.float32, torch.float16
WORKLOADS = [
    *(_multiscale(1000, 7, dtype, batch) for dtype in _TYPES for batch in (1, 8)),
    *(_multiscale(1000, 7, dtype, 1, channels_last=True) for dtype in _TYPES),
    *(_multiscale(100, 14, dtype, 1) for dtype in _TYPES),
    _single_level(),
    _paste(100),
]
