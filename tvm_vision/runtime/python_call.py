"""A module's own Python function, from `compiler/host/python.h`. It allocates the results, and bypasses tvm-ffi."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

PythonCall = Callable[[Sequence[Any], bool], list[Any] | Literal[False] | None]
"""Takes the arguments, and whether the last result is wanted as an `int`. It gives the results, False after a failure,
or None if it has left the call to the module's `call`."""


class Library(NamedTuple):
    """What that function needs of an array library."""

    array_type: type
    exchange_api: Any
    """The capsule of its `DLPackExchangeAPI`."""
    empty_strided: Callable[[tuple[int, ...], tuple[int, ...], Any], Any]
    """Gives a new array from a shape, strides and a dtype."""
    dtypes: tuple[Any, ...]
    """Those of the results, and then that of the scratch array."""


def bind(module: ctypes.CDLL, library: Library) -> PythonCall | None:
    """Modules of earlier releases have no such function."""
    if not hasattr(module, "tvm_vision_module_bind"):
        return None
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("tvm_vision_module_bind", module))(library)
