"""Building and running Relax modules, with NumPy arrays in and out."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

from tests.backends import HAS_GPU

CPU = tvm.target.Target("llvm")
CUDA = tvm.target.Target(
    {"kind": "cuda", "arch": "sm_{}{}".format(*torch.cuda.get_device_capability()) if HAS_GPU else "sm_90"}
)
RUNNABLE = [pytest.param(CPU, id="cpu"), *([pytest.param(CUDA, id="gpu")] if HAS_GPU else [])]


def tensor(name, shape, dtype="float32"):
    return relax.Var(name, relax.TensorType(list(shape), str(dtype)))


def module_of(parameters, body):
    """A module whose `main` returns `body(builder, *parameters)`."""
    builder = relax.BlockBuilder()
    with builder.function("main", list(parameters)):
        with builder.dataflow():
            result = body(builder, *parameters)
            output = builder.emit_output(relax.Tuple(result) if isinstance(result, list) else result)
        builder.emit_func_output(output)
    return builder.get()


def runner(module, target):
    """`main` of a module, or of what `tvm.compile` made of one."""
    device = tvm.cuda() if target.kind.name == "cuda" else tvm.cpu()
    executable = tvm.compile(module, target) if isinstance(module, tvm.IRModule) else module
    main = relax.VirtualMachine(executable, device)["main"]

    def run(*arguments):
        return fetched(main(*(tvm.runtime.tensor(a, device) if isinstance(a, np.ndarray) else a for a in arguments)))

    return run


def fetched(value):
    return value.numpy() if isinstance(value, tvm.runtime.Tensor) else tuple(map(fetched, value))
