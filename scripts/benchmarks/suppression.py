"""NMS at IoU 0.5, on a detector's clusters and on the inputs that are hardest for one method or another."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision

import tvm_vision as tv
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import batch_of_boxes, clustered_boxes, scores

from .frames import Frames, Inputs
from .workload import Workload, on_gpu, on_host, require, seeded, tenfold

_IOU = 0.5


def _clusters(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = seeded()
    return clustered_boxes(rng, n), scores(rng, n)


def _row(step: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Squares of side 10, each a step to the right of the last, with falling scores."""
    boxes = np.array([0, 0, 10, 10]) + np.arange(n)[:, None] * np.array([step, 0, step, 0])
    return boxes.astype("float32"), np.arange(n, 0, -1, dtype="float32")


def _equal_scores(n: int) -> tuple[np.ndarray, np.ndarray]:
    return _clusters(n)[0], np.ones(n, "float32")


def check_kept(kept: torch.Tensor, boxes: torch.Tensor, values: torch.Tensor, *rest: Any) -> None:
    """Greedy NMS has one solution: in order of score, a box is kept just when no kept box before it suppresses it."""
    *labels, threshold = rest
    order = values.argsort(stable=True, descending=True)
    rank = order.argsort()
    is_suppressed = torch.zeros_like(values, dtype=torch.bool)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    for some in kept[:, None].split(512):
        sides = torch.minimum(boxes[some, 2:], boxes[:, 2:]) - torch.maximum(boxes[some, :2], boxes[:, :2])
        common = sides.clamp_(min=0).prod(-1)
        suppresses = (common / (areas[some] + areas - common) > threshold) & (rank[some] < rank)
        is_suppressed |= (suppresses & (labels[0][some] == labels[0]) if labels else suppresses).any(0)
    require(torch.equal(kept, order[~is_suppressed[order]]), "this is not the greedy result")


def as_columns(rng: np.random.Generator, n: int, device: str = "cuda") -> Inputs:
    """Boxes and scores as views of one table, whose last column would be the class."""
    table = torch.tensor(np.hstack([clustered_boxes(rng, n), scores(rng, n, 2)]), device=device)
    return table[:, :4], table[:, 4]


def _as_arrays(rng: np.random.Generator, n: int) -> Inputs:
    return on_gpu(clustered_boxes(rng, n), scores(rng, n))


def _on_cupy(rng: np.random.Generator, n: int) -> Inputs:
    import cupy

    return cupy.asarray(clustered_boxes(rng, n)), cupy.asarray(scores(rng, n)), _IOU


def _check_cupy(*values: Any) -> None:
    check_kept(*map(torch.from_dlpack, values[:-1]), values[-1])


def _frames(name: str, sizes: tuple[int, int], make: Callable[[np.random.Generator, int], Inputs]) -> Frames:
    operator = name.split()[0]
    baselines = {"torchvision": getattr(torchvision.ops, operator)}
    return Frames(name.format(*sizes), sizes, make, getattr(tv, operator), check_kept, baselines)


def _nms(n: int, make: Callable[[int], tuple[np.ndarray, np.ndarray]] = _clusters, note: str = "") -> Workload:
    baselines = {"torchvision": torchvision.ops.nms}
    return Workload(
        f"nms {n}{note}", lambda: (*on_gpu(*make(n)), _IOU), tv.nms, check_kept, baselines, synchronizes=True
    )


def _dense(batch: int, n: int, classes: int, candidates: int) -> Inputs:
    """About the given number of an image's scores exceed 0.5."""
    rng = seeded()
    generator = torch.Generator("cuda").manual_seed(0)
    table = torch.rand(batch, n, classes, device="cuda", generator=generator).mul_(n * classes / candidates)
    return *on_gpu(batch_of_boxes(rng, batch, n)), table.add_(1).reciprocal_(), 0.7, 0.5


def _multiclass(name: str, *sizes: int) -> Workload:
    def ours(boxes: torch.Tensor, table: torch.Tensor, iou: float, score: float) -> Any:
        return tv.multiclass_nms(boxes, table, iou, score_threshold=score)

    def check(found: Any, boxes: torch.Tensor, table: torch.Tensor, iou: float, score: float) -> None:
        """Lower scores than the last that was reported can change nothing, and would slow the reference down."""
        score = max(score, float(np.nextafter(found.scores[-1, -1].item(), 0, dtype="float32")))
        expected = tv.reference.multiclass_nms(*on_host(boxes[-1:], table[-1:]), iou, score_threshold=score)
        assert_same(on_host(*(field[-1:] for field in found)), expected)

    return Workload(f"multiclass_nms {name}", partial(_dense, *sizes), ours, check)


