"""What definitions and schedules can rely on, whatever TVM and LLVM would do by themselves."""

import re

import numpy as np
from tvm import te

from tvm_vision.compiler.cache import load_or_build
from tvm_vision.compiler.cuda_source import CudaSource
from tvm_vision.compiler.lower import lower
from tvm_vision.compiler.targets import parse_target
from tvm_vision.compiler.variant import Variant
from tvm_vision.language import ir
from tvm_vision.language.expr import cast, product
from tvm_vision.ops import DEFINITIONS
from tvm_vision.schedules.cuda import CudaSchedule


def test_uint32_arithmetic_wraps_on_the_cpu(monkeypatch):
    def wrapping(inputs, schedule):
        x = inputs.tensor("x", ["n", 2], "uint32")
        comparisons = {
            "difference": lambda i: cast(x[i, 0] - x[i, 1] <= x[i, 0], "int32"),
            "sum": lambda i: cast(x[i, 0] + x[i, 1] >= x[i, 0], "int32"),
        }
        return {name: te.compute(x.shape[:1], compare, name) for name, compare in comparisons.items()}

    monkeypatch.setitem(DEFINITIONS, "wrapping", wrapping)
    module = load_or_build(Variant("wrapping"), parse_target("cpu:native"))
    results = module(np.uint32([[5, 3], [3, 5], [2**32 - 1, 1]]))
    assert [result.tolist() for result in results] == [[1, 0, 1], [1, 1, 0]]


def test_an_int64_from_the_host_reaches_a_kernel_as_32_bit_arguments(monkeypatch):
    """TVM's own launcher, which Relax graphs use, refuses a uint64."""

    def square(inputs, schedule):
        n = inputs.count("n")
        with ir.Program("square") as program:
            result = program.array("result", (1,), "int64")
            value = ir.host_let(product(n, n))
            for i in schedule.each(1):
                result[i] = value
        return {"result": result.tensor}

    monkeypatch.setitem(DEFINITIONS, "square", square)
    (kernel,) = CudaSource.generate(lower(Variant("square"), CudaSchedule("sm_90")).function, "sm_90").kernels
    assert re.findall(r"(\w+) \w+[,)]", kernel.text.partition("{")[0])[-2:] == ["uint", "uint"]
