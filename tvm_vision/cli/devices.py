"""The device that a command runs on."""

import numpy as np

from tvm_vision.compiler import nvrtc, precompiled
from tvm_vision.compiler.targets import gpu_target
from tvm_vision.compiler.tools import BuildError
from tvm_vision.runtime import driver
from tvm_vision.runtime.place import ArrayPlace
from tvm_vision.runtime.places import place_of

_CUDA_OF_TVM = 13
"""TVM's wheel is linked with the runtime of this version."""


def choose_place(target: str | None) -> tuple[ArrayPlace, str]:
    """Where to run, and a description of it. A GPU is reached through TVM's tensors, so no other library is needed."""
    is_gpu, description = choose_device(target, _CUDA_OF_TVM)
    if not is_gpu:
        return place_of(np.empty(0), "x"), description
    nvrtc.load_cuda_runtime()
    import tvm

    return place_of(tvm.runtime.empty((1,), "int8", tvm.cuda(0)), "x"), description


def choose_device(target: str | None, oldest_cuda: int = 12) -> tuple[bool, str]:
    """Whether to run on the first GPU, and a description. A GPU that cannot be used is an error only if asked for."""
    if target in ("cpu", "cpu:native"):
        return False, "the CPU"
    if target and target.partition(":")[0] != "cuda":
        raise ValueError(f"target: expected 'cuda' or 'cpu', got {target!r}")
    try:
        arch = _usable_architecture(oldest_cuda)
    except (driver.DriverError, BuildError) as error:
        if target:
            raise
        return False, f"the CPU, because {error}"
    if target not in (None, "cuda", f"cuda:{arch}"):
        raise ValueError(f"target: this machine's GPU is cuda:{arch}, and cannot run {target}")
    return True, f"CUDA: {driver.device_name(0)}, {arch}"


def _usable_architecture(oldest_cuda: int) -> str:
    target = gpu_target(0, oldest_cuda)
    if not precompiled.folder():
        nvrtc.find(target.newest_cuda)
    return target.arch
