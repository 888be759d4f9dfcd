"""DLPack's description of an array, for the few that their own library cannot export."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

_CPU, _CUDA = 1, 2
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def describe(address: int, shape: Sequence[int], dtype: str, gpu: int | None) -> c_void_p:
    """A compact array as an argument of a compiled function. It does not keep the memory alive."""
    kind = dtype.rstrip("0123456789")
    bits = int(dtype.removeprefix(kind) or 8)
    device = (_CPU, 0) if gpu is None else (_CUDA, gpu)
    tensor = _DLTensor(address, *device, len(shape), _TYPE_CODES[kind], bits, 1, (c_int64 * len(shape))(*shape))
    return ctypes.cast(ctypes.pointer(tensor), c_void_p)
