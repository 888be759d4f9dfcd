"""The public functions. Each checks its scalars and element types, chooses a variant, and makes one call.

Every module of this package is imported, so a function marked with `@operator` appears in `OPERATORS`.
"""

from tvm_vision.discovery import import_modules

from .registry import OPERATORS

__all__ = ["OPERATORS"]

import_modules(__name__)
