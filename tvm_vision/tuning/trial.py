"""The steps of a tuning trial. Each runs in a worker process, which may be killed at any moment."""

import math
import pickle
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm.rpc

from tvm_vision.compiler.cache import load_or_build
from tvm_vision.compiler.nvrtc import load_cuda_runtime
from tvm_vision.compiler.targets import Target
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.manifest import Manifest

from .capture import Tracker, Workload

_REPEATS = 31
_TOLERANCE = 1e-5
"""The tolerance for floats, since settings may change the order of a sum."""
_UNWRITTEN = 0xA5
"""Results start out as this byte, so that the parts which an operator leaves unwritten compare equal."""


def build(variant: Variant, target: Target) -> None:
    load_or_build(variant, target)


def measure(workload: Workload, module: Path, tracker: Tracker | None, timeout: float) -> float:
    """A module's time in microseconds."""
    session = tracker and _connect(tracker).request(tracker.key, session_timeout=timeout)
    return checked(workload, module, session).time()


def checked(workload: Workload, module: Path, session: Any) -> "_Loaded":
    """Raises unless the module gives the workload's own result."""
    arguments = pickle.loads(workload.arguments.read_bytes())
    expected = _Loaded(workload.witness, arguments, workload.gpu).results()
    candidate = _Loaded(module, arguments, workload.gpu, session)
    for (name, found), wanted in zip(candidate.results().items(), expected.values(), strict=True):
        if not _is_same(found, wanted):
            raise AssertionError(f"the result {name!r} differs")
    return candidate


def count_servers(tracker: Tracker) -> int:
    return sum(server.get("key") == f"server:{tracker.key}" for server in _connect(tracker).summary()["server_info"])


class _Loaded:
    """A module from the cache, with its arrays, on a device here or on that of an RPC session."""

    def __init__(self, folder: Path, arguments: Sequence[Any], gpu: int | None, session: Any = None) -> None:
        (self._entry,) = Manifest.read(folder).entries.values()
        is_cuda = self._entry.target.startswith("cuda")
        if session:
            # A process cannot load two libraries from one path.
            session.upload(str(folder / self._entry.library), f"{folder.name}.so")
            self._module = session.load_module(f"{folder.name}.so")
            self._device = session.cuda() if is_cuda else session.cpu()
        else:
            self._module = tvm.runtime.load_module(str(folder / self._entry.library))
            self._device = _gpu(gpu or 0) if is_cuda else tvm.cpu()
        plan = self._entry.signature.plan(arguments)
        self._results = [tvm.runtime.tensor(_unwritten(*kind), self._device) for kind in plan.results]
        given = [tvm.runtime.tensor(v, self._device) if isinstance(v, np.ndarray) else v for v in arguments]
        self._values = [*given, *self._results, tvm.runtime.empty(*plan.scratch, self._device)]

    def results(self) -> dict[str, np.ndarray]:
        self._module["main"](*self._values)
        return {p.name: r.numpy() for p, r in zip(self._entry.signature.results, self._results, strict=True)}

    def time(self) -> float:
        timer = self._module.time_evaluator("main", self._device, number=1, repeat=_REPEATS)
        return statistics.median(timer(*self._values).results) * 1e6


def _connect(tracker: Tracker) -> Any:
    return tvm.rpc.connect_tracker(tracker.host, tracker.port)


def _gpu(index: int) -> Any:
    """A worker imports TVM before anything else, and TVM has then given up on a CUDA runtime that pip installed."""
    load_cuda_runtime()
    return tvm.cuda(index)


def _unwritten(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.full(math.prod(shape) * np.dtype(dtype).itemsize, _UNWRITTEN, "uint8").view(dtype).reshape(shape)


def _is_same(found: np.ndarray, expected: np.ndarray) -> bool:
    if "float" not in expected.dtype.name or found.shape != expected.shape:
        return np.array_equal(found, expected)
    return np.allclose(found.astype("float64"), expected.astype("float64"), _TOLERANCE, _TOLERANCE, equal_nan=True)
