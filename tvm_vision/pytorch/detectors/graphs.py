"""A bounded set of CUDA graphs of one model.

They share one pool of memory. That is safe because they run one at a time, and a graph's results are copied out before
the next one starts.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .images import Fields

Function = Callable[..., Fields]

_WARM_UPS = 2
"""The first call builds our modules, and lets cuDNN and cuBLAS choose and allocate. None of that can be captured."""


class Graphs:
    def __init__(self, model: torch.nn.Module, most: int) -> None:
        self._model, self._most, self._lock = model, most, threading.Lock()
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._weights: _Weights | None = None
        self._queue: _Queue | None = None

    def run(self, key: Hashable, function: Function, inputs: Sequence[torch.Tensor]) -> Fields:
        """`function(*inputs)`, which is captured unless the same was done for this key and the weights are in place."""
        with self._lock, torch.cuda.device(inputs[0].device):
            graph = self._graphs.get(key)
            results = graph(inputs) if graph else None
            # The GPU works meanwhile. A graph of weights that have since moved reads the old ones, which are kept.
            if not (self._weights and self._weights.are_those_of(self._model)):
                self._start_over()
                results = None
            if results is None:
                results = self._capture(key, function, inputs)(inputs)
            self._graphs.move_to_end(key)
            return results

    def _start_over(self) -> None:
        if self._queue:
            self._queue.last.synchronize()
        self._graphs.clear()
        self._weights, self._queue = _Weights(self._model), _Queue()

    def _capture(self, key: Hashable, function: Function, inputs: Sequence[torch.Tensor]) -> "_Graph":
        assert self._queue
        # A pool lives only as long as one of its graphs, so the oldest goes after the new one has come.
        pool = next((other.pool for other in self._graphs.values()), None)
        graph = self._graphs[key] = _Graph(function, inputs, self._queue, pool)
        if len(self._graphs) > self._most:
            self._graphs.popitem(last=False)
        return graph


class _Queue:
    """The stream that graphs are captured on, and the end of the last replay, on whichever stream that was."""

    def __init__(self) -> None:
        self.stream, self.last = torch.cuda.Stream(), torch.cuda.Event()


class _Graph:
    def __init__(self, function: Function, inputs: Sequence[torch.Tensor], queue: _Queue, pool: Any) -> None:
        self._function = function
        """It holds the anchors, which the graph reads."""
        self._graph, self._queue = torch.cuda.CUDAGraph(), queue
        if torch.__version__ < "2.14":
            # All graphs update this state, which could not be done outside inference mode if it were made inside.
            with torch.inference_mode(False):
                self._graph.register_generator_state(torch.cuda.default_generators[inputs[0].device.index])
        # Autocast would leave the graph reading its copies of the weights, which it frees when its block ends.
        casting = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with torch.inference_mode(), torch.autocast("cuda", *casting, cache_enabled=False):
            self._inputs = [tensor.clone() for tensor in inputs]
            queue.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(queue.stream):
                for _ in range(_WARM_UPS):
                    function(*self._inputs)
            with torch.cuda.graph(self._graph, pool, queue.stream, capture_error_mode="thread_local"):
                self._results = function(*self._inputs)
        self.pool = self._graph.pool()

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Fields:
        self._queue.last.wait()
        with torch.inference_mode():
            for own, tensor in zip(self._inputs, inputs, strict=True):
                own.copy_(tensor)
            self._graph.replay()
        results = {name: tensor.clone() for name, tensor in self._results.items()}
        self._queue.last.record()
        return results


class _Weights:
    """A model's layers and their modes, and where its tensors are. It keeps that memory alive."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._state = _state(model, [])
        self._kept = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]

    def are_those_of(self, model: torch.nn.Module) -> bool:
        return _state(model, []) == self._state


def _state(module: torch.nn.Module, state: list[Any]) -> list[Any]:
    """It reads the module's own tables, which takes a fraction of the time of `parameters` and `buffers`."""
    state += module, module.training
    for table in (module._parameters, module._buffers):
        for tensor in table.values():
            if tensor is not None:
                state.append(tensor.data_ptr())
    for child in module._modules.values():
        if child is not None:
            _state(child, state)
    return state
