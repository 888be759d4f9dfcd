"""Every kernel becomes machine code for each supported generation of GPU."""

import re

import pytest
import tvm_ffi

from tests.backends import Backend
from tests.test_sorting import values
from tvm_vision.compiler.lower import lower
from tvm_vision.compiler.targets import Cuda, find_nvcc, run_tool
from tvm_vision.compiler.variant import Variant
from tvm_vision.ops import DEFINITIONS

VARIANTS = [
    *map(Variant, DEFINITIONS),
    Variant("region", {"layout": "NHWC", "dtype": "bfloat16"}),
    Variant("region", {"activation": "softmax", "dtype": "float16"}),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_nvcc_compiles_every_kernel(variant, tmp_path):
    programs = {}
    for arch in ("sm_75", "sm_80", "sm_90"):
        function = lower(variant, Cuda(arch).schedule()).function
        programs.setdefault(tvm_ffi.structural_hash(function), (function, []))[1].append(arch)
    for function, archs in programs.values():
        source, binary = tmp_path / "kernels.cu", tmp_path / "kernels.fatbin"
        source.write_text(Cuda(archs[0]).source(function)[0])
        codes = f"-gencode=arch=compute_{archs[0][3:]},code=[{','.join(archs)}]"
        run_tool(find_nvcc(), "-fatbin", "--no-compress", "-w", codes, source, "-o", binary)
        assert set(re.findall(rb"-arch (sm_\d+)", binary.read_bytes())) == {arch.encode() for arch in archs}


@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "float64"), ("sm_75", "float32"), ("sm_86", "float64")])
def test_sorts_fit_a_smaller_shared_memory(emulate, rng, arch, dtype):
    emulate("shuffled", arch)
    for shape, k in [((40, 8000), 5000), ((3, 30000), 50), ((80, 4096), 4096), ((14, 20000), 15000)]:
        Backend("emulator").check("topk", values(rng, shape, dtype), k)
