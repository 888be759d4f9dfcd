"""The region layer, and YOLOv3 at 416 x 416 with 80 classes from raw heads to detections."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision

import tvm_vision as tv
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import YOLO_ANCHORS, yolo_head

from .frames import Frames, Inputs
from .workload import Workload, on_gpu, on_host, require, seeded, tenfold

_CUT = 0.25
_SIDE = 416
_GRIDS = (13, 26, 52)
_CHANNELS = 85
_ANCHORS = np.array(YOLO_ANCHORS, "float32")


def _torch_decode(x: torch.Tensor, anchors: torch.Tensor, activation: str) -> tuple[torch.Tensor, ...]:
    """Centers, sizes, objectness and class scores of an NHWC head."""
    side = x.shape[1]
    x = x.unflatten(3, (len(anchors), -1))
    steps = torch.arange(side, device="cuda")
    cells = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)[:, :, None]
    objectness = x[..., 4:5].sigmoid()
    classes = x[..., 5:].softmax(-1) if activation == "softmax" else x[..., 5:].sigmoid()
    return (x[..., :2].sigmoid() + cells) / side, x[..., 2:4].exp() * anchors / side, objectness, objectness * classes


def _region(side: int, count: int, activation: str, layout: str = "NHWC") -> Workload:
    options: dict[str, Any] = {"activation": activation, "layout": layout}
    channels_last = (0, 1, 2, 3) if layout == "NHWC" else (0, 2, 3, 1)

    def make() -> tuple[torch.Tensor, ...]:
        x = yolo_head(seeded(), 8, count, 80, side, side)
        return on_gpu(
            x.transpose(0, 2, 3, 1) if layout == "NHWC" else x, seeded().uniform(1, 9, (count, 2)).astype("f")
        )

    def baseline(x: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
        *box, scores = _torch_decode(x.permute(channels_last), anchors, activation)
        return torch.cat([*box, scores * (scores > _CUT)], -1)

    def check(rows: torch.Tensor, *inputs: torch.Tensor) -> None:
        x, anchors = on_host(*inputs)
        expected = tv.reference.region(x, anchors, **options)
        is_score = np.arange(_CHANNELS) >= 5
        is_right = np.isclose(rows.cpu(), np.where(is_score & (expected <= _CUT), 0, expected), 1e-5, 1e-5)
        require((is_right | np.isclose(expected, _CUT, 0, 1e-5)).all(), "the rows differ from the reference")

    return Workload(
        f"region 8x{side}x{side}x{count * _CHANNELS} {activation}{', NCHW' * (layout == 'NCHW')}",
        make,
        partial(tv.region, class_threshold=_CUT, **options),
        check,
        {"torch": baseline},
        adopt=lambda x, anchors, scale, _: (x, anchors * side / scale),
    )


def _heads(batch: int, score: float) -> tuple[Any, ...]:
    rng = seeded()
    heads = [yolo_head(rng, batch, 3, 80, side, side) for side in _GRIDS]
    for head in heads:
        head[:, 4::_CHANNELS] = rng.normal(-11, 3, head[:, 4::_CHANNELS].shape)
    return list(on_gpu(*heads)), score


def _raw_heads(activated: torch.Tensor, score: float) -> tuple[Any, ...]:
    """From [B, 3, 85, cells of all heads], with sigmoids applied, back to what the network wrote."""
    logits = activated.double().logit(1e-12).float()
    logits[:, :, 2:4] = activated[:, :, 2:4]
    parts = zip(logits.flatten(1, 2).split([side * side for side in _GRIDS], 2), _GRIDS, strict=True)
    return [part.unflatten(2, (side, side)).contiguous() for part, side in parts], score


def _torch_yolo(heads: list[torch.Tensor], score: float) -> list[torch.Tensor]:
    anchors = [head.new_tensor(sizes * head.shape[2] / _SIDE) for head, sizes in zip(heads, _ANCHORS, strict=True)]
    decoded = [_torch_decode(head.permute(0, 2, 3, 1), a, "sigmoid") for head, a in zip(heads, anchors, strict=True)]
    center, size, _, scores = (
        torch.cat([part.flatten(1, 3) for part in parts], 1) for parts in zip(*decoded, strict=True)
    )
    kept = []
    for boxes, table in zip(torch.cat([center - size / 2, center + size / 2], -1), scores, strict=True):
        box, label = torch.where(table > score)
        kept.append(boxes[box[torchvision.ops.batched_nms(boxes[box], table[box, label], label, 0.45)]])
    return kept


def _yolo(batch: int, score: float, max_output: int) -> Workload:
    """The baselines return every detection, so `max_output` has to be large enough for them all."""

    def run(library: Any, heads: list[Any], score: float) -> Any:
        return library.yolo_detect(heads, _ANCHORS, (_SIDE, _SIDE), score_threshold=score, max_output=max_output)

    def check(found: Any, heads: list[torch.Tensor], score: float) -> None:
        found, expected = tv.Detections(*on_host(*found)), run(tv.reference, list(on_host(*heads)), score)
        require(0 < found.count.max() < max_output, f"{found.count.max()} detections do not suit {max_output} rows")
        for b in range(batch):
            ours, theirs = ({*zip(d.indices[b], d.classes[b], strict=True)} for d in (found, expected))
            # A score or an IoU within rounding of its threshold may fall either way.
            require(len(ours ^ theirs) <= len(theirs) // 1000, f"{len(ours ^ theirs)} detections differ")
        require((np.diff(found.scores) <= 0).all(), "the scores are out of order")

    name = f"yolov3 score {score}, batch {batch}"
    baselines = {"torch+torchvision": _torch_yolo}
    return Workload(name, partial(_heads, batch, score), partial(run, tv), check, baselines, adopt=_raw_heads)


def _nms_free(batch: int, n: int, passing: float) -> Workload:
    """Unsorted rows, of which the given fraction pass the threshold."""

    def make() -> Inputs:
        rows = seeded().random((batch, n, 6), "float32") * np.array([300, 300, 640, 640, 1, 80], "float32")
        rows[..., 4] **= np.log(_CUT) / np.log(1 - passing)
        return on_gpu(rows)

    def baseline(rows: torch.Tensor) -> list[torch.Tensor]:
        best = rows.take_along_dim(rows[..., 4].topk(300).indices[..., None], 1)
        return [image[image[:, 4] > _CUT] for image in best]

    def check(found: Any, rows: torch.Tensor) -> None:
        assert_same(on_host(*found), tv.reference.yolov10_detect(*on_host(rows), (640, 640), score_threshold=_CUT))

    ours = partial(tv.yolov10_detect, input_wh=(640, 640), score_threshold=_CUT)
    return Workload(f"yolov10_detect {batch}x{n}, {passing:.0%} passing", make, ours, check, {"torch": baseline})


def _new_image(rng: np.random.Generator, width: int) -> Inputs:
    """Heads as `_heads` makes them, and the size of the image that they are from."""
    generator = torch.Generator("cuda").manual_seed(int(rng.integers(1 << 62)))
    heads = [torch.randn(3, _CHANNELS, side, side, device="cuda", generator=generator).mul_(1.5) for side in _GRIDS]
    for head in heads:
        head[:, 2:4] *= 0.3
        head[:, 4].mul_(2).sub_(11)
        head[:, 5:] -= 1.5
    return [head.view(1, -1, *head.shape[2:]) for head in heads], (width, int(width * rng.uniform(0.5, 1.5)))


def _in_image(heads: Sequence[Any], image_wh: Any) -> Any:
    return tv.yolo_detect(heads, _ANCHORS, (_SIDE, _SIDE), image_wh=image_wh)


def _check_image(found: Any, heads: list[torch.Tensor], image_wh: tuple[int, int]) -> None:
    """The reference would take minutes for this many calls, so it checks one in twenty."""
    if image_wh[0] % 20 == 0:
        expected = tv.reference.yolo_detect(on_host(*heads), _ANCHORS, (_SIDE, _SIDE), image_wh=image_wh)
        assert_same(on_host(*found), expected, 1e-5)


FRAMES = [
    Frames(
        "yolo_detect, new image_wh",
        (320, 4000),
        _new_image,
        _in_image,
        _check_image,
        {
            "ours, fixed image_wh": lambda heads, _: _in_image(heads, (1920, 1080)),
            "ours, no image_wh": lambda heads, _: _in_image(heads, None),
        },
    )
]
WORKLOADS = [
    _region(76, 3, "sigmoid"),
    _region(76, 3, "sigmoid", "NCHW"),
    _region(13, 5, "softmax"),
    *(_yolo(batch, score, max_output) for score, max_output in ((0.25, 300), (0.001, 16384)) for batch in (1, 8)),
    *(_nms_free(4, n, passing) for n in (8400, 65536) for passing in (0.01, 0.75)),
    *tenfold(lambda k: _region(round(19 * k**0.5), 3, "sigmoid")),
    *tenfold(lambda k: _yolo(3 * k, 0.05, 2000)),
]
