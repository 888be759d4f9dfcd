"""Pinned memory, events and copies, through the CUDA driver. They work with the arrays and streams of any library."""

import ctypes
import functools
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from ctypes import byref, c_int, c_size_t, c_void_p

from tvm_vision.runtime import driver

BUFFER_BYTES = 2 << 20
"""A transfer of this size takes far longer than the calls that start it."""
_BUFFERS = 16
"""For each GPU. They are allocated when first needed, and kept."""
_HOST, _DEVICE = 1, 2
_RELAXED_CAPTURE = 2
_NO_TIMING = 2


_this_thread = threading.local()


def on_device(gpu: int) -> AbstractContextManager[None]:
    """The calls of this file need it. They may then allocate and synchronize while another thread captures a graph."""
    return nullcontext() if getattr(_this_thread, "gpu", None) == gpu else _entered(gpu)


@contextmanager
def _entered(gpu: int) -> Iterator[None]:
    mode, outer = c_int(_RELAXED_CAPTURE), getattr(_this_thread, "gpu", None)
    with driver.context(gpu):
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        _this_thread.gpu = gpu
        try:
            yield
        finally:
            _this_thread.gpu = outer
            driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))


def wait_for(stream: int, other: int) -> None:
    """Later work on `stream` waits for what is on the `other` stream now. The host does not."""
    if stream != other:
        event = _new_event()
        driver.call("cuEventRecord", event, c_void_p(other))
        driver.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
        driver.call("cuEventDestroy_v2", event)


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Between any two addresses, of the host or the device."""
    if size:
        driver.call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))


def synchronize(stream: int) -> None:
    driver.call("cuStreamSynchronize", c_void_p(stream))


def abandon_capture(stream: int) -> None:
    """Ends this thread's capture of a CUDA graph, if there is one. Until then, most of CUDA would be refused."""
    graph = c_void_p()
    with suppress(driver.DriverError):
        driver.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
        driver.call("cuGraphDestroy", graph)


class _Side(ctypes.Structure):
    """The source or the destination in a `CUDA_MEMCPY2D`."""

    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("device", c_void_p),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class Memcpy2D(ctypes.Structure):
    _fields_ = (("source", _Side), ("target", _Side), ("width", c_size_t), ("height", c_size_t))


class PinnedBuffer:
    """Page-locked host memory, which the GPU can copy from or to while the host goes on."""

    def __init__(self) -> None:
        pointer = c_void_p()
        driver.call("cuMemAllocHost_v2", byref(pointer), c_size_t(BUFFER_BYTES))
        self.address = pointer.value or 0
        self.bytes = memoryview((ctypes.c_uint8 * BUFFER_BYTES).from_address(self.address))
        self.last_upload = _new_event()

    def upload(self, target: int, pitch: int, width: int, height: int, stream: int) -> None:
        """Sends `height` runs of `width` bytes, which lie `pitch` bytes apart on the device."""
        if pitch == width:
            copy(target, self.address, width * height, stream)
        else:
            source = _Side(memory_type=_HOST, host=self.address, pitch=width)
            runs = Memcpy2D(source, _Side(memory_type=_DEVICE, device=target, pitch=pitch), width, height)
            driver.call("cuMemcpy2DAsync_v2", byref(runs), c_void_p(stream))
        driver.call("cuEventRecord", self.last_upload, c_void_p(stream))

    def is_uploading(self) -> bool:
        try:
            driver.call("cuEventQuery", self.last_upload)
        except driver.DriverError:
            return True
        return False


@contextmanager
def pinned_buffer(gpu: int) -> Iterator[PinnedBuffer]:
    """The one used last, which is likely to be in the CPU's cache. If that is busy, the one that was used first."""
    idle, permits = _idle_buffers(gpu)
    with permits:
        buffer = idle.pop()
        try:
            if buffer and buffer.is_uploading():
                idle.append(buffer)
                buffer = idle.popleft()
            buffer = buffer or PinnedBuffer()
            driver.call("cuEventSynchronize", buffer.last_upload)
            yield buffer
        finally:
            idle.append(buffer)


@functools.cache
def _idle_buffers(gpu: int) -> tuple[deque[PinnedBuffer | None], threading.Semaphore]:
    """None stands for a buffer that has not been needed yet."""
    return deque([None] * _BUFFERS), threading.Semaphore(_BUFFERS)


def _new_event() -> c_void_p:
    event = c_void_p()
    driver.call("cuEventCreate", byref(event), _NO_TIMING)
    return event
