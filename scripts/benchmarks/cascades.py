"""Viola-Jones: integral images, the two steps of boosting, detection and training.

Detection needs OpenCV 4's cascade files. Without that package, set HAARCASCADES to a folder of them.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tvm_vision as tv
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples.cascades import haar_inputs, labeled_patches, textures

from .workload import Workload, on_gpu, on_host, require, seeded, tenfold

_FEATURES = 16384
_SAMPLES = 6977
_SIDE = 19
_CHECKED = slice(None, None, 61)
_ROUNDS = 200


def _cumsum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(2, dtype=torch.int32).cumsum(1, dtype=torch.int32)


def _check_integral(table: torch.Tensor, x: torch.Tensor) -> None:
    require(torch.equal(table, torch.nn.functional.pad(_cumsum(x), (1, 0, 1, 0))), "the sums are wrong")


def _integral(count: int, height: int, width: int) -> Workload:
    def make() -> tuple[torch.Tensor, ...]:
        return on_gpu(textures(seeded(), count, width, height))

    name = f"integral {count}x{height}x{width}"
    return Workload(name, make, tv.integral_image, _check_integral, {"torch.cumsum": _cumsum})


def _torch_haar(integral: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    table = integral.permute(1, 2, 0).contiguous()
    values = integral.new_zeros(len(features), len(integral))
    for i, (x, y, w, h) in enumerate(features.long().flatten(1, 2).permute(1, 2, 0)):
        values += (1 if i < 2 else -1) * (table[y + h, x + w] - table[y + h, x] - table[y, x + w] + table[y, x])
    return values


def _check_haar(values: torch.Tensor, *inputs: torch.Tensor) -> None:
    require(torch.equal(values, _torch_haar(*inputs)), "the values are wrong")


def _haar_inputs(features: int = _FEATURES, samples: int = _SAMPLES, side: int = _SIDE) -> tuple[torch.Tensor, ...]:
    return on_gpu(*haar_inputs(seeded(), features, samples, side))


def _matrix(features: int, samples: int, side: int) -> Workload:
    name = f"haar matrix {features}x{samples}, {side}x{side}"
    baselines = {"torch": _torch_haar}
    return Workload(name, partial(_haar_inputs, features, samples, side), tv.haar_features, _check_haar, baselines)


def _round_inputs(features: int = _FEATURES) -> tuple[torch.Tensor, ...]:
    values = _torch_haar(*_haar_inputs(features))
    labels = np.arange(_SAMPLES) < _SAMPLES // 3
    weights = 0.5 / np.where(labels, labels.sum(), (~labels).sum())
    return values, values.argsort(stable=True).short(), *on_gpu(labels.astype("uint8"), weights)


def _late_round_inputs(features: int) -> tuple[torch.Tensor, ...]:
    """No feature says anything about the labels, so the best split of each is hardest to find."""
    values, order, labels, weights = _round_inputs(features)
    shuffled = on_gpu(seeded().permutation(_SAMPLES))[0]
    return values, order, labels[shuffled], weights[shuffled] * on_gpu(seeded().lognormal(0, 1, _SAMPLES))[0]


def _torch_round(values: torch.Tensor, order: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> Any:
    signed = torch.where(labels == 1, weights, -weights)
    indices = order.long()
    balance = (2 * signed[indices].cumsum(1) - signed.sum()).abs_()
    return balance[:, :-1].masked_fill_(values.gather(1, indices).diff() == 0, 0).max(1)


def _check_round(stumps: Any, values: torch.Tensor, order: torch.Tensor, *samples: torch.Tensor) -> None:
    expected = tv.reference.best_stumps(*on_host(values[_CHECKED], order[_CHECKED], *samples))
    assert_same(on_host(*(field[_CHECKED] for field in stumps)), expected)


def _late_round(features: int) -> Workload:
    name = f"stump round {features}x{_SAMPLES}, no signal"
    baselines = {"torch": _torch_round}
    return Workload(name, partial(_late_round_inputs, features), tv.best_stumps, _check_round, baselines)


def photographs() -> np.ndarray:
    """Gray 1080 x 1920: scikit-image's photographs side by side, each at its own resolution."""
    from skimage import color, data

    images = [getattr(data, name)() for name in ("astronaut", "coffee", "camera", "rocket", "chelsea", "astronaut")]
    grays = [(255 * color.rgb2gray(p)).round().astype("uint8") if p.ndim == 3 else p for p in images]
    strip = np.hstack([np.pad(gray, ((0, 60), (0, 0)), "reflect")[:360] for gray in grays])
    return np.vstack([np.roll(strip, -1100 * row, 1)[:, :1920] for row in range(3)])


