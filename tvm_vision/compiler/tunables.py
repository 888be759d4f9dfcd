"""What can be tuned in a variant. Only its schedule knows, so the answer is kept on disk, and needs TVM only once."""

import contextlib
import functools
import json
from typing import Any

from tvm_vision.lifetime import uninterrupted
from tvm_vision.writing import replace_file

from .cache import entry_folder
from .targets import Target
from .variant import Variant

Change = tuple[str, str, Any]
"""A config class, one of its fields, and a value from its search space that is not the default."""


@functools.cache
@uninterrupted()
def changes(variant: Variant, target: Target) -> list[Change]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        saved = json.loads(entry_folder(variant, target).with_suffix(".json").read_bytes())
        return [(kind, field, value) for kind, field, value in saved]
    from .lower import consult

    found = consult(variant, target.schedule())
    with contextlib.suppress(OSError):
        replace_file(entry_folder(variant, target).with_suffix(".json"), json.dumps(found).encode())
    return found
