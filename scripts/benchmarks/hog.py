"""The people detector's geometry on a 1080p image, with random weights.

At one scale the result is every window's score. Over the pyramid it is the few hundred best windows, which takes all
the scores too, and synchronizes for their number. OpenCV's CUDA HOG stops at the scores, and leaves them on the GPU.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

import tvm_vision as tv
from tvm_vision.reference.images.pyramid import resize
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import linear_svm, random_image

from .workload import Workload, on_gpu, on_host, require, seeded, tenfold

_WIDTH = 1920
_HEIGHT = 1080
_HITS = 200
_CROPS = 10_000
_CHANNELS = {"gray": (), "BGRA": (4,)}
_CHECKED_LEVELS = (9, 26, 43)


def _inputs(color: str, width: int = _WIDTH, height: int = _HEIGHT) -> tuple[torch.Tensor, ...]:
    return on_gpu(random_image(seeded(), width, height, *_CHANNELS[color]), linear_svm(seeded()))


def _adopt(image: torch.Tensor, weights: torch.Tensor, bias: float, _: Any) -> tuple[torch.Tensor, ...]:
    """OpenCV's CUDA HOG has its weights in "rows" order."""
    return image, torch.cat([weights.transpose(0, 1).flatten(), weights.new_tensor([bias])])


def _with_threshold(image: torch.Tensor, svm: torch.Tensor) -> tuple[Any, ...]:
    """Adds a threshold that about `_HITS` windows pass, and that no score is close to."""
    scores = tv.hog_detect(image, svm, hit_threshold=-np.inf, group_threshold=0)[1].topk(_HITS + 20).values[_HITS:]
    widest = int(scores.diff().argmin())
    return image, svm, float(scores[widest : widest + 2].mean())


def _detect(image: Any, svm: Any, threshold: float, group_threshold: int) -> tuple[Any, Any]:
    return tv.hog_detect(image, svm, hit_threshold=threshold, group_threshold=group_threshold)


def _check_scores(result: torch.Tensor, *inputs: torch.Tensor) -> None:
    assert_same(on_host(result)[0], tv.reference.hog_scores(*on_host(*inputs)), 1e-5)


def _check_detections(result: Any, image: Any, svm: Any, threshold: float, group_threshold: int) -> None:
    """The reference would take a minute, so it checks some levels, and the CPU schedule checks them all."""
    image, svm = on_host(image, svm)
    assert_same(on_host(*result), _detect(image, svm, threshold, group_threshold), 1e-5)
    for level in () if group_threshold else _CHECKED_LEVELS:
        scores = tv.reference.hog_scores(
            resize(image, (round(_WIDTH / 1.05**level), round(_HEIGHT / 1.05**level))), svm
        )
        is_found = np.isclose(scores[scores >= threshold, None], on_host(*result)[1], rtol=0, atol=1e-5).any(1)
        require(is_found.all(), f"a hit of level {level} is missing")


def _detect_batch(image: Any, svm: Any, threshold: float) -> Any:
    return tv.hog_detect_batch(image[None, ..., None], svm, hit_threshold=threshold)


def _check_batch(result: Any, image: Any, svm: Any, threshold: float) -> None:
    boxes, scores, count = (field[0] for field in result)
    _check_detections((boxes[:count], scores[:count]), image, svm, threshold, 2)


def _crops() -> tuple[torch.Tensor, ...]:
    (sample,) = on_gpu(random_image(seeded(), 64, 128 * 100).reshape(100, 128, 64, 1))
    return (sample.repeat(_CROPS // 100, 1, 1, 1),)


def _check_crops(result: torch.Tensor, crops: torch.Tensor) -> None:
    assert_same(on_host(result[::333])[0], tv.reference.hog(*on_host(crops[::333])), 1e-5)


def _one_scale(width: int, height: int) -> Workload:
    name = f"hog {height}x{width} gray, one scale"
    return Workload(name, partial(_inputs, "gray", width, height), tv.hog_scores, _check_scores)


def _pyramid(color: str, group_threshold: int) -> Workload:
    case = f"hog 1080p {color}, 44 levels"
    return Workload(
        case + ", grouped" * bool(group_threshold),
        lambda: _with_threshold(*_inputs(color)),
        partial(_detect, group_threshold=group_threshold),
        partial(_check_detections, group_threshold=group_threshold),
        case=case,
        synchronizes=True,
        adopt=lambda *inputs: _with_threshold(*_adopt(*inputs)),
    )


WORKLOADS = [
    *(
        Workload(f"hog 1080p {color}, one scale", partial(_inputs, color), tv.hog_scores, _check_scores, adopt=_adopt)
        for color in _CHANNELS
    ),
    *(_pyramid(color, group_threshold) for group_threshold in (0, 2) for color in _CHANNELS),
    Workload(
        "hog 1080p gray, 44 levels, fixed shape", lambda: _with_threshold(*_inputs("gray")), _detect_batch, _check_batch
    ),
    Workload(f"hog descriptors of {_CROPS} gray crops", _crops, tv.hog, _check_crops),
    *tenfold(lambda k: _one_scale(round(641 * k**0.5), round(479 * k**0.5))),
]
