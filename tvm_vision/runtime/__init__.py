"""Loads compiled operators and calls them on NumPy, PyTorch, CuPy and TVM arrays.

This package needs only tvm-ffi, the standard library and the library of the arrays that it is given.
`tvm-vision compile` copies it beside the modules that it builds, as `tvm_vision_runtime`.
"""

from .manifest import ManifestError
from .operators import Operator, load

__all__ = ["ManifestError", "Operator", "load"]
