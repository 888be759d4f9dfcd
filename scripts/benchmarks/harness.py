"""Checking and timing workloads. Times are in microseconds."""

import importlib
import sys
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .frames import Frames, compared
from .timing import Call, graph_time, kernel_times, limits, peak_bytes, wall_time
from .workload import Workload, tensors_in

_LIBRARIES = {
    "hog seed": "OpenCV CUDA HOG",
    "region seed": "OpenCV DNN",
    "parser seed": "CUDA YOLO parser",
    "seed, no final sort": "CUDA YOLO parser, unsorted",
    "viola-jones seed": "Numba Viola-Jones",
}
"""The libraries behind those labels of external cases that do not name one."""


def load_cases(*folders: Path) -> dict[str, Any]:
    """Each folder's `cases.CASES`: further baselines, which need libraries that we do not ship.

    A case has a `name`, a `make()` for its inputs, and a dict `peers` of the calls that take them, by label. If two
    cases have one name, the later one is used.
    """
    cases: dict[str, Any] = {}
    for folder in map(Path.resolve, folders):
        sys.path.insert(0, str(folder.parent))
        cases |= {case.name: case for case in importlib.import_module(f"{folder.name}.cases").CASES}
    return cases


class Row:
    """A workload with its inputs made, and with everything that it calls compiled."""

    def __init__(self, workload: Workload, case: Any) -> None:
        self.workload = workload
        baseline_inputs = (case or workload).make()
        self.inputs = workload.adopt(*baseline_inputs) if case else baseline_inputs
        calls = case.peers if case else workload.baselines
        self.baselines = {
            _LIBRARIES.get(label, label): partial(call, *baseline_inputs)
            for label, call in calls.items()
            if label != "ours"
        }
        self.ours: Call = partial(workload.ours, *self.inputs)
        self.ours()

    def measure(self, launch: float, bandwidth: float) -> dict[str, Any]:
        baselines = {}
        for name, call in self.baselines.items():
            if self.workload.is_comparable(call()):
                baselines[name] = {"us": wall_time(call), "peak_bytes": peak_bytes(call)}
        fastest = min(baselines, key=lambda name: baselines[name]["us"], default=None)
        if fastest:
            self.ours = partial(self.ours, **self.workload.like(self.baselines[fastest]()))
        result = self.ours()
        self.workload.check(result, *self.inputs)
        moved = sum(tensor.nbytes for tensor in tensors_in([self.inputs, result]))
        ours = {
            "tenth": self.workload.tenth,
            "us": wall_time(self.ours),
            "graph_us": None if self.workload.synchronizes else graph_time(self.ours),
            "peak_bytes": peak_bytes(self.ours),
            "lower_bound_us": max(launch, moved / bandwidth),
        }
        return compared(ours, baselines)


def measure(frames: Sequence[Frames], workloads: Sequence[Workload], cases: Mapping[str, Any]) -> dict[str, Any]:
    # Threads let the modules compile in parallel.
    with ThreadPoolExecutor() as pool:
        compiled = [pool.submit(row.compile) for row in frames]
        pending = [pool.submit(Row, workload, cases.get(workload.case)) for workload in workloads]
    launch, bandwidth = limits()
    changing = [_row(f.name, row, torch.cuda.synchronize) for f, row in zip(frames, compiled, strict=True)]
    rows = [_row(w.name, row, launch, bandwidth) for w, row in zip(workloads, pending, strict=True)]
    # The profiler can leave launches slower, so it comes after every wall time.
    for figures, row in zip(rows, pending, strict=True):
        if "error" not in figures:
            figures["kernels"] = kernel_times(row.result().ours, 5 if figures["us"] < 1e5 else 1)
    machine = {"card": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    return {**machine, "launch_us": launch, "bytes_per_us": bandwidth, "frames": changing, "rows": rows}


def _row(name: str, prepared: Future[Any], *arguments: Any) -> dict[str, Any]:
    print(f"measuring {name}", file=sys.stderr, flush=True)
    try:
        return {"name": name, **prepared.result().measure(*arguments)}
    except Exception as error:
        traceback.print_exc()
        return {"name": name, "error": f"{type(error).__name__}: {error}".strip()}
