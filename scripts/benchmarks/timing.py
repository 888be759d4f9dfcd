"""Measuring a call's latency, in microseconds, and its peak memory."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], Any]


def in_turn(function: Callable[[Any], Any], arguments: list[Any]) -> Call:
    """Each call takes the next argument, and then they start over."""
    cycle = itertools.cycle(arguments)
    return lambda: function(next(cycle))


def latency(call: Call, synchronize: Call) -> float:
    """The time of one call and of the synchronization after it."""
    start = time.perf_counter()
    call()
    synchronize()
    return (time.perf_counter() - start) * 1e6


def wall_time(call: Call, synchronize: Call = torch.cuda.synchronize, seconds: float = 0.12) -> float:
    """The median latency of at least three calls over about `seconds`, after a warm-up of a quarter of that."""
    for duration, min_calls in ((seconds / 4, 1), (seconds, 3)):
        times: list[float] = []
        end = time.perf_counter() + duration
        while len(times) < min_calls or time.perf_counter() < end:
            times.append(latency(call, synchronize))
    return statistics.median(times)


def interleaved_medians(calls: Mapping[str, Call], synchronize: Call, repeats: int) -> dict[str, float]:
    """Each call's median latency after one warm-up. They alternate, so that a drift in speed affects all alike."""
    rounds = [{name: latency(call, synchronize) for name, call in calls.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in calls}


def graph_time(call: Call) -> float:
    """The latency of replaying a CUDA graph of the call."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return wall_time(graph.replay)


def peak_bytes(call: Call) -> int:
    """The most memory that a call takes from PyTorch's allocator, its results included."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def kernel_times(call: Call, calls: int) -> dict[str, dict[str, float]]:
    """For each kernel or copy, its time and its launches in one call."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            call()
            torch.cuda.synchronize()
    events = [event for event in trace.key_averages() if event.device_time_total]
    return {e.key[:40]: {"us": round(e.device_time_total / calls, 1), "launches": e.count / calls} for e in events}


def limits() -> tuple[float, float]:
    """The latency of an empty launch, and the bytes that a large copy moves in a microsecond."""
    source, target = (torch.rand(1 << 28, device="cuda") for _ in range(2))
    launch = wall_time(source[:1].zero_)
    return launch, 2 * source.nbytes / (wall_time(partial(target.copy_, source)) - launch)
