"""Makes the CPU-only wheel of TVM 0.19 build and run CUDA graphs, as a TVM built with `USE_CUDA` does.

`.ci/relay-env` installs this file as `tvm.cuda_addon`, beside the library made from addon.cc. Building needs no GPU.
"""

import contextlib
import ctypes
import json
import tempfile
from pathlib import Path
from typing import Any

import tvm

with contextlib.suppress(OSError):
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
ctypes.CDLL(str(Path(__file__).with_name("libcuda_addon.so")))


@tvm.register_func("target.build.cuda")
def build_cuda(module: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Module:
    from tvm_vision.compiler import nvrtc

    names, kernels = zip(*module.functions.items(), strict=True)
    source = tvm.get_global_func("cuda_addon.source")(list(names), list(kernels))
    launches = {str(kernel.attrs["global_symbol"]): _launch_info(kernel) for kernel in kernels}
    with tempfile.TemporaryDirectory() as work:
        Path(work, "kernels.cubin").write_bytes(nvrtc.find().compile(source, target.arch))
        Path(work, "kernels.tvm_meta.json").write_text(json.dumps({"tvm_version": "0.1.0", "func_info": launches}))
        return tvm.runtime.load_module(f"{work}/kernels.cubin")


def _launch_info(kernel: tvm.tir.PrimFunc) -> dict[str, Any]:
    return {
        "name": "",
        "arg_types": [parameter.dtype for parameter in kernel.params],
        "launch_param_tags": [str(tag) for tag in kernel.attrs["tir.kernel_launch_params"]],
    }
