"""Checking and timing workloads. Times are in microseconds."""

import importlib
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .workload import Workload, tensors_in

FORMAT = 1
Call = Callable[[], Any]


def load_cases(folder: Path) -> dict[str, Any]:
    """A folder's `cases.CASES`. Each has a `name`, `make()`, a dict of `peers` and `check(peer, result, *inputs)`."""
    folder = folder.resolve()
    sys.path.insert(0, str(folder.parent))
    return {case.name: case for case in importlib.import_module(f"{folder.name}.cases").CASES}


def wall_time(call: Call) -> float:
    """The median time of a warm call and the wait after it."""
    for seconds in (0.05, 0.25):
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def peak_bytes(call: Call) -> int:
    """The most memory that a call takes from PyTorch's allocator, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def kernel_times(call: Call, calls: int = 5) -> dict[str, dict[str, float]]:
    """For each kernel or copy, its time and its launches in one call."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            call()
            torch.cuda.synchronize()
    events = [event for event in trace.key_averages() if event.device_time_total]
    return {e.key: {"us": round(e.device_time_total / calls, 1), "launches": e.count / calls} for e in events}


class Row:
    """A workload with its inputs made, and with everything that it calls compiled."""

    def __init__(self, workload: Workload, case: Any) -> None:
        self.workload, self._case = workload, case
        self._peer_inputs = (case or workload).make()
        self.inputs = workload.adopt(*self._peer_inputs) if case else self._peer_inputs
        self.peers = {name: partial(peer, *self._peer_inputs) for name, peer in (case or workload).peers.items()}
        self.ours: Call = partial(workload.ours, *self.inputs)
        self.ours()

    def measure(self, launch: float, bandwidth: float) -> dict[str, Any]:
        peers = {}
        for name, call in self.peers.items():
            if self._case:
                self._case.check(name, call(), *self._peer_inputs)
            peers[name] = {"us": wall_time(call), "peak_bytes": peak_bytes(call)}
        fastest = min(peers, key=lambda name: peers[name]["us"], default=None)
        if fastest:
            self.ours = partial(self.ours, **self.workload.like(self.peers[fastest]()))
        result = self.ours()
        self.workload.check(result, *self.inputs)
        us, moved = wall_time(self.ours), sum(tensor.nbytes for tensor in tensors_in([self.inputs, result]))
        return {
            "us": us,
            "peak_bytes": peak_bytes(self.ours),
            "floor_us": max(launch, moved / bandwidth),
            "fastest_peer": fastest,
            "ratio": peers[fastest]["us"] / us if fastest else None,
            "peers": peers,
        }


def measure(workloads: Sequence[Workload], cases: Mapping[str, Any]) -> dict[str, Any]:
    # Threads let the compilers run side by side.
    with ThreadPoolExecutor() as pool:
        pending = [pool.submit(Row, workload, cases.get(workload.case)) for workload in workloads]
    launch, bandwidth = _limits()
    rows: list[dict[str, Any]] = []
    for workload, row in zip(workloads, pending, strict=True):
        print(f"measuring {workload.name}", file=sys.stderr, flush=True)
        try:
            rows.append({"name": workload.name, **row.result().measure(launch, bandwidth)})
        except Exception as error:
            traceback.print_exc()
            rows.append({"name": workload.name, "error": f"{type(error).__name__}: {error}".strip()})
    # The profiler can leave launches slower, so it comes after every wall time.
    for figures, row in zip(rows, pending, strict=True):
        if "error" not in figures:
            figures["kernels"] = kernel_times(row.result().ours)
    machine = {"card": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    return {"format": FORMAT, **machine, "launch_us": launch, "bytes_per_us": bandwidth, "rows": rows}


def _limits() -> tuple[float, float]:
    """The time of the least possible launch, and the bytes that a large copy moves in a microsecond."""
    source, target = (torch.rand(1 << 28, device="cuda") for _ in range(2))
    launch = wall_time(source[:1].zero_)
    return launch, 2 * source.nbytes / (wall_time(partial(target.copy_, source)) - launch)
