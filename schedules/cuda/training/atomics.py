"""The one atomic operation of the training kernels. Its result does not depend on the order of the threads."""

from typing import Any

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr

from ..primitives.memory import atomic

_MAX_64 = "__device__ inline long long max_64(void* p, long long n) { return atomicMax((long long*)p, n); }\n"
"""CUDA has no overload for `long`, which is our int64."""


def atomic_max(array: ir.Array, index: Any, value: Expr) -> Expr:
    """For int32 and int64. Returns the old value."""
    if array.dtype == "int32":
        return atomic("Max", array[index], value)
    address = tirx.address_of(array[index])
    return ir.let(cuda_func_call("max_64", address, value, source_code=_MAX_64, return_type="int64"))
