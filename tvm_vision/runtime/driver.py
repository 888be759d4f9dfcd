"""The few calls of the CUDA driver that the runtime makes itself."""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MOST_SHARED_BYTES = 16, 75, 76, 97
_FIRST_VERSIONS = {12: 525, 13: 580}
_SEMAPHORE_BYTES = 64
_NON_BLOCKING = 1
_THREAD_LOCAL_CAPTURE = 1
_CAPTURE_INVALIDATED = 2

_KEEPING = threading.Lock()
_kept: dict[int, Any] = {}
"""Arrays that CUDA graphs use, each by the address of a semaphore that the driver posts when its graph is gone."""


class DriverError(RuntimeError):
    """The CUDA driver is missing, or has refused a call."""


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DriverError("no NVIDIA driver is installed (libcuda.so.1 was not found)") from error
    _check(library, library.cuInit(0))
    return library


def _check(library: ctypes.CDLL, status: int) -> None:
    if status:
        message = c_char_p()
        library.cuGetErrorString(status, byref(message))
        raise DriverError(f"the CUDA driver reports: {(message.value or b'unknown error').decode()} ({status})")


def call(name: str, *arguments: Any) -> None:
    """Calls a function of the driver API, and raises a `DriverError` if it fails."""
    _check(_library(), getattr(_library(), name)(*arguments))


def _device(index: int) -> c_int:
    device = c_int()
    call("cuDeviceGet", byref(device), index)
    return device


def _attribute(index: int, number: int) -> int:
    value = c_int()
    call("cuDeviceGetAttribute", byref(value), number, _device(index))
    return value.value


def capability(index: int) -> int:
    """Such as 90."""
    return _attribute(index, _CAPABILITY_MAJOR) * 10 + _attribute(index, _CAPABILITY_MINOR)


def architecture(index: int) -> str:
    """Such as "sm_90"."""
    return f"sm_{capability(index)}"


def shared_bytes(index: int) -> int:
    """The most shared memory that one block can have."""
    return _attribute(index, _MOST_SHARED_BYTES)


def multiprocessors(index: int) -> int:
    return _attribute(index, _MULTIPROCESSORS)


def cuda_version() -> tuple[int, int]:
    """The major and minor version of CUDA that this driver is for."""
    version = c_int()
    call("cuDriverGetVersion", byref(version))
    return version.value // 1000, version.value % 1000 // 10


def first_version(cuda: int, minor: int = 0) -> str:
    """The drivers for a version of CUDA, in words."""
    if cuda in _FIRST_VERSIONS and not minor:
        return f"driver {_FIRST_VERSIONS[cuda]} or later"
    return f"a driver for CUDA {cuda}.{minor} or later"


def device_name(index: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), _device(index))
    return name.value.decode()


def create_stream(index: int) -> int:
    """A new stream that does not synchronize with the default stream."""
    stream = c_void_p()
    with context(index):
        call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    return stream.value or 0


def capture_has_failed(stream: int) -> bool:
    """Whether a forbidden call has invalidated the capture of a CUDA graph on the stream."""
    status = c_int()
    call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return status.value == _CAPTURE_INVALIDATED


def restart_capture(stream: int) -> None:
    """Discards this thread's capture on the stream, valid or not, and begins an empty one."""
    graph = c_void_p()
    if not _library().cuStreamEndCapture(c_void_p(stream), byref(graph)):
        call("cuGraphDestroy", graph)
    call("cuStreamBeginCapture_v2", c_void_p(stream), _THREAD_LOCAL_CAPTURE)


def keep_for_graph(index: int, stream: int, array: Any) -> None:
    """If a CUDA graph is capturing the stream, keeps an array alive until the graph and all its instances are gone."""
    is_capturing, graph, owner = c_int(), c_void_p(), c_void_p()
    # This fails in a thread that has no context, which cannot have begun a capture either.
    query = _library().cuStreamGetCaptureInfo_v2
    if query(c_void_p(stream), byref(is_capturing), None, byref(graph), None, None) or not is_capturing.value:
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    with _KEEPING:
        for done in [address for address in _kept if not libc.sem_trywait(c_void_p(address))]:
            del _kept[done]
            libc.free(c_void_p(done))
        semaphore = c_void_p(address := libc.malloc(_SEMAPHORE_BYTES))
        libc.sem_init(semaphore, 0, 0)
        _kept[address] = array
    with context(index):
        # The driver's thread must not run Python, least of all while the interpreter shuts down.
        call("cuUserObjectCreate", byref(owner), semaphore, libc.sem_post, 1, 1)
        call("cuGraphRetainUserObject", graph, owner, 1, 1)


def download(index: int, pointer: int, size: int, stream: int) -> bytearray:
    """Copies from the device, and synchronizes the stream."""
    data = bytearray(size)
    with context(index):
        call(
            "cuMemcpyDtoHAsync_v2",
            (ctypes.c_char * size).from_buffer(data),
            c_void_p(pointer),
            c_size_t(size),
            c_void_p(stream),
        )
        call("cuStreamSynchronize", c_void_p(stream))
    return data


@functools.cache
def primary_context(index: int) -> c_void_p:
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), _device(index))
    return context


@contextmanager
def context(index: int) -> Iterator[None]:
    """Makes a device's primary context current in this thread."""
    call("cuCtxPushCurrent_v2", primary_context(index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))
