"""Checking and timing workloads. Times are in microseconds."""

import importlib
import sys
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .timing import Call, kernel_times, limits, peak_bytes, wall_time, without_replay
from .workload import Workload, tensors_in

_SHORT_US = 400
"""In a longer call, the time that Python adds is lost in the noise."""


def load_cases(folder: Path) -> dict[str, Any]:
    """A folder's `cases.CASES`. Each has a `name`, `make()` for its inputs, and a dict of `peers` that take them."""
    folder = folder.resolve()
    sys.path.insert(0, str(folder.parent))
    return {case.name: case for case in importlib.import_module(f"{folder.name}.cases").CASES}


class Row:
    """A workload with its inputs made, and with everything that it calls compiled."""

    def __init__(self, workload: Workload, case: Any) -> None:
        self.workload = workload
        peer_inputs = (case or workload).make()
        self.inputs = workload.adopt(*peer_inputs) if case else peer_inputs
        self.peers = {name: partial(peer, *peer_inputs) for name, peer in (case or workload).peers.items()}
        self.ours: Call = partial(workload.ours, *self.inputs)
        self.ours()

    def measure(self, launch: float, bandwidth: float) -> dict[str, Any]:
        peers = {}
        for name, call in self.peers.items():
            peers[name] = {"us": wall_time(call), "peak_bytes": peak_bytes(call)}
        fastest = min(peers, key=lambda name: peers[name]["us"], default=None)
        if fastest:
            self.ours = partial(self.ours, **self.workload.like(self.peers[fastest]()))
        result = self.ours()
        self.workload.check(result, *self.inputs)
        us, moved = wall_time(self.ours), sum(tensor.nbytes for tensor in tensors_in([self.inputs, result]))
        return {
            "tenth": self.workload.tenth,
            "us": us,
            **(without_replay(self.ours) if us < _SHORT_US else {}),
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
    launch, bandwidth = limits()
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
            figures["kernels"] = kernel_times(row.result().ours, 5 if figures["us"] < 1e5 else 1)
    machine = {"card": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    return {**machine, "launch_us": launch, "bytes_per_us": bandwidth, "rows": rows}
