"""Runs the generated CUDA source on the CPU, so that the CUDA schedules are tested without a GPU."""

import ctypes
import functools
import hashlib
import re
import tempfile
from pathlib import Path

import attrs

from tvm_vision.compiler import host
from tvm_vision.compiler.cuda_source import CudaSource
from tvm_vision.compiler.targets import Cuda
from tvm_vision.compiler.tools import find_compiler, run_tool

ORDERS = ("forward", "backward", "shuffled", "interleaved")

_HERE = Path(__file__).parent
_DRIVER = "libemulated_cuda.so"
_FLAGS = (*host.FLAGS, "-ffp-contract=off", f"-I{_HERE}")


@attrs.frozen
class EmulatedCuda(Cuda):
    """The module's own host code, with a stand-in for the driver, and NumPy arrays for device memory."""

    digest: str = hashlib.sha256((_HERE / "cuda.h").read_bytes() + Path(__file__).read_bytes()).hexdigest()

    def __str__(self):
        return f"emulated:{self.arch}"

    def build(self, function, signature, library):
        source = CudaSource.generate(function, self.arch)
        kernels = source.prelude[source.prelude.index("#define ushort") :].split("#endif", 1)[1]
        for kernel in source.kernels:
            kernels += (
                kernel.text.replace(f" {kernel.name}(", f" {kernel.name}_kernel(", 1) + f"IMAGE({kernel.name});\n"
            )
        kernels = re.sub(r"extern __shared__ .* (\w+)\[\];", r"uchar* \1 = emulator::current->shared;", kernels)
        kernels = re.sub(r'asm\("rsqrt.approx.*"\+f"\(a\)\);', "a = 1 / sqrtf(a);", kernels)
        kernels = re.sub(r'asm\("rcp.approx.*"\+f"\(a\)\);', "a = 1 / a;", kernels)
        main = source.host_code.replace("kDLCUDA", "kDLCPU")
        main = re.sub(r"\.device\.device_type\)? == 2\b", lambda match: match[0][:-1] + "1", main)
        main = re.sub(r"\(int64_t\)2\);(?=\s+\(\(\(TVMFFIAny\*\)stack_ffi_any\)\[1\])", "(int64_t)1);", main)
        files = library.with_suffix(".cc"), library.with_suffix(".host.cc")
        files[0].write_text(f'#include "cuda.h"\n{kernels}')
        files[1].write_text('#pragma GCC optimize("O0")\n' + host.source(signature, "launch.h", main))
        defines = (
            f"-DSHARED_BYTES={self.schedule().shared_bytes}",
            f'-DDRIVER_LIBRARY="{_DRIVER}"',
            "-DDEVICE_TYPE=kDLCPU",
        )
        run_tool(*find_compiler(), *_FLAGS, *defines, *files, "-o", library)
        return files[0]


def set_order(order):
    """Chooses who runs first. Call it before loading an emulated module."""
    _scheduler().set_order(ORDERS.index(order))


@functools.cache
def _scheduler():
    with tempfile.TemporaryDirectory() as folder:
        library, sources = Path(folder, _DRIVER), (_HERE / "threads.cc", _HERE / "driver.cc")
        run_tool(
            *find_compiler(), *_FLAGS, "-O2", "-fvisibility=default", f"-Wl,-soname,{_DRIVER}", *sources, "-o", library
        )
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
