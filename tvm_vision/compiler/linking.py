"""From a lowered function to a shared library, for each kind of target."""

import ctypes
import functools
import tempfile
from pathlib import Path
from typing import Any

import tvm

from tvm_vision.runtime.elf import THIS_HOST
from tvm_vision.runtime.fit import capabilities
from tvm_vision.runtime.signature import Signature

from . import host
from .codegen import generate
from .cuda_source import CudaSource
from .nvrtc import Nvrtc
from .tools import find_compiler, in_parallel, run_tool

_DEPENDENT_LAUNCH_CAPABILITY = 90


def link_cuda(function: Any, signature: Signature, library: Path, nvrtc: Nvrtc, arch: str, machine: str) -> Path:
    """Each kernel and the host code compile in parallel. The library needs only a driver."""
    compiler = [*find_compiler(machine), *host.FLAGS]
    source = CudaSource.generate(function, arch)
    if capabilities(f"cuda:{arch}").start >= _DEPENDENT_LAUNCH_CAPABILITY:
        source = source.with_dependent_launch()
        compiler.append("-DKERNELS_WAIT")
    with tempfile.TemporaryDirectory(dir=library.parent) as name:
        work = Path(name)
        (work / "host.cc").write_text(host.source(signature, "launch.h", source.host_code))
        jobs = [functools.partial(nvrtc.compile, source.prelude + kernel.text, arch) for kernel in source.kernels]
        *images, _ = in_parallel([*jobs, lambda: run_tool(*compiler, "-c", "host.cc", folder=work)])
        embedded = host.embed({kernel.name: image for kernel, image in zip(source.kernels, images, strict=True)}, work)
        run_tool(*compiler, "host.o", embedded, "-ldl", "-o", library.absolute(), folder=work)
    library.with_suffix(".cu").write_text(f"{source.device_code}\n#ifndef __CUDACC__\n{source.host_code}#endif\n")
    return library.with_suffix(".cu")


def link_cpu(function: Any, signature: Signature, library: Path, model: str, machine: str) -> Path:
    target = {"kind": "llvm"} if machine == THIS_HOST else {"kind": "llvm", "mtriple": f"{machine}-linux-gnu"}
    if model != "generic" and model not in tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(target)):
        raise ValueError(f"target: LLVM knows no processor called {model!r} for {machine}")
    compiler = [*find_compiler(machine), *host.FLAGS]
    module = generate(function, target | {"mcpu": model})
    library.with_suffix(".ll").write_text(module.inspect_source("ll"))
    with tempfile.TemporaryDirectory(dir=library.parent) as name:
        work = Path(name)
        (work / "host.cc").write_text(host.source(signature, "cpu.h"))
        (work / "main.o").write_bytes(_object_code(module))
        run_tool(*compiler, "host.cc", "main.o", "-lm", "-o", library.absolute(), folder=work)
    return library.with_suffix(".ll")


def _object_code(module: Any) -> bytes:
    """Through a file in memory, because LLVM ends the process when a disk is full."""
    # From libc, because a Python that was built against an old one, as conda-forge's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"object", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    with open(descriptor, "rb") as memory:
        module.write_to_file(f"/proc/self/fd/{descriptor}", "o")
        return memory.read()