def _detection_inputs() -> tuple[Any, ...]:
    import cv2

    folder = Path(os.environ.get("HAARCASCADES") or cv2.data.haarcascades)
    return *on_gpu(photographs()), tv.Cascade.load(folder / "haarcascade_frontalface_default.xml")


def _check_detection(found: Any, image: torch.Tensor, cascade: tv.Cascade) -> None:
    require(len(found[0]), "no face was found")
    assert_same(on_host(*found), cascade.detect(*on_host(image)))


def _lbp_inputs() -> tuple[Any, ...]:
    from skimage import data

    return *on_gpu(photographs()), tv.Cascade.load(data.lbp_frontal_face_cascade_filename())


def _crowded_inputs() -> tuple[Any, ...]:
    """The first stages alone let over 100,000 windows through."""
    image, cascade = _detection_inputs()
    return image, tv.Cascade(cascade.window, cascade.stages[:5])


def _batch_inputs(batch: int) -> tuple[Any, ...]:
    image, cascade = _detection_inputs()
    return torch.stack([image.roll(97 * b, 1) for b in range(batch)])[..., None], cascade.pack(image), cascade


def _check_batch(found: Any, frames: torch.Tensor, _: Any, cascade: tv.Cascade) -> None:
    boxes, neighbors, count = (field[-1] for field in found)
    _check_detection((boxes[:count], neighbors[:count]), frames[-1], cascade)


def _batch(batch: int) -> Workload:
    name = f"cascade frontalface_default {batch}x1080p, fixed shape"
    return Workload(
        name, partial(_batch_inputs, batch), lambda *given: tv.cascade_detect_batch(*given[:2]), _check_batch
    )


def _training_inputs() -> tuple[torch.Tensor, ...]:
    """Classes so alike that no round of boosting is the last."""
    patches, labels = labeled_patches(seeded(), 10_000, 24, contrast=0.15)
    return on_gpu(patches[labels == 1], patches[labels == 0])


def _check_training(cascade: tv.Cascade, positives: torch.Tensor, negatives: torch.Tensor) -> None:
    require([len(stage.trees) for stage in cascade.stages] == [_ROUNDS], "boosting stopped early")
    hits, false_alarms = (cascade.classify(patches).float().mean() for patches in (positives, negatives))
    require(hits >= 0.995 and false_alarms < 0.9, f"it passes {hits:.1%} and {false_alarms:.1%}")


_MATRIX = f"{_FEATURES}x{_SAMPLES}"
WORKLOADS = [
    *(_integral(*shape) for shape in ((1, 1080, 1920), (1, 2160, 3840), (10000, 24, 24), (16, 721, 1283))),
    Workload(
        f"haar matrix {_MATRIX}",
        _haar_inputs,
        tv.haar_features,
        _check_haar,
        {"torch": _torch_haar},
        adopt=lambda features, integral: (integral, features),
    ),
    _matrix(_FEATURES, _SAMPLES, 24),
    Workload(
        f"stump round {_MATRIX}",
        _round_inputs,
        tv.best_stumps,
        _check_round,
        {"torch": _torch_round},
        case=f"weak round {_MATRIX}",
        adopt=lambda *inputs: inputs[:4],
    ),
    _late_round(_FEATURES),
    Workload(
        "cascade frontalface_default 1080p, scale 1.1",
        _detection_inputs,
        tv.cascade_detect,
        _check_detection,
        synchronizes=True,
    ),
    Workload("cascade LBP frontalface 1080p", _lbp_inputs, tv.cascade_detect, _check_detection, synchronizes=True),
    Workload(
        "cascade of 5 stages 1080p, crowded", _crowded_inputs, tv.cascade_detect, _check_detection, synchronizes=True
    ),
    *map(_batch, (1, 8)),
    Workload(
        f"cascade training, {_ROUNDS} rounds of 162336x10000",
        _training_inputs,
        partial(tv.train_cascade, stages=1, false_alarm_rate=0, max_stumps=_ROUNDS, progress=False),
        _check_training,
        synchronizes=True,
    ),
    *tenfold(lambda k: _integral(1, round(701 * k**0.5), round(1001 * k**0.5))),
    *tenfold(lambda k: _matrix(1500 * k, 9001, 19)),
    *tenfold(lambda k: _late_round(1500 * k)),
]
