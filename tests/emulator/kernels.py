"""Each kernel as a C++ file and a library of its own.

Tests launch only about half of a module's kernels, so the driver compiles each at its first launch. The files are named
by their content, so modules share them, and they outlast edits to other kernels.
"""

import hashlib
import json
import os
import re
import shlex
from pathlib import Path

from tvm_vision.compiler.cache import cache_folder
from tvm_vision.compiler.host import braced
from tvm_vision.compiler.tools import find_compiler, run_tool
from tvm_vision.writing import replace_file

_HEADER = Path(__file__).with_name("cuda.h")

QUICK_LINK = "-nodefaultlibs", "-lgcc"
"""Searching libc and libstdc++ would take most of the linker's time, and the driver has loaded both."""

_FLAGS = (
    *("-std=c++17", "-O1", "-w", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"),
    # These passes would cost more time than they save.
    *("-fno-tree-dominator-opts", "-fno-tree-loop-optimize", "-fno-move-loop-invariants", "-fira-region=one"),
)
_NUMBERED = re.compile(r"\b(?:[A-Za-z]\w*_\d+|cse_v\d+)\b(?!\()")
_PTX = {
    r'asm\("rsqrt.approx.*"\+f"\(a\)\);': "a = 1 / sqrtf(a);",
    r'asm\("rcp.approx.*"\+f"\(a\)\);': "a = 1 / a;",
    r'asm\("and.b32.*"r"\(b\)\);': "a &= b;",
}


def folder():
    digest = hashlib.sha256(_HEADER.read_bytes() + Path(__file__).read_bytes()).hexdigest()
    return cache_folder() / f"emulator-{digest[:24]}"


def image(kernel, prelude, shared_bytes, folder):
    """Writes the kernel's file, and returns the C++ of its `Image`."""
    text, header = _source(kernel, prelude).encode(), _precompiled_header(folder)
    source = folder / f"{hashlib.sha256(text).hexdigest()[:24]}.cc"
    if not source.exists():
        replace_file(source, text)
    compiler = [*find_compiler(), *_FLAGS, "-include", str(header), str(source), "-shared", *QUICK_LINK]
    library = str(source.with_suffix(".so"))
    command = "{0} -o {1}.$$ && mv {1}.$$ {1}".format(shlex.join(compiler), shlex.quote(library))
    fields = braced(json.dumps(field, ensure_ascii=False) for field in (library, command, shared_bytes))
    return f'Image {kernel.name}_source asm("{kernel.name}_image") = {fields};\n'


def without_numbers(text):
    """Renumbers the variables, since TVM numbers them through a whole module."""
    names = {}
    return _NUMBERED.sub(lambda name: names.setdefault(name[0], f"v_{len(names)}"), text)


def _source(kernel, prelude):
    body = kernel.text.partition("\n")[2]
    helpers = prelude[prelude.index("#define ushort") :].split("#endif", 1)[1]
    for instruction, statement in _PTX.items():
        helpers = re.sub(instruction, statement, helpers)
    body = re.sub(r"extern __shared__ .* (\w+)\[\];", r"uchar* \1 = emulator::current->shared;", body)
    parameters = [parameter.rsplit(" ", 1) for parameter in kernel.parameters.split(", ")]
    loads = "".join(f"  {kind} {name} = *({kind}*)arguments[{i}];\n" for i, (kind, name) in enumerate(parameters))
    head = 'extern "C" __attribute__((visibility("default"))) void run(void** arguments) {'
    return f"{helpers}\n{head}\n{without_numbers(loads + body)}"


def _precompiled_header(folder):
    header = folder / _HEADER.name
    if not header.exists():
        folder.mkdir(exist_ok=True)
        unfinished = header.with_suffix(f".{os.getpid()}")
        run_tool(*find_compiler(), *_FLAGS, "-x", "c++-header", _HEADER, "-o", unfinished)
        unfinished.rename(f"{header}.gch")
        replace_file(header, _HEADER.read_bytes())
    return header
