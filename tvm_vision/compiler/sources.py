"""Telling the modules that this copy of tvm_vision builds from those of any other."""

import functools
import hashlib
from pathlib import Path

_SOURCES = (
    *("options.py", "results.py", "tables.py", "runtime/signature.py", "language/*.py", "ops/**/*.py"),
    *("schedules/**/*.py", "compiler/**/*.py", "compiler/host/*.h"),
)


@functools.cache
def sources_digest() -> str:
    """Of every file that decides a module's code or its arguments."""
    digest = hashlib.sha256()
    for pattern in _SOURCES:
        for path in sorted(Path(__file__).parents[1].glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
