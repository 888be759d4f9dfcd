"""One shared library of a folder, loaded into this process."""

import ctypes
import functools
import importlib
import os
from pathlib import Path
from typing import Any

from . import bare_call, elf
from .manifest import Entry, ManifestError, checksum, require_this_host
from .place import ArrayPlace
from .runners import NativeRunner
from .signature import SCRATCH_DTYPE
from .upgrades import MainRunner

_checksums: dict[Path, list[str]] = {}
"""Of the libraries that have been loaded from each path."""


class Module:
    def __init__(self, folder: Path, entry: Entry) -> None:
        """Raises a `ManifestError` if the file is not the entry's, or if this machine cannot load it."""
        self.entry = entry
        path = folder / entry.library
        if not os.path.isfile(path) or checksum(path) != entry.sha256:
            raise ManifestError(f"{path} is missing, or is not the library that the manifest describes")
        require_this_host(folder, elf.host_of(path.read_bytes()))
        self._path = _spelling(path.absolute(), entry.sha256)
        bare_call.load_ffi_library()
        try:
            self._library = ctypes.CDLL(self._path)
        except OSError as error:
            raise ManifestError(f"cannot load {path}: {error}") from error

    @functools.cached_property
    def functions(self) -> Any:
        """The library as a `tvm_ffi.Module`."""
        return importlib.import_module("tvm_ffi").load_module(self._path)

    def runner(self, place: ArrayPlace) -> Any:
        if self.entry.is_format_1:
            return MainRunner(place, self.entry.signature, self.functions["main"])
        call = self.functions["call"] if place.uses_tvm_ffi else bare_call.bind(self._library)
        dtypes = [*(result.dtype for result in self.entry.signature.results), SCRATCH_DTYPE]
        return NativeRunner(place, self.entry.signature, call, place.python_call(self._library, dtypes))


def _spelling(path: Path, sha256: str) -> str:
    """`dlopen` answers a path that it has seen with the old library, so a replaced one gets its path spelt anew."""
    seen = _checksums.setdefault(path, [])
    if sha256 not in seen:
        seen.append(sha256)
    return f"{path.parent}{'/.' * seen.index(sha256)}/{path.name}"
