"""What a row of the benchmark is made of."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch


@attrs.frozen
class Workload:
    name: str
    make: Callable[[], tuple[Any, ...]]
    """Seeded inputs, on the GPU."""
    ours: Callable[..., Any]
    """The public call, given the inputs."""
    check: Callable[..., None]
    """`check(result, *inputs)` raises if our result is wrong."""
    baselines: Mapping[str, Callable[..., Any]] = attrs.field(factory=dict)
    """Other libraries' calls that do the same work, by the library's name."""
    case: str = attrs.Factory(lambda self: self.name, takes_self=True)
    """The external case that, if it is loaded, supplies the inputs and the baselines instead."""
    adopt: Callable[..., tuple[Any, ...]] = lambda *inputs: inputs
    """Our inputs, from those of that case."""
    like: Callable[[Any], dict[str, Any]] = lambda result: {}
    """Options of `ours` that make it do what the fastest baseline did, given that baseline's result."""
    is_comparable: Callable[[Any], bool] = lambda result: True
    """Whether a baseline counts, given its result. An unsorted top-k does not."""
    synchronizes: bool = False
    """Whether `ours` synchronizes, so that it cannot be captured in a CUDA graph."""
    tenth: str | None = None
    """The name of the workload that this one is ten times the size of."""


def tenfold(make: Callable[[int], Workload]) -> tuple[Workload, Workload]:
    """`make(1)` and `make(10)`, which are reported side by side."""
    small = make(1)
    return small, attrs.evolve(make(10), tenth=small.name)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def on_gpu(*arrays: np.ndarray) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(np.ascontiguousarray(array)).cuda() for array in arrays)


def on_host(*tensors: torch.Tensor) -> tuple[np.ndarray, ...]:
    return tuple(tensor.cpu().numpy() for tensor in tensors)


def seeded() -> np.random.Generator:
    return np.random.default_rng(0)


def require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)
