"""Calls as applications make them: each has a new size and new data, and is timed once."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from .timing import Call, latency
from .workload import seeded

_CALLS = 1000
_WARM_UP_CALLS = 50
_CALLS_PER_ROUND = 100

Inputs = tuple[Any, ...]


@attrs.frozen
class Frames:
    name: str
    sizes: tuple[int, int]
    """The minimum and the maximum. Each call's size is drawn uniformly between them."""
    make: Callable[[np.random.Generator, int], Inputs]
    """New inputs of a size."""
    ours: Callable[..., Any]
    check: Callable[..., None]
    """`check(result, *inputs)` raises if our result is wrong."""
    baselines: Mapping[str, Callable[..., Any]] = attrs.field(factory=dict)

    def compile(self) -> "Frames":
        for size in self.sizes:
            self.ours(*self.make(seeded(), size))
        return self

    def measure(self, synchronize: Call) -> dict[str, Any]:
        """The libraries alternate, which spreads the noise of other work on the machine over all of them."""
        rng = seeded()
        calls = {"ours": self.ours, **self.baselines}
        sizes = rng.integers(*self.sizes, _WARM_UP_CALLS + _CALLS, endpoint=True).tolist()
        frames = [self.make(rng, size) for size in sizes]
        times: dict[str, list[float]] = {name: [] for name in calls}
        for start in range(0, len(frames), _CALLS_PER_ROUND):
            for name, call in calls.items():
                times[name] += _times(call, frames[start : start + _CALLS_PER_ROUND], synchronize)
        for inputs in frames:
            self.check(self.ours(*inputs), *inputs)
        baselines = {name: _summary(samples[_WARM_UP_CALLS:]) for name, samples in times.items()}
        return compared(baselines.pop("ours"), baselines)


def compared(ours: dict[str, Any], baselines: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A row of the results, from our figures and each baseline's."""
    fastest = min(baselines, key=lambda name: baselines[name]["us"], default=None)
    return {
        **ours,
        "fastest_baseline": fastest,
        "ratio": fastest and baselines[fastest]["us"] / ours["us"],
        "baselines": baselines,
    }


def _times(call: Callable[..., Any], frames: Sequence[Inputs], synchronize: Call) -> list[float]:
    synchronize()
    return [latency(partial(call, *inputs), synchronize) for inputs in frames]


def _summary(times: Sequence[float]) -> dict[str, float]:
    return dict(zip(("us", "p99_us"), np.percentile(times, (50, 99)).tolist(), strict=True))
