"""Libraries of manifest format 1, which release 0.1.0 compiled, and the graphs that it built.

Such a library has no C interface and needs tvm-ffi, so its calls go through Python.
"""

import ctypes
import json
from collections.abc import Sequence
from typing import Any

from tvm import tir

from tvm_vision.runtime import Operator
from tvm_vision.runtime.manifest import Entry

from .shapes import TensorType, output_types


def identity(entry: Entry) -> str:
    """The end of the name of its packed function."""
    return entry.sha256[:8]


def call(operator: Operator, *values: Any) -> None:
    """The packed function. Both releases of TVM describe a tensor with DLPack.

    Graphs of release 0.1.0 pass their scalars first, as a JSON list with a gap for each tensor.
    """
    if isinstance(values[0], str):
        tensors = iter(values[1:])
        values = *(next(tensors) if scalar is None else scalar for scalar in json.loads(values[0])), *tensors
    operator.function(*(v if isinstance(v, int | float) else ctypes.cast(v.handle, ctypes.c_void_p) for v in values))


def require_static(outputs: Sequence[TensorType]) -> None:
    if any(None in output.shape for output in outputs):
        raise ValueError("a library of release 0.1.0 needs static shapes: compile it again")


def exact_scratch(entry: Entry, arguments: Sequence[Any], scratch: tir.Buffer) -> tir.Buffer:
    """The library refuses a scratch array that is longer than it needs."""
    *_, needed = output_types([entry.signature], arguments)
    return tir.decl_buffer(needed.shape, needed.dtype, data=scratch.data)
