"""Which devices can run a library. `compiler/host/entry.h` applies the same rule to GPUs for callers in C."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from . import driver
from .elf import THIS_HOST

_TARGET = re.compile(r"cuda:(sm|compute)_(\d{2,3})([af]?)")
_ANY_LATER = 999
_ORIN = 87
_ORIN_RUNS_OTHER_CODE_FROM = 13, 2
"""Before this version of CUDA, a Jetson Orin runs no machine code but its own."""
_AVX2_LEVEL = "x86-64-v3"


class Gpu(NamedTuple):
    capability: int
    """Such as 86 for sm_86."""
    shared_bytes: int
    """The most shared memory that one block can have."""
    cuda: int
    cuda_minor: int
    """With `cuda`, the version of CUDA that its driver is for."""

    @classmethod
    def at(cls, index: int) -> "Gpu":
        return cls(driver.capability(index), driver.shared_bytes(index), *driver.cuda_version())

    def __str__(self) -> str:
        memory = f"{self.shared_bytes // 1024} KiB of shared memory"
        return f"sm_{self.capability}, {memory}, a driver for CUDA {self.cuda}.{self.cuda_minor}"

    def runs(self, target: str) -> bool:
        """Whether the target's instruction set is one of this GPU's."""
        if self.capability == _ORIN and (self.cuda, self.cuda_minor) < _ORIN_RUNS_OTHER_CODE_FROM:
            return self.capability in capabilities(target) and (is_ptx(target) or capabilities(target).start == _ORIN)
        return self.capability in capabilities(target)


class Needs(NamedTuple):
    """What a library asks of a GPU, besides the architecture that its target names."""

    shared_bytes: int = 0
    cuda: int = 0
    cuda_minor: int = 0
    """0 for machine code, which loads on any driver of its major version. PTX needs a driver as new as its NVRTC."""

    def are_met(self, target: str, gpu: Gpu | None) -> bool:
        """None is this machine's CPU."""
        if gpu is None:
            return not capabilities(target) and (target != f"cpu:{_AVX2_LEVEL}" or cpu_level() == _AVX2_LEVEL)
        has_driver = (gpu.cuda, gpu.cuda_minor) >= (self.cuda, self.cuda_minor)
        return gpu.runs(target) and gpu.shared_bytes >= self.shared_bytes and has_driver

    def describe(self, target: str) -> str:
        parts = [f"{self.shared_bytes // 1024} KiB"] if self.shared_bytes else []
        parts += [driver.first_version(self.cuda, self.cuda_minor)] if self.cuda else []
        return f"{target} ({', '.join(parts)})" if parts else target


def is_ptx(target: str) -> bool:
    return target.startswith("cuda:compute")


def capabilities(target: str) -> range:
    """The compute capabilities that run a target's code, which are none for a CPU's.

    Machine code (`sm_80`) runs on later GPUs of its own generation, and PTX (`compute_80`) on all later ones.
    """
    if not (match := _TARGET.fullmatch(target)):
        return range(0)
    first = int(match[2])
    if match[3] == "a" or target == f"cuda:sm_{_ORIN}":
        return range(first, first + 1)
    return range(first, _ANY_LATER if is_ptx(target) and not match[3] else first // 10 * 10 + 10)


def preference(target: str) -> tuple[bool, int, int]:
    """Sorts the best fit first: machine code before PTX, then the latest architecture."""
    return is_ptx(target), -capabilities(target).start, len(capabilities(target))


@functools.cache
def cpu_level() -> str:
    """What `cpu:native` means here: a level of the instruction set, so that similar machines can share modules."""
    if THIS_HOST != "x86_64":
        return "generic"
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return _AVX2_LEVEL if {"avx2", "bmi2", "f16c", "fma", "movbe"} <= flags else "generic"
