"""What each operator computes. Nothing here names a target or a thread.

Every module of this package is imported, so a definition marked with `@register` appears in `DEFINITIONS`.
"""

from tvm_vision.discovery import import_modules
from tvm_vision.language.definition import DEFINITIONS, register

__all__ = ["DEFINITIONS", "register"]

import_modules(__name__)
