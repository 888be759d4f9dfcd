"""Every kernel becomes machine code for the oldest GPU, and some of each family for the later generations."""

import re

import pytest

from tests.backends import Backend
from tests.emulator.kernels import without_numbers
from tests.test_sorting import values
from tvm_vision.compiler import nvrtc
from tvm_vision.compiler.cuda_source import CudaSource
from tvm_vision.compiler.lower import lower
from tvm_vision.compiler.targets import Cuda
from tvm_vision.compiler.variant import Variant
from tvm_vision.ops import DEFINITIONS

OLDEST, LATER = "sm_75", ("sm_80", "sm_86", "sm_89", "sm_90", "sm_120")
HALVES = [
    Variant("region", {"layout": "NHWC", "dtype": "bfloat16"}),
    Variant("region", {"activation": "softmax", "dtype": "float16"}),
]


@pytest.fixture(autouse=True)
def _unoptimized(monkeypatch):
    """This code never runs, and optimizing it would take three quarters of NVRTC's time."""
    if nvrtc.find().version >= 13:
        monkeypatch.setattr(nvrtc, "_FLAGS", (*nvrtc._FLAGS, "--Ofast-compile=max"))


@pytest.fixture(scope="module")
def compiled_texts():
    """Many operators have the same sorts."""
    return set()


def source_for(variant, arch):
    """With one number of multiprocessors, architectures that have the same shared memory share their source."""
    schedule = Cuda(arch, multiprocessors=80).schedule()
    source = CudaSource.generate(lower(variant, schedule).function, arch)
    for name in re.findall(r"MaxDynamicSharedMemorySize, (\w+)", source.main):
        assert int(re.search(rf"{name} = \D*(?:int\d+_t\))?(\d+)", source.main)[1]) <= schedule.shared_bytes
    return source


def assert_compiles(code, arch):
    assert f"-arch {arch}".encode() in nvrtc.find().compile(code, arch)


@pytest.mark.parametrize("variant", [*map(Variant, DEFINITIONS), *HALVES], ids=str)
def test_every_kernel_fits_the_oldest(variant, compiled_texts):
    source = source_for(variant, OLDEST)
    assert source.kernels
    if new := {text: k.text for k in source.kernels if (text := without_numbers(k.text)) not in compiled_texts}:
        assert_compiles("\n".join([source.prelude, *new.values()]), OLDEST)
    compiled_texts.update(new)


@pytest.mark.parametrize("variant", [*map(Variant, ("nms", "soft_nms", "integral_image")), HALVES[0]], ids=str)
def test_later_architectures(variant):
    for arch in LATER:
        assert_compiles(source_for(variant, arch).device_code, arch)


def test_sorts_fit_a_smaller_shared_memory(emulate, rng):
    emulate("shuffled", OLDEST)
    for shape, k in [((40, 8000), 5000), ((3, 50000), 50), ((80, 4096), 4096), ((14, 20000), 15000)]:
        Backend("emulator").check("topk", values(rng, shape, "float64"), k)
