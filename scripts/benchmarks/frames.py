"""Calls as programs make them: each has a new size and new data, and is timed once."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from .workload import seeded

_CALLS = 1000
_WARM_UP_CALLS = 50
_CALLS_IN_A_TURN = 100

Inputs = tuple[Any, ...]


@attrs.frozen
class Frames:
    name: str
    sizes: tuple[int, int]
    """The least and the greatest. Each call's size is drawn evenly from between them."""
    make: Callable[[np.random.Generator, int], Inputs]
    """New inputs of a size."""
    ours: Callable[..., Any]
    check: Callable[..., None]
    """`check(result, *inputs)` raises if our result is wrong."""
    peers: Mapping[str, Callable[..., Any]] = attrs.field(factory=dict)

    def compile(self) -> "Frames":
        for size in self.sizes:
            self.ours(*self.make(seeded(), size))
        return self

    def measure(self, wait: Callable[[], Any]) -> dict[str, Any]:
        """The contestants take turns, which shares out the noise of other work on the machine."""
        rng = seeded()
        calls = {"ours": self.ours, **self.peers}
        sizes = rng.integers(*self.sizes, _WARM_UP_CALLS + _CALLS, endpoint=True).tolist()
        frames = [self.make(rng, size) for size in sizes]
        times: dict[str, list[float]] = {name: [] for name in calls}
        for start in range(0, len(frames), _CALLS_IN_A_TURN):
            for name, call in calls.items():
                times[name] += _times(call, frames[start : start + _CALLS_IN_A_TURN], wait)
        for inputs in frames:
            self.check(self.ours(*inputs), *inputs)
        peers = {name: _summary(own[_WARM_UP_CALLS:]) for name, own in times.items()}
        return compared(peers.pop("ours"), peers)


def compared(ours: dict[str, Any], peers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A row of the results, from each contestant's figures."""
    fastest = min(peers, key=lambda name: peers[name]["us"], default=None)
    return {**ours, "fastest_peer": fastest, "ratio": fastest and peers[fastest]["us"] / ours["us"], "peers": peers}


def _times(call: Callable[..., Any], frames: Sequence[Inputs], wait: Callable[[], Any]) -> list[float]:
    times = []
    wait()
    for inputs in frames:
        start = time.perf_counter()
        call(*inputs)
        wait()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def _summary(times: Sequence[float]) -> dict[str, float]:
    return dict(zip(("us", "p99_us"), np.percentile(times, (50, 99)).tolist(), strict=True))
