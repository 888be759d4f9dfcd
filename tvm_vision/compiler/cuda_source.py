"""The CUDA C++ that TVM generates, in the parts that NVRTC and the host's compiler take."""

import re
from collections import deque
from typing import Any

import attrs
import tvm_ffi

from .codegen import generate

_KERNEL = re.compile(r'^extern "C" __global__ [^\n]*? (\w+)\(([^()\n]*)\) \{\n.*?^\}\n', re.DOTALL | re.MULTILINE)
_recent: deque[tuple[Any, bool, "CudaSource"]] = deque(maxlen=4)
_WAIT = """\
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (gridDim.z > 1) return;
"""
"""No grid is that deep. The branch is there because the compiler may move a read-only load above the wait alone."""


@attrs.frozen
class Kernel:
    name: str
    parameters: str
    text: str

    def waiting(self) -> "Kernel":
        """For programmatic dependent launch: it first waits until the previous kernel's writes are visible."""
        head, _, body = self.text.partition("\n")
        return attrs.evolve(self, text=f"{head}\n{_WAIT}{body}")


@attrs.frozen
class CudaSource:
    prelude: str
    """What every kernel needs before it."""
    kernels: list[Kernel]
    main: str
    """The host function, which launches them."""

    @classmethod
    def generate(cls, function: Any, arch: str) -> "CudaSource":
        """Targets whose schedules agree share the work. Only the lack of bfloat16 makes TVM write other source."""
        has_bfloat16 = not arch.endswith("_75")
        for earlier, had_bfloat16, source in list(_recent):
            if had_bfloat16 == has_bfloat16 and tvm_ffi.structural_equal(earlier, function):
                return source
        module = generate(function, {"kind": "cuda", "arch": arch.replace("compute", "sm")}, "cuda_host")
        device, host = module.imports[0].inspect_source("cuda"), module.inspect_source()
        kernels = [Kernel(match[1], match[2], match[0]) for match in _KERNEL.finditer(device)]
        # What comes before `main` is written for the CUDA runtime. `launch.h` takes its place.
        source = cls(device[: device.index('extern "C" __global__')], kernels, host[host.index("#ifdef __cplusplus") :])
        _recent.append((function, has_bfloat16, source))
        return source

    def with_dependent_launch(self) -> "CudaSource":
        """For sm_90 and later, and for `launch.h` alone. TVM's own launcher takes the kernels as they were."""
        return attrs.evolve(self, kernels=[kernel.waiting() for kernel in self.kernels])

    @property
    def device_code(self) -> str:
        return "\n".join([self.prelude, *(kernel.text for kernel in self.kernels)])

    @property
    def host_code(self) -> str:
        return "\n".join([*(f"KERNEL({kernel.name}, {kernel.parameters});" for kernel in self.kernels), self.main])
