"""The packed functions that a built graph calls: `tvm_vision.NAME_ID(arguments..., results..., scratch)`.

A graph has scratch sizes built in, so the ID, which comes from the libraries' checksums, ties it to those libraries.
"""

import ctypes
import functools
import itertools
import os
import tempfile
from pathlib import Path

import tvm

from tvm_vision.compiler.c_library import RELAY_HEADER
from tvm_vision.compiler.tools import find_compiler, run_tool
from tvm_vision.runtime import Operator
from tvm_vision.runtime.elf import THIS_HOST
from tvm_vision.runtime.manifest import Entry, Manifest, require_this_host

from . import format_1

_loads = itertools.count()


def function_name(manifest: Manifest, name: str, entry: Entry) -> str:
    return f"tvm_vision.{name}_{format_1.identity(entry) if entry.is_format_1 else manifest.identity(name)}"


def register(folder: Path, manifest: Manifest) -> None:
    """Registers those of a folder's functions that this process lacks."""
    for name, builds in manifest.builds.items():
        for entry in builds:
            function = function_name(manifest, name, entry)
            if manifest.host != THIS_HOST:  # A graph can be cross-compiled with it, and is refused when it runs.
                tvm.register_func(function, lambda *_: require_this_host(folder, manifest.host), override=True)
                continue
            operator = Operator(folder, entry)  # This verifies the library's checksum.
            if tvm.get_global_func(function, allow_missing=True) is not None:
                continue
            if entry.is_format_1:
                tvm.register_func(function, functools.partial(format_1.call, operator))
            else:
                _register_natively(folder)


def _register_natively(folder: Path) -> None:
    """Compiles the header that a C++ program would include against this TVM, and calls its `register_operators`."""
    includes = [f"-I{path}" for path in (folder, *tvm._ffi.libinfo.find_include_path())]
    with tempfile.TemporaryDirectory() as work:
        source = Path(work, "relay.cc")
        source.write_text(f"#include <{RELAY_HEADER}>\nauto* register_operators = tvm_vision::register_operators;\n")
        path = source.with_suffix(".so")
        run_tool(*find_compiler(), "-std=c++17", "-O1", "-shared", "-fPIC", *includes, source, "-ldl", "-o", path)
        library = ctypes.CDLL(str(path))
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p).in_dll(library, "register_operators")
    # Entries may have been added since the last load, and `dlopen` reads a file again only under a new path.
    tvm._ffi.base.check_call(function(os.fsencode(folder) + b"/." * next(_loads)))
