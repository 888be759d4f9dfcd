"""Runs the generated CUDA source on the CPU, so that the CUDA schedules are tested without a GPU."""

import ctypes
import functools
import hashlib
import re
import tempfile
from pathlib import Path

import attrs
from tvm_ffi import libinfo

from tvm_vision.compiler.targets import Cuda, find_compiler, run_tool

ORDERS = ("forward", "backward", "shuffled")

_HERE = Path(__file__).parent
_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing"),
    *(f"-I{_HERE}", f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"),
)


@attrs.frozen
class EmulatedCuda(Cuda):
    def __str__(self):
        return f"emulated-{hashlib.sha256((_HERE / 'cuda.h').read_bytes()).hexdigest()[:8]}:{self.arch}"

    def build(self, function, library):
        kernels, host = self.source(function)
        kernels = kernels[kernels.index("#define ushort") :].split("#endif", 1)[1]
        kernels = re.sub(r"extern __shared__ .* (\w+)\[\];", r"uchar* \1 = emulator::current->shared;", kernels)
        kernels = re.sub(r'asm\("rsqrt.approx.*"\+f"\(a\)\);', "a = 1 / sqrtf(a);", kernels)
        kernels = re.sub(r'asm\("rcp.approx.*"\+f"\(a\)\);', "a = 1 / a;", kernels)
        # NumPy arrays stand in for device memory.
        host = re.sub(r"#include .*", "", host).replace("kDLCUDA", "kDLCPU")
        host = re.sub(r"\.device\.device_type\)? == 2\b", lambda match: match[0][:-1] + "1", host)
        host = re.sub(r"\(int64_t\)2\);(?=\s+\(\(\(TVMFFIAny\*\)stack_ffi_any\)\[1\])", "(int64_t)1);", host)
        source = library.with_suffix(".cc")
        source.write_text(f'#include "cuda.h"\n{kernels}\n{host}')
        limit = f"-DSHARED_BYTES={self.schedule().shared_bytes}"
        run_tool(find_compiler(), *_FLAGS, "-O1", "-Wl,-Bsymbolic", limit, source, "-o", library)
        return source


def set_order(order):
    """Chooses who runs first. Call it before loading an emulated module."""
    _scheduler().set_order(ORDERS.index(order))


@functools.cache
def _scheduler():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "threads.so")
        run_tool(find_compiler(), *_FLAGS, "-O2", "-DSHARED_BYTES=0", _HERE / "threads.cc", "-o", library)
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
