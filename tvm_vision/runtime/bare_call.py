"""Calls a module's `call` through ctypes, for NumPy arrays.

Importing `tvm_ffi` imports PyTorch wherever that is installed, which takes seconds. So this speaks tvm-ffi's C ABI
itself: each argument is a `TVMFFIAny` of 16 bytes, and an array is the address of its `DLTensor`.
"""

import builtins
import ctypes
import functools
import importlib.util
import struct
from collections.abc import Callable, Iterable
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any

from .dltensor import describe

_NONE, _INT, _FLOAT, _POINTER = 0, 1, 3, 4
"""Values of `TVMFFITypeIndex`."""
_ANY_BYTES = 16
_DLTENSOR_OFFSET = 32
"""Within a `DLManagedTensorVersioned`."""

_pack_integer = struct.Struct("qq").pack
_pack_float = struct.Struct("qd").pack
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_SafeCall = ctypes.CFUNCTYPE(c_int, c_void_p, c_char_p, c_int, c_void_p)
_Any = c_int64 * 2


class _Error(ctypes.Structure):
    """A `TVMFFIObject`, and the start of the `TVMFFIErrorCell` that follows it."""

    _fields_ = (
        ("header", c_int64 * 3),
        ("kind", c_void_p),
        ("kind_size", c_size_t),
        ("message", c_void_p),
        ("message_size", c_size_t),
    )


@functools.cache
def load_ffi_library() -> ctypes.CDLL:
    """tvm-ffi's C library. It has to be loaded before any module, whose weak references to it are bound only once."""
    spec = importlib.util.find_spec("tvm_ffi")
    if spec and spec.origin and (path := Path(spec.origin).with_name("lib") / "libtvm_ffi.so").exists():
        return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    return importlib.import_module("tvm_ffi").LIB


def bind(library: ctypes.CDLL) -> Callable[[bytes], int]:
    """The module's `call`, as a function of its packed arguments."""
    function = _SafeCall(("__tvm_ffi_call", library))

    def call(arguments: bytes) -> int:
        result = _Any()
        if function(None, arguments, len(arguments) // _ANY_BYTES, result):
            raise raised_error()
        return result[1]

    return call


def pack(values: Iterable[Any], owners: list[Any]) -> bytes:
    """Numbers, None, NumPy arrays and results of `describe`. `owners` gains what has to outlive the call."""
    packed = []
    for value in values:
        if isinstance(value, int):
            packed.append(_pack_integer(_INT, value))
        elif isinstance(value, float):
            packed.append(_pack_float(_FLOAT, value))
        elif value is None:
            packed.append(_pack_integer(_NONE, 0))
        elif type(value) is c_void_p:
            owners.append(value)
            packed.append(_pack_integer(_POINTER, value.value))
        elif value.dtype.kind == "V":  # ml_dtypes' bfloat16, which NumPy cannot export.
            tensor = describe(value.ctypes.data, value.shape, value.dtype.name, None)
            owners += value, tensor
            packed.append(_pack_integer(_POINTER, tensor.value))
        else:  # Only the versioned protocol can export a read-only array.
            owners.append(capsule := value.__dlpack__(max_version=(1, 0)))
            packed.append(_pack_integer(_POINTER, _capsule_pointer(capsule, b"dltensor_versioned") + _DLTENSOR_OFFSET))
    return b"".join(packed)


def raised_error() -> Exception:
    """Why the last module to fail on this thread did."""
    library, error = load_ffi_library(), ctypes.POINTER(_Error)()
    library.TVMFFIErrorMoveFromRaised(byref(error))
    if not error:
        return RuntimeError("the module failed, and gave no reason")
    kind = ctypes.string_at(error.contents.kind, error.contents.kind_size).decode()
    message = ctypes.string_at(error.contents.message, error.contents.message_size).decode(errors="replace")
    library.TVMFFIObjectDecRef(error)
    return getattr(builtins, kind, RuntimeError)(message)
