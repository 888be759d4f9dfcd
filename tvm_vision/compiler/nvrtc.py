"""NVRTC, which turns CUDA C++ into machine code. It reads no header of the system's, so any glibc will do.

It is called through ctypes, because NVIDIA's bindings are tied to one major version of CUDA.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import attrs

from .tools import BuildError

_FLAGS = "-std=c++17", "-w", "-default-device"
_PRELUDE = """\
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t;
typedef unsigned uint32_t; typedef unsigned long uint64_t;
"""
_TVMS_PRELUDE = re.compile(r"#ifdef __CUDACC_RTC__\n.*?\n#endif\n", re.DOTALL)
"""It takes those types from libcu++, which would double the time of a small kernel."""


@attrs.frozen
class Nvrtc:
    library: Path
    headers: Path
    """Only kernels on 16-bit floats need any."""

    @property
    def version(self) -> int:
        """The major version of CUDA."""
        return int(self.library.suffix[1:])

    def minor_version(self) -> int:
        _load(self.library).nvrtcVersion(byref(c_int()), byref(minor := c_int()))
        return minor.value

    def architectures(self) -> list[str]:
        """Those that it compiles for, oldest first."""
        nvrtc = _load(self.library)
        count = c_int()
        nvrtc.nvrtcGetNumSupportedArchs(byref(count))
        nvrtc.nvrtcGetSupportedArchs(numbers := (c_int * count.value)())
        return [f"sm_{number}" for number in numbers]

    def nearest(self, arch: str) -> str:
        """`arch` if it knows that, or else the latest PTX that a GPU of that architecture can run."""
        wanted = int(re.sub(r"\D", "", arch))
        known = [int(name[3:]) for name in self.architectures()]
        return arch if wanted in known else f"compute_{max(number for number in known if number < wanted)}"

    def compile(self, source: str, arch: str) -> bytes:
        """TVM's CUDA source as machine code for `sm_XY`, or as PTX for `compute_XY`. Threads may compile at once."""
        nvrtc = _load(self.library)
        program = c_void_p()
        text = _PRELUDE + _TVMS_PRELUDE.sub("", source, count=1)
        flags = *_FLAGS, f"-arch={arch}", f"-I{self.headers}"
        if status := nvrtc.nvrtcCreateProgram(byref(program), text.encode(), b"kernels.cu", 0, None, None):
            raise BuildError(f"NVRTC could not start, and gave the status {status}")
        try:
            if nvrtc.nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*map(str.encode, flags))):
                log = _output(nvrtc, program, "ProgramLog").decode(errors="replace").strip("\0\n")
                raise BuildError(f"NVRTC {self.version} failed for {arch}:\n{log}")
            return _output(nvrtc, program, "PTX" if arch.startswith("compute") else "CUBIN")
        finally:
            nvrtc.nvrtcDestroyProgram(byref(program))


def find(newest: int | None = None) -> Nvrtc:
    """The latest NVRTC, from pip or from a CUDA toolkit. A driver runs nothing past its `newest` CUDA."""
    found = sorted(_installed(), key=lambda nvrtc: -nvrtc.version)
    if suitable := [nvrtc for nvrtc in found if nvrtc.version <= (newest or nvrtc.version)]:
        return suitable[0]
    if newest == 12:
        raise BuildError(
            "building for a driver older than 580 needs the NVRTC of CUDA 12: install tvm_vision with its extra, "
            "as in `pip install '.[cuda12]'`, or update the driver"
        )
    raise BuildError("building for CUDA needs NVRTC: install tvm_vision with its extra, as in `pip install '.[cuda]'`")


def load_cuda_runtime() -> None:
    """Makes TVM's own GPU tensors work, whether or not TVM has been imported yet.

    TVM's CUDA library needs the CUDA runtime. It does not look where pip puts that, and TVM tries it only once.
    """
    libraries = [library for root in _pip_roots() for library in root.glob("cu13/lib/libcudart.so.13")]
    if tvm_file := getattr(sys.modules.get("tvm"), "__file__", None):
        libraries.append(Path(tvm_file).with_name("lib") / "libtvm_runtime_cuda.so")
    for library in libraries:
        with contextlib.suppress(OSError):  # There may be no driver.
            ctypes.CDLL(str(library))


def _installed() -> Iterator[Nvrtc]:
    layouts = [(root / "cu13/lib", root / "cu13/include") for root in _pip_roots()]
    layouts += [(root / "cuda_nvrtc/lib", root / "cuda_runtime/include") for root in _pip_roots()]
    for toolkit in _toolkits():
        layouts += [(folder, toolkit / "include") for folder in (*toolkit.glob("lib*"), *toolkit.glob("lib/*-gnu"))]
    for folder, headers in layouts:
        yield from (Nvrtc(library, headers) for library in folder.glob("libnvrtc.so.1[2-9]"))


def _toolkits() -> Iterator[Path]:
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")


def _pip_roots() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    return list(map(Path, (spec and spec.submodule_search_locations) or ()))


@functools.cache
def _load(library: Path) -> ctypes.CDLL:
    # NVRTC opens its built-in functions by name alone, which finds them only once they are loaded.
    for builtins in library.parent.glob(f"libnvrtc-builtins.so{library.suffix}.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(library))


def _output(nvrtc: ctypes.CDLL, program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, byref(size))
    data = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
    return data.raw
