"""DLPack's description of an array, for the few that their own library cannot export."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

import tvm_ffi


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
    device, kind = tvm_ffi.device("cpu" if gpu is None else "cuda", gpu or 0), tvm_ffi.dtype(dtype)
    extents = (c_int64 * len(shape))(*shape)
    tensor = _DLTensor(
        address, device.dlpack_device_type(), device.index, len(shape), kind.type_code, kind.bits, 1, extents
    )
    return ctypes.cast(ctypes.pointer(tensor), c_void_p)
