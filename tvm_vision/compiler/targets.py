"""What a module can be built for. Choosing a target imports neither TVM nor a compiler."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from tvm_vision.runtime import driver
from tvm_vision.runtime.elf import THIS_HOST
from tvm_vision.runtime.fit import Gpu, Needs, capabilities, cpu_level, is_ptx
from tvm_vision.runtime.place import ArrayPlace
from tvm_vision.runtime.signature import Signature

from . import nvrtc
from .tools import BuildError as BuildError  # Pickles of 0.1.0 look for it here.
from .tools import find_compiler

if TYPE_CHECKING:
    from tvm_vision.schedules.base import TargetSchedule

GENERATIONS = ("sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120")
"""Each other supported GPU runs the machine code of one of these."""
_PORTABLE = "compute_90"
"""PTX, which the driver compiles for a GPU that came after NVRTC."""
_OLDEST_CAPABILITY = 75


class Target(Protocol):
    @property
    def host(self) -> str:
        """The architecture of the CPU that loads the module."""

    def __hash__(self) -> int: ...

    def require_tools(self) -> None:
        """Raises a `BuildError` that names what is missing."""

    def schedule(self) -> "TargetSchedule": ...

    def needs(self) -> Needs: ...

    def build(self, function: Any, signature: Signature, library: Path) -> Path:
        """Writes the library, and returns the file of generated source that it leaves beside it."""


@attrs.frozen
class Cuda:
    arch: str
    multiprocessors: int | None = None
    """Those of the GPU that will run the code, if that is known."""
    newest_cuda: int | None = None
    """The latest major version of CUDA that its driver runs, if that is known."""
    host: str = attrs.field(default=THIS_HOST, kw_only=True)

    def __str__(self) -> str:
        return f"cuda:{self.arch}"

    def schedule(self) -> "TargetSchedule":
        from tvm_vision.schedules.cuda import CudaSchedule

        return CudaSchedule(self.arch, self.multiprocessors)

    def needs(self) -> Needs:
        from tvm_vision.schedules.cuda.device import Device

        compiler = nvrtc.find(self.newest_cuda)
        minor = compiler.minor_version() if is_ptx(f"cuda:{compiler.nearest(self.arch)}") else 0
        return Needs(Device.typical(self.arch).shared_bytes, compiler.version, minor)

    def require_tools(self) -> None:
        find_compiler(self.host)
        nvrtc.find(self.newest_cuda)

    def build(self, function: Any, signature: Signature, library: Path) -> Path:
        from .linking import link_cuda

        compiler = nvrtc.find(self.newest_cuda)
        return link_cuda(function, signature, library, compiler, compiler.nearest(self.arch), self.host)


@attrs.frozen
class Cpu:
    model: str = "generic"
    """A processor name that LLVM knows."""
    host: str = attrs.field(default=THIS_HOST, kw_only=True)

    def __str__(self) -> str:
        return f"cpu:{self.model}"

    def schedule(self) -> "TargetSchedule":
        from tvm_vision.schedules.cpu import CpuSchedule

        return CpuSchedule()

    def needs(self) -> Needs:
        return Needs()

    def require_tools(self) -> None:
        find_compiler(self.host)

    def build(self, function: Any, signature: Signature, library: Path) -> Path:
        from .linking import link_cpu

        return link_cpu(function, signature, library, self.model, self.host)


def parse_target(name: str, host: str = THIS_HOST, newest_cuda: int | None = None) -> Target:
    """`cuda:sm_90`, `cuda:compute_90` (PTX), `cpu` (any of the host's), `cpu:native` or `cpu:` and an LLVM name."""
    if runs_on := capabilities(name):
        if runs_on.start < _OLDEST_CAPABILITY:
            raise ValueError(f"target: expected sm_{_OLDEST_CAPABILITY} or later, got {name!r}")
        return Cuda(name.removeprefix("cuda:"), newest_cuda=newest_cuda, host=host)
    if not (match := re.fullmatch(r"cpu(?::([\w.-]+))?", name)):
        raise ValueError(f"target: expected 'cpu', 'cpu:MODEL' or 'cuda:sm_XY', got {name!r}")
    if match[1] == "native" and host != THIS_HOST:
        raise ValueError(f"target: cpu:native is this machine's, which is {THIS_HOST} and not {host}")
    return Cpu(cpu_level() if match[1] == "native" else match[1] or "generic", host=host)


def parse_targets(names: Sequence[str], host: str | None = None, newest_cuda: int | None = None) -> list[Target]:
    """Here `cuda` stands for each generation that NVRTC knows, and for PTX."""
    targets = [parse_target(own, host or THIS_HOST, newest_cuda) for n in names for own in _expanded(n, newest_cuda)]
    for target in targets:
        if isinstance(target, Cuda) and (compiler := nvrtc.find(newest_cuda)).nearest(target.arch) != target.arch:
            raise ValueError(f"target: this NVRTC knows {', '.join(compiler.architectures())}, and not {target}")
    return list(dict.fromkeys(targets))


def _expanded(name: str, newest_cuda: int | None) -> list[str]:
    if name != "cuda":
        return [name]
    known = nvrtc.find(newest_cuda).architectures()
    return [f"cuda:{arch}" for arch in (*(arch for arch in GENERATIONS if arch in known), _PORTABLE)]


def target_of(place: ArrayPlace) -> Target:
    """The exact device that a place's arrays are on."""
    return parse_target(place.target) if place.gpu is None else gpu_target(place.gpu)


def gpu_target(index: int, oldest_cuda: int = 12) -> Cuda:
    """Raises a `DriverError` that names the version needed, if the GPU or its driver is too old."""
    gpu = Gpu.at(index)
    if gpu.capability < _OLDEST_CAPABILITY:
        raise driver.DriverError(
            f"the {driver.device_name(index)} has compute capability {gpu.capability / 10}, "
            f"and {_OLDEST_CAPABILITY / 10} or later is needed"
        )
    if gpu.cuda < oldest_cuda:
        raise driver.DriverError(
            f"the NVIDIA driver is for CUDA {gpu.cuda}, and {driver.first_version(oldest_cuda)} is needed"
        )
    return Cuda(f"sm_{gpu.capability}", driver.multiprocessors(index), gpu.cuda)
