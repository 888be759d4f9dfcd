"""The few calls of the CUDA driver that the runtime makes itself."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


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


def _call(name: str, *arguments: Any) -> None:
    _check(_library(), getattr(_library(), name)(*arguments))


def _device(index: int) -> c_int:
    device = c_int()
    _call("cuDeviceGet", byref(device), index)
    return device


def architecture(index: int) -> str:
    """Such as "sm_90"."""
    major, minor = c_int(), c_int()
    _call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, _device(index))
    _call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, _device(index))
    return f"sm_{major.value}{minor.value}"


def device_name(index: int) -> str:
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), _device(index))
    return name.value.decode()


def is_capturing(stream: int) -> bool:
    """Whether work on this stream is being recorded into a CUDA graph. The default stream cannot be recorded."""
    status = c_int()
    if stream:
        _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)


def wait(stream: int) -> None:
    """For a stream of the current context."""
    _call("cuStreamSynchronize", c_void_p(stream))


def upload(index: int, pointer: int, data: bytes, stream: int) -> None:
    """Copies to the device in stream order. A CUDA graph that records the copy reads `data` again at each replay."""
    with _context(index):
        _call("cuMemcpyHtoDAsync_v2", c_void_p(pointer), data, c_size_t(len(data)), c_void_p(stream))


def download(index: int, pointer: int, size: int, stream: int) -> bytearray:
    """Waits for the stream, and copies from the device."""
    data = bytearray(size)
    with _context(index):
        _call(
            "cuMemcpyDtoHAsync_v2",
            (ctypes.c_char * size).from_buffer(data),
            c_void_p(pointer),
            c_size_t(size),
            c_void_p(stream),
        )
        wait(stream)
    return data


@functools.cache
def _primary_context(index: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(index))
    return context


@contextmanager
def _context(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
