"""One CUDA graph. Other threads may work during its capture, and a failed capture leaves the process usable.

The warm-up runs on the caller's stream, and only the capture on ours. So the workspace that cuBLAS takes for each
stream is allocated during the capture, in the graph's memory pool. That matters because recent versions of PyTorch free
a stream's workspace along with any one graph of that stream, while the others still use it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tvm_vision.lifetime import garbage_collector_paused
from tvm_vision.runtime import driver

Tensors = dict[str, torch.Tensor]
Function = Callable[..., Tensors]

_WARM_UPS = 2
"""The first call builds our modules and lets cuDNN autotune, and TorchScript optimizes in the second."""
_SHARES_GENERATOR_STATE = torch.__version__ < "2.14"
"""Whether every capture and replay updates the state of the default random generator."""

_CAPTURING = threading.Lock()
"""Held through a warm-up and its capture. A warm-up may synchronize the device, which would invalidate a capture."""
_LAUNCHING = threading.Lock()
"""Held by a capture and by each replay, which cannot overlap where they share the generator's state."""


class Graph:
    """`function(*inputs)`, captured on `stream`. With `neighbor`, it shares that graph's memory pool."""

    def __init__(
        self, function: Function, inputs: Sequence[torch.Tensor], stream: torch.cuda.Stream, neighbor: "Graph | None"
    ) -> None:
        self._function = function
        """It may hold tensors that the graph reads."""
        self._graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):
            self._inputs = [tensor.detach().clone() for tensor in inputs]
        # Autocast's cache would leave the graph reading copies of the weights that are freed when its block ends.
        casting = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with _CAPTURING, torch.no_grad(), torch.autocast("cuda", *casting, cache_enabled=False):
            for _ in range(_WARM_UPS):
                function(*self._inputs)
            torch.cuda.empty_cache()  # A capture cannot reclaim cached memory when it runs short.
            try:
                self._results = self._capture(stream, neighbor._graph.pool() if neighbor else None)
            except BaseException:
                self.release()
                raise

    def replay(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        """On the current stream. The results are the graph's own, which the next replay in its pool may overwrite."""
        with torch.inference_mode():
            for own, tensor in zip(self._inputs, inputs, strict=True):
                own.copy_(tensor)
            with _LAUNCHING:
                self._graph.replay()
        return self._results

    def release(self) -> None:
        """Destroys the graph now, even if a traceback still refers to it."""
        self._graph.reset()

    def _capture(self, stream: torch.cuda.Stream, pool: Any) -> Tensors:
        # The garbage collector might destroy an old graph, which a capturing thread may not do.
        with _LAUNCHING, garbage_collector_paused(), _forked_to(stream):
            self._begin(pool)
            try:
                results = self._function(*self._inputs)
                if driver.capture_has_failed(stream.cuda_stream):
                    raise RuntimeError("the capture was invalidated")
            except BaseException as error:
                self._abandon(stream)
                if isinstance(error, RuntimeError) and not isinstance(error, torch.cuda.OutOfMemoryError):
                    raise RuntimeError(
                        "cuda_graph: the model could not be captured. Its layers may not synchronize, and no other "
                        "thread may synchronize the whole device meanwhile. It runs with cuda_graph=False"
                    ) from error
                raise
            self._graph.capture_end()
        return results

    def _begin(self, pool: Any) -> None:
        if _SHARES_GENERATOR_STATE:
            # Were the state's tensors made in inference mode, no other graph could update them outside it.
            with torch.inference_mode(False):
                self._graph.register_generator_state(torch.cuda.default_generators[torch.cuda.current_device()])
        with torch.inference_mode():
            self._graph.capture_begin(pool, capture_error_mode="thread_local")

    def _abandon(self, stream: torch.cuda.Stream) -> None:
        """PyTorch 2.11 restores its allocators and generator only after a capture that succeeds, so it is given one."""
        driver.restart_capture(stream.cuda_stream)
        self._inputs[0].zero_()  # PyTorch warns of an empty graph.
        self._graph.capture_end()


@contextlib.contextmanager
def _forked_to(stream: torch.cuda.Stream) -> Iterator[None]:
    """Makes a stream current. What runs on it is ordered as if it ran on the caller's."""
    caller = torch.cuda.current_stream()
    stream.wait_stream(caller)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        caller.wait_stream(stream)
