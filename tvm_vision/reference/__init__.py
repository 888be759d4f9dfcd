"""The operators in plain NumPy: slow, simple, and sharing no arithmetic with the kernels.

They take the arguments of the public functions, and do not check them. Every function that a module of this package
marks with `@register` is exported. A module must not have such a function's name, or type checkers confuse them.
"""

from typing import TYPE_CHECKING, Any

from tvm_vision.discovery import import_modules

from .registry import REFERENCES

import_modules(__name__)

globals().update(REFERENCES)
__all__ = sorted(REFERENCES)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
