"""Pinned memory, events and copies, through the CUDA driver. They work with the arrays and streams of any library."""

import ctypes
import functools
import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_void_p

from tvm_vision.runtime import driver

BUFFER_BYTES = 2 << 20
"""A transfer of this size takes far longer than the calls that start it."""
_BUFFERS = 16
"""For each GPU. They are allocated when first needed, and kept."""
_HOST, _DEVICE = 1, 2
_RELAXED_CAPTURE = 2
_NO_TIMING = 2


@contextmanager
def on_device(gpu: int) -> Iterator[None]:
    """The calls of this file need it. They may then allocate and synchronize while another thread captures a graph."""
    mode = c_int(_RELAXED_CAPTURE)
    with driver.context(gpu):
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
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


@contextmanager
def pinned_buffer(gpu: int) -> Iterator[PinnedBuffer]:
    """The buffer that has been idle longest, once its last upload is over."""
    idle = _idle_buffers(gpu)
    buffer = idle.get()
    try:
        buffer = buffer or PinnedBuffer()
        driver.call("cuEventSynchronize", buffer.last_upload)
        yield buffer
    finally:
        idle.put(buffer)


@functools.cache
def _idle_buffers(gpu: int) -> "queue.SimpleQueue[PinnedBuffer | None]":
    idle: queue.SimpleQueue[PinnedBuffer | None] = queue.SimpleQueue()
    for _ in range(_BUFFERS):
        idle.put(None)
    return idle


def _new_event() -> c_void_p:
    event = c_void_p()
    driver.call("cuEventCreate", byref(event), _NO_TIMING)
    return event
