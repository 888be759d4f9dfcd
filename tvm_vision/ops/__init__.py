"""The definitions: what each operator computes, on any target.

Nothing here launches a kernel or names a target. A few steps take a `ThreadGroup`, or a loop and a reduction, so that a
schedule can run the same code on many threads.

Every module of this package is imported, so a definition marked with `@register` appears in `DEFINITIONS`.
"""

from tvm_vision.discovery import import_modules
from tvm_vision.language.definition import DEFINITIONS, register

__all__ = ["DEFINITIONS", "register"]

import_modules(__name__)
