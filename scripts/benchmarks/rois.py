"""RoIAlign, pasted masks and keypoints, at the sizes of torchvision's R-CNNs, and RoIAlign as a way to crop images."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, paste_masks_in_image

import tvm_vision as tv
from tvm_vision.selfcheck.samples import scores
from tvm_vision.selfcheck.samples.rois import FPN_SCALES, indexed_proposals, proposals

from .workload import Workload, on_gpu, seeded

_WIDTH = 1216
_HEIGHT = 800
_CHANNELS = 256
_SAMPLES = 2
_FRAME_4K = 1, 3, 2160, 3840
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


def _squares(n: int, sides: tuple[float, float], width: int, height: int) -> np.ndarray:
    """[n, 4] within an image, with sides in a range."""
    rng = seeded()
    side = rng.uniform(*sides, (n, 1))
    corner = rng.random((n, 2)) * ([width, height] - side)
    return np.hstack([corner, corner + side]).astype("float32")


def _crops(
    name: str,
    shape: tuple[int, int, int, int],
    n: int,
    sides: tuple[float, float],
    output_size: int,
    layout: torch.memory_format = torch.contiguous_format,
) -> Workload:
    """Adaptive sampling of a few large planes. A last digit of a position is worth more at these coordinates."""
    batch, _, height, width = shape
    theirs = partial(torchvision.ops.roi_align, output_size=output_size)

    def make() -> tuple[torch.Tensor, ...]:
        boxes = np.insert(_squares(n, sides, width, height), 0, np.arange(n) % batch, axis=1)
        return _noise(*shape).contiguous(memory_format=layout), *on_gpu(boxes)

    return Workload(
        f"roi_align {name}",
        make,
        partial(tv.roi_align, output_size=output_size),
        lambda found, *inputs: torch.testing.assert_close(found, theirs(*inputs), rtol=0, atol=5e-3),
        {"torchvision": theirs},
    )


def _keypoints(n: int, sides: tuple[float, float], name: str) -> Workload:
    def check(found: torch.Tensor, heatmaps: torch.Tensor, boxes: torch.Tensor) -> None:
        """Neighboring pixels can be within rounding of each other, so a peak may move by one."""
        points, heights = heatmaps_to_keypoints(heatmaps, boxes)
        torch.testing.assert_close(found[..., :2], points[..., :2], rtol=0, atol=1.01)
        _require_close(found[..., 2], heights)

    return Workload(
        f"heatmap_keypoints {name}",
        lambda: (_noise(n, 17, 56, 56), *on_gpu(_squares(n, sides, _WIDTH, _HEIGHT))),
        tv.heatmap_keypoints,
        check,
        {"torchvision": heatmaps_to_keypoints},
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
    _crops("512 of 200 px at 28x28, 1 channel", (16, 1, _HEIGHT, _WIDTH), 512, (200, 200), 28),
    _crops("64 crops at 224x224 of 4K, channels-last", _FRAME_4K, 64, (100, 800), 224, torch.channels_last),
    _crops("20000 of 8 px at 7x7 of 4K", _FRAME_4K, 20000, (8, 8), 7),
    _paste(100),
    _keypoints(1, (750, 750), "1 box of 750 px"),
    _keypoints(100, (30, 300), "100 boxes of 30 to 300 px"),
]