def crowd(n: int, objects: int, jitter: float) -> tuple[np.ndarray, np.ndarray]:
    """Candidates around objects, with corners off by about `jitter` of the size. At 0.03, one box of each is kept."""
    rng = seeded()
    boxes = clustered_boxes(rng, objects, 1)[np.arange(n) % objects]
    boxes += np.tile(boxes[:, 2:] - boxes[:, :2], 2) * rng.normal(0, jitter, (n, 4))
    return boxes, scores(rng, n)


def _one_class(n: int, objects: int, jitter: float, max_output: int, classes: int = 1) -> Workload:
    """All candidates are in the first class, as in a crowd of people."""

    def make() -> Inputs:
        boxes, values = on_gpu(*crowd(n, objects, jitter))
        return boxes[None], torch.nn.functional.pad(values[None, :, None], (0, classes - 1))

    def our_nms(boxes: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        return tv.nms(boxes[0], table[0, :, 0], _IOU, score_threshold=0, max_output=max_output)

    def check(found: Any, boxes: torch.Tensor, table: torch.Tensor) -> None:
        kept = tv.nms(boxes[0], table[0, :, 0], _IOU)
        check_kept(kept, boxes[0], table[0, :, 0], _IOU)
        require(torch.equal(found.indices[0, : found.count[0]].long(), kept[:max_output]), "other boxes were kept")

    name = f"multiclass_nms 1x{n}x{classes}, one class around {objects} objects, jitter {jitter}, best {max_output}"
    ours = partial(tv.multiclass_nms, iou_threshold=_IOU, score_threshold=0, max_output=max_output)
    return Workload(name, make, ours, check, {"our nms": our_nms})


_HARD: dict[str, Callable[[int], tuple[np.ndarray, np.ndarray]]] = {
    "no overlaps": partial(_row, 20),
    "all identical": partial(_row, 0),
    "equal scores": _equal_scores,
    "one chain": partial(_row, 3),
}

FRAMES = [
    *(
        _frames("nms of {:,} to {:,} boxes", sizes, lambda rng, n: (*_as_arrays(rng, n), _IOU))
        for sizes in ((10, 300), (300, 2000), (3000, 6000))
    ),
    *(
        _frames(
            "batched_nms of {:,} to {:,} boxes, 80 classes",
            sizes,
            lambda rng, n: (*_as_arrays(rng, n), *on_gpu(rng.integers(80, size=n)), _IOU),
        )
        for sizes in ((10, 300), (300, 2000))
    ),
    _frames("nms of 1,000 boxes, as columns", (1000, 1000), lambda rng, n: (*as_columns(rng, n), _IOU)),
    _frames(
        "nms of 1,000 boxes, new threshold", (1000, 1000), lambda rng, n: (*_as_arrays(rng, n), rng.uniform(0.4, 0.6))
    ),
]
if importlib.util.find_spec("cupy"):
    FRAMES.append(Frames("nms of 1,000 boxes, on CuPy arrays", (1000, 1000), _on_cupy, tv.nms, _check_cupy))

WORKLOADS = [
    *(_nms(n) for n in (1000, 6000, 20000, 100000)),
    *(_nms(n, make, f", {name}") for name, make in _HARD.items() for n in (1000, 20000)),
    Workload(
        "batched_nms 10000, 80 classes",
        lambda: (*on_gpu(*_clusters(10000), seeded().integers(80, size=10000)), _IOU),
        tv.batched_nms,
        check_kept,
        {"torchvision": torchvision.ops.batched_nms},
        synchronizes=True,
    ),
    *(
        _multiclass(f"{batch}x8400x80, score {score}, IoU 0.7", batch, 8400, 80, candidates)
        for batch in (1, 32)
        for score, candidates in ((0.25, 400), (0.001, 8000))
    ),
    _multiclass("8x8400x1203, 200,000 candidates an image", 8, 8400, 1203, 200_000),
    _multiclass("1x200x20000, all passing", 1, 200, 20000, 200 * 20000),
    _multiclass("8x200700x80, 442 candidates an image", 8, 200700, 80, 442),
    *(_one_class(n, 250, jitter, 300) for jitter in (0.03, 0.12) for n in (3000, 30_000, 100_000)),
    _one_class(8400, 250, 0.03, 300, classes=80),
    _one_class(30_000, 2000, 0.03, 3000),
    _one_class(30_000, 30_000, 0, 30_000),
    *tenfold(lambda k: _nms(3500 * k)),
]
