"""What a module can be built for, and the tools that turn TVM's output into a shared library."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import attrs
from tvm_ffi import libinfo

if TYPE_CHECKING:
    from tvm_vision.schedules.base import TargetSchedule


_IDLE_PASSES = (
    "s_tir.InjectPermutedLayout",
    "s_tir.InjectVirtualThread",
    "s_tir.InsertHoistIfThenElse",
    "s_tir.RenormalizeSplitPattern",
    "s_tir.StmtSimplify",
    "tirx.RemoveNoOp",
)
"""These take two thirds of TVM's time on a CUDA program, and leave nvcc with the same work."""


_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_ENVIRONMENT = threading.Lock()


class BuildError(RuntimeError):
    """A tool that building needs is missing, or has failed."""


class Target(Protocol):
    def schedule(self) -> "TargetSchedule": ...

    def build(self, function: Any, library: Path) -> Path:
        """Writes the library, and returns the file of generated source that it leaves beside it."""


@attrs.frozen
class Cuda:
    arch: str

    def __str__(self) -> str:
        return f"cuda:{self.arch}"

    def schedule(self) -> "TargetSchedule":
        from tvm_vision.schedules.cuda import CudaSchedule

        return CudaSchedule(self.arch)

    def source(self, function: Any) -> tuple[str, str]:
        """The CUDA C++ of the kernels, and of the host function that launches them."""
        import tvm

        with _source_only(), tvm.transform.PassContext(disabled_pass=_IDLE_PASSES):
            module = tvm.tirx.build(function, tvm.target.Target({"kind": "cuda", "arch": self.arch}, host="cuda_host"))
        return module.imports[0].inspect_source("cuda"), module.inspect_source()

    def build(self, function: Any, library: Path) -> Path:
        nvcc, source = find_nvcc(), library.with_suffix(".cu")
        kernels, host = self.source(function)
        source.write_text(f"{kernels}\n#ifndef __CUDA_ARCH__\n{host}\n#endif\n")
        # The CUDA runtime is linked in, so the library needs only a driver.
        run_tool(
            *(nvcc, source, "-o", library, "-shared", "-std=c++17", "-O2", "-w", f"-ccbin={find_compiler()}"),
            *(f"-gencode=arch=compute_{self.arch[3:]},code={self.arch}", "-Xcompiler=-fPIC,-fvisibility=hidden"),
            *(f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"),
            f"-L{nvcc.parents[1] / 'lib'}",
        )
        return source


@attrs.frozen
class Cpu:
    model: str = "generic"
    """A processor name that LLVM knows."""

    def __str__(self) -> str:
        return f"cpu:{self.model}"

    def schedule(self) -> "TargetSchedule":
        from tvm_vision.schedules.cpu import CpuSchedule

        return CpuSchedule()

    def build(self, function: Any, library: Path) -> Path:
        import tvm

        if self.model != "generic" and self.model not in tvm.target.codegen.llvm_get_cpu_archlist(
            tvm.target.Target("llvm")
        ):
            raise ValueError(f"target: LLVM knows no processor called {self.model!r}")
        compiler, source, code = find_compiler(), library.with_suffix(".ll"), library.with_suffix(".o")
        module = tvm.tirx.build(function, tvm.target.Target({"kind": "llvm", "mcpu": self.model}))
        module.write_to_file(str(source), "ll")
        module.write_to_file(str(code), "o")
        support = Path(__file__).with_name("cpu_runtime.c")
        run_tool(compiler, "-shared", "-fPIC", "-O2", "-pthread", "-o", library, code, "-x", "c", support, "-lm")
        code.unlink()
        return source


@contextmanager
def _source_only() -> Iterator[None]:
    """Where there is a GPU, TVM would also compile the kernels itself, with tools that the `cuda` extra lacks."""
    with _ENVIRONMENT:
        earlier, os.environ[_SOURCE_ONLY] = os.environ.get(_SOURCE_ONLY), "1"
        try:
            yield
        finally:
            del os.environ[_SOURCE_ONLY]
            os.environ.update({_SOURCE_ONLY: earlier} if earlier else {})


def parse_target(name: str) -> Target:
    """`cuda:sm_90`, `cpu` (any processor of this family), `cpu:native` or `cpu:` and an LLVM processor name."""
    if match := re.fullmatch(r"cuda:(sm_\d{2,3}[af]?)", name):
        return Cuda(match[1])
    if match := re.fullmatch(r"cpu(?::([\w.-]+))?", name):
        return Cpu(_native_model() if match[1] == "native" else match[1] or "generic")
    raise ValueError(f"target: expected 'cpu', 'cpu:MODEL' or 'cuda:sm_XY', got {name!r}")


@functools.cache
def _native_model() -> str:
    """A level of the instruction set, not one chip, so that machines sharing a cache also share its entries."""
    if platform.machine() != "x86_64":
        return "generic"
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "x86-64-v3" if {"avx2", "bmi2", "f16c", "fma", "movbe"} <= flags else "generic"


def find_nvcc() -> Path:
    """The nvcc of the `cuda` extra if that is installed, else the one on the path."""
    folders = [str(toolkit / "bin") for toolkit in _pip_toolkits()]
    if found := shutil.which("nvcc", path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return Path(found)
    raise BuildError("building for CUDA needs nvcc: install tvm_vision with its extra, as in `pip install '.[cuda]'`")


def load_cuda_runtime() -> None:
    """TVM's own GPU tensors need the CUDA runtime, and do not look where pip puts it. Call before importing TVM."""
    for toolkit in _pip_toolkits():
        for library in toolkit.glob("lib/libcudart.so.13"):
            ctypes.CDLL(str(library))


def _pip_toolkits() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    return [Path(root, "cu13") for root in (spec and spec.submodule_search_locations) or ()]


def find_compiler() -> str:
    name = os.environ.get("CXX", "g++")
    if found := shutil.which(name):
        return found
    raise BuildError(f"building an operator needs a C++ compiler, and {name} was not found: install g++, or set CXX")


def run_tool(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}".strip())
