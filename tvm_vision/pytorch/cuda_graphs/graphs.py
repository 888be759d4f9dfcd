"""A bounded cache of one model's CUDA graphs.

They share one memory pool. That is safe because they run one at a time, and a graph's results are copied out or used up
before the next one starts.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import torch

from tvm_vision.runtime import driver

from .capture import Function, Graph, Tensors
from .snapshot import Snapshot

_idle_streams: dict[int, list[torch.cuda.Stream]] = {}
"""By device. PyTorch keeps a cuBLAS workspace for each stream that it has seen, so ours are reused."""


class Graphs:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._pool: _Pool | None = None
        self._last_precision: Hashable = None

    def __len__(self) -> int:
        return len(self._pool.entries) if self._pool else 0

    def run(
        self, key: Hashable, function: Function, inputs: Sequence[torch.Tensor], layers: Sequence[torch.nn.Module]
    ) -> Tensors:
        """`function(*inputs)`, on the current stream and without gradients.

        Args:
            key: Everything else that `function` depends on. The inputs' shapes and types and PyTorch's precision
                settings are added to it.
            function: It may not synchronize. It is called only if there is no graph for the key, and is then kept.
            inputs: At least one tensor, all on one CUDA device.
            layers: The modules that `function` runs. When one of them has changed, all graphs are dropped.
        """
        key = key, *[(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        with self._lock:
            # The settings and the layers are compared while the GPU works. A stale graph is harmless, as its snapshot
            # keeps its weights.
            results = self._replay(key, inputs)
            if (precision := _precision()) != self._last_precision:
                self._last_precision = precision
                results = self._replay(key, inputs)
            device = inputs[0].device.index
            if not (self._pool and self._pool.serves(device, layers)):
                results = self._pool = None  # The old pool goes first, and hands on its stream.
                self._pool = _Pool(device, self._capacity)
            if results is None:
                with torch.cuda.device(device):
                    results = self._pool.capture((key, precision), function, inputs, layers)
            return results

    def repeat(self, inputs: Sequence[torch.Tensor], layers: Sequence[torch.nn.Module]) -> Tensors | None:
        """Replays the last `run`'s graph with the least delay, or gives None if `run` would not take that graph now.

        It is for a caller that has the graphs to itself, and has synchronized since they last ran. The inputs
        have that run's shapes and types. The results are the graph's own, and last until the next replay.
        """
        if not (self._pool and self._pool.entries):
            return None
        results = self._pool.repeat(inputs)
        is_current = _precision() == self._last_precision and self._pool.serves(self._pool.device, layers)
        return results if is_current else None

    def _replay(self, key: Hashable, inputs: Sequence[torch.Tensor]) -> Tensors | None:
        return self._pool.replay((key, self._last_precision), inputs) if self._pool else None


class _Pool:
    """The graphs for one state of the layers, from the least recently used."""

    def __init__(self, device: int, capacity: int) -> None:
        self.entries: OrderedDict[Hashable, tuple[Graph, Snapshot]] = OrderedDict()
        """Each graph has a snapshot of its own, because a layer may replace the tensors that it caches for a shape."""
        self.device = device
        self._capacity = capacity
        self._latest: Snapshot | None = None
        self._last_replay = torch.cuda.Event()
        self._stream = _take_stream(device)

    def __del__(self) -> None:
        if not sys.is_finalizing() and hasattr(self, "_stream"):
            self._shrink(0)
            _idle_streams[self.device].append(self._stream)

    def serves(self, device: int, layers: Sequence[torch.nn.Module]) -> bool:
        return device == self.device and self._latest is not None and self._latest.matches(layers)

    def capture(
        self, key: Hashable, function: Function, inputs: Sequence[torch.Tensor], layers: Sequence[torch.nn.Module]
    ) -> Tensors:
        # A memory pool lives only as long as one of its graphs, so the oldest is dropped after the new one is made.
        neighbor = next((graph for graph, _ in self.entries.values()), None)
        graph = Graph(function, inputs, self._stream, neighbor)
        self._latest = Snapshot(layers)
        self.entries[key] = graph, self._latest
        self._shrink(self._capacity)
        return self._in_turn(graph, inputs)

    def replay(self, key: Hashable, inputs: Sequence[torch.Tensor]) -> Tensors | None:
        """None if the key has no graph."""
        if (entry := self.entries.get(key)) is None:
            return None
        results = self._in_turn(entry[0], inputs)
        self.entries.move_to_end(key)
        return results

    def repeat(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        graph, _ = next(reversed(self.entries.values()))
        try:
            return graph.replay(inputs)
        finally:
            self._last_replay.record(torch.cuda.current_stream(self.device))

    def _in_turn(self, graph: Graph, inputs: Sequence[torch.Tensor]) -> Tensors:
        """Replays a graph after the last replay, on whichever stream that was. The results are copies."""
        if not self._last_replay.query():
            self._last_replay.wait(torch.cuda.current_stream(self.device))
        try:
            return {name: tensor.clone() for name, tensor in graph.replay(inputs).items()}
        finally:
            self._last_replay.record(torch.cuda.current_stream(self.device))

    def _shrink(self, size: int) -> None:
        while len(self.entries) > size:
            self._last_replay.synchronize()
            _, (graph, _) = self.entries.popitem(last=False)
            graph.release()


def _take_stream(device: int) -> torch.cuda.Stream:
    """One that nothing else uses. `torch.cuda.Stream()` hands out the same 32 to all threads, in turn."""
    try:
        return _idle_streams.setdefault(device, []).pop()
    except IndexError:
        return torch.cuda.ExternalStream(driver.create_stream(device), device)


def _precision() -> Hashable:
    """The settings by which PyTorch chooses its kernels."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    # Once `fp32_precision` has been set, reading the older flag may raise.
    has_names = hasattr(cudnn, "conv")
    tf32 = (cudnn.conv.fp32_precision, matmul.fp32_precision) if has_names else (cudnn.allow_tf32, matmul.allow_tf32)
    return autocast, tf32, cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
