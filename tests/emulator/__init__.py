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

from . import kernels

ORDERS = ("forward", "backward", "shuffled", "interleaved")

_HERE = Path(__file__).parent
_DRIVER = "libemulated_cuda.so"
_FLAGS = (*host.FLAGS, f"-I{_HERE}")


@attrs.frozen
class EmulatedCuda(Cuda):
    """The module's own host code, with a stand-in for the driver, and NumPy arrays for device memory."""

    digest: str = hashlib.sha256(Path(__file__).read_bytes() + (_HERE / "image.h").read_bytes()).hexdigest()
    kernel_folder: Path = attrs.field(factory=kernels.folder)

    def __str__(self):
        return f"emulated:{self.arch}"

    def build(self, function, signature, library):
        source = CudaSource.generate(function, self.arch)
        main = source.host_code.replace("kDLCUDA", "kDLCPU")
        main = re.sub(r"\.device\.device_type\)? == 2\b", lambda match: match[0][:-1] + "1", main)
        main = re.sub(r"\(int64_t\)2\);(?=\s+\(\(\(TVMFFIAny\*\)stack_ffi_any\)\[1\])", "(int64_t)1);", main)
        shared_bytes = self.schedule().shared_bytes
        images = "".join(kernels.image(k, source.prelude, shared_bytes, self.kernel_folder) for k in source.kernels)
        path = library.with_suffix(".cc")
        path.write_text(f'#include "image.h"\n{images}{host.source(signature, "launch.h", main)}')
        defines = f'-DDRIVER_LIBRARY="{_DRIVER}"', "-DDEVICE_TYPE=kDLCPU"
        run_tool(*find_compiler(), *_FLAGS, "-O0", *defines, path, *kernels.QUICK_LINK, "-o", library)
        return path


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
