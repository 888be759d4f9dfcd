"""Scores are sorted downwards, and integer feature values upwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import tvm_vision as tv

from .frames import Frames, Inputs
from .workload import Workload, require, tenfold


def _normal(rows: int, length: int) -> torch.Tensor:
    return torch.randn(rows, length, device="cuda", generator=torch.Generator("cuda").manual_seed(0))


def _scores(rows: int, length: int) -> torch.Tensor:
    return _normal(rows, length).sub_(2).sigmoid_()


def _features(rows: int, length: int) -> torch.Tensor:
    return _normal(rows, length).mul_(1000).int()


def _any_integers(rows: int, length: int) -> torch.Tensor:
    return _normal(rows, length).view(torch.int32)


def _equal(rows: int, length: int) -> torch.Tensor:
    return torch.full((rows, length), 0.5, device="cuda")


def _periodic(period: int, rows: int, length: int) -> torch.Tensor:
    """As one class's column in a flattened table of scores."""
    x = _scores(rows, length)
    x[:, ::period] += 1
    return x


def _torch_sort(x: torch.Tensor) -> Any:
    return torch.sort(x, stable=True, descending=x.is_floating_point())


def _check(indices: torch.Tensor, x: torch.Tensor) -> None:
    require(torch.equal(indices.long(), _torch_sort(x).indices[..., : indices.shape[-1]]), "the order is wrong")


def _same_width(result: Any) -> dict[str, Any]:
    return {"index_dtype": str(result[1].dtype).removeprefix("torch.")}


def _argsort(kind: str, rows: int, length: int, make: Callable[[int, int], torch.Tensor], note: str = "") -> Workload:
    ours = partial(tv.argsort, descending=kind == "f32")
    baselines = {"torch.sort": _torch_sort}
    name = f"argsort {kind} {rows}x{length}{note}"
    return Workload(name, lambda: (make(rows, length),), ours, _check, baselines, like=_same_width)


def _check_both(result: Any, x: torch.Tensor) -> None:
    _check(result[1], x)
    require(torch.equal(result[0], x.gather(-1, result[1].long())), "the values are wrong")


def _sort(rows: int, length: int) -> Workload:
    name = f"f32 {rows}x{length}"
    ours = partial(tv.sort, descending=True)
    baselines = {"torch.sort": _torch_sort}
    return Workload(
        f"sort {name}",
        lambda: (_scores(rows, length),),
        ours,
        _check_both,
        baselines,
        f"argsort {name}",
        like=_same_width,
    )


def _topk(k: int, rows: int, length: int, make: Callable[[int, int], torch.Tensor], note: str = "") -> Workload:
    return Workload(
        f"topk {k} of {rows}x{length}{note}",
        lambda: (make(rows, length),),
        partial(tv.topk, k=k),
        _check_both,
        {"torch.topk": partial(torch.topk, k=k)},
        adopt=lambda x, *_: (x,),
        like=_same_width,
        is_comparable=lambda result: bool((result[0].diff() <= 0).all()),
    )


def _new_scores(rng: np.random.Generator, n: int) -> Inputs:
    generator = torch.Generator("cuda").manual_seed(int(rng.integers(1 << 62)))
    return (torch.randn(n, device="cuda", generator=generator).sub_(2).sigmoid_(),)


FRAMES = [
    *(
        Frames(
            f"{function.__name__} of {least:,} to {most:,} scores",
            (least, most),
            _new_scores,
            partial(function, descending=True),
            check,
            {"torch.sort": _torch_sort},
        )
        for function, check in ((tv.argsort, _check), (tv.sort, _check_both))
        for least, most in ((100, 1000), (200_000, 1_000_000))
    ),
    Frames(
        "topk 100 of 1,000 to 9,000 scores",
        (1000, 9000),
        _new_scores,
        partial(tv.topk, k=100),
        _check_both,
        {"torch.topk": partial(torch.topk, k=100)},
    ),
]
WORKLOADS = [
    *(_argsort("f32", *shape, _scores) for shape in ((1, 21546), (80, 10647), (1, 1048576))),
    *(_sort(*shape) for shape in ((1, 21546), (80, 10647), (1, 1048576))),
    *(_argsort("i32", *shape, _features) for shape in ((162336, 1024), (16384, 6977))),
    _argsort("i32", 16384, 6977, _any_integers, ", all 32 bits"),
    _argsort("f32", 1, 1048576, _equal, ", all equal"),
    _argsort("f32", 1, 10485760, _scores),
    *(_topk(*sizes, _scores) for sizes in ((1000, 8, 200000), (300, 8, 672000), (100, 32, 24000), (1000, 1, 2000000))),
    _topk(1000, 8, 200000, _equal, ", all equal"),
    _topk(1000, 8, 2000000, _scores),
    *(_topk(1000, 1, 1310715, partial(_periodic, period), f", period {period}") for period in (132, 133)),
    *tenfold(lambda k: _argsort("f32", 1, 500009 * k, _scores)),
    *tenfold(lambda k: _argsort("f32", 300 * k, 3001, _scores)),
    *tenfold(lambda k: _topk(300, 3, 70001 * k, _scores)),
]
