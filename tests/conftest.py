"""Every operator test runs on the CPU, and on CUDA: a real GPU if there is one, else the emulator."""

import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import emulator
from tests.backends import HAS_GPU, Backend
from tvm_vision import reference
from tvm_vision.api import call
from tvm_vision.cli import main
from tvm_vision.runtime import libraries
from tvm_vision.runtime.places import place_of

_EMULATED = ["emulator-forward", "emulator-backward"]
_ONCE = ["cpu", "gpu" if HAS_GPU else "emulator-shuffled"]


def pytest_configure():
    """A background job starts with Ctrl-C ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The Relay suite is one test of several minutes. Started late, it would leave the other workers idle."""
    items.sort(key=lambda item: item.name != "test_under_relay")


@pytest.fixture(scope="session", autouse=True)
def _cache(request, tmp_path_factory):
    """Modules go to pytest's cache folder, so that tests leave the user's alone and a second run is quick."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.environ.get("TEST_MODULES") or str(request.config.cache.mkdir("modules")))
        patch.setenv("TVM_VISION_TUNING_LOGS", str(tmp_path_factory.mktemp("tuning_logs")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _poisoned_memory():
    """Results and scratch start out as garbage, so that whatever a kernel fails to write shows."""

    def poisoning(empty, fill):
        def poisoned(*kind, **named):
            array = empty(*kind, **named)
            if math.prod(array.shape) < 1 << 28:  # Larger ones are of calls that will be refused.
                fill(array.reshape(-1))
            return array

        return poisoned

    def poison_tensor(flat):
        return flat.numel() and flat.view(torch.uint8).fill_(0xA5)

    def poisoning_allocators(make):
        return lambda *kind: poisoning(make(*kind), poison_tensor)

    tensors, arrays = libraries.TorchPlace, libraries.NumPyPlace
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "allocator", poisoning_allocators(tensors.allocator))
        patch.setattr(tensors, "strided_allocator", poisoning_allocators(tensors.strided_allocator))
        patch.setattr(tensors, "empty", poisoning(tensors.empty, poison_tensor))
        patch.setattr(arrays, "empty", poisoning(arrays.empty, lambda array: array.view("uint8").fill(0xA5)))
        yield


@pytest.fixture
def use_target(monkeypatch):
    """`use_target(target)` sends NumPy arrays through the modules of another target."""

    def start(target):
        host, target_of = place_of(np.empty(0), "x"), call.target_of
        monkeypatch.setattr(host, "runners", {})
        monkeypatch.setattr(host, "prefers_scalars", isinstance(target, emulator.EmulatedCuda))
        monkeypatch.setattr(call, "target_of", lambda place: target if place is host else target_of(place))

    return start


@pytest.fixture
def emulate(use_target):
    """`emulate(order, arch)` sends NumPy arrays through the CUDA schedules, on the emulator."""

    def start(order, arch="sm_90"):
        emulator.set_order(order)
        use_target(emulator.EmulatedCuda(arch))

    return start


def _backend(name, emulate):
    if name.startswith("emulator"):
        emulate(name.removeprefix("emulator-"))
    return Backend(name)


@pytest.fixture(params=["cpu", *(["gpu"] if HAS_GPU else _EMULATED)])
def on(request, emulate):
    return _backend(request.param, emulate)


@pytest.fixture(params=_ONCE)
def once(request, emulate):
    """As `on`, with the emulator in one order only: for large inputs, and for options that no barrier depends on."""
    return _backend(request.param, emulate)


@pytest.fixture(params=["reference", *_ONCE])
def either(request, emulate):
    """As `once`, and the reference too: for comparisons with an outside oracle."""
    return reference if request.param == "reference" else _backend(request.param, emulate)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """A folder for the CPU, which tests leave as it is."""
    folder = tmp_path_factory.mktemp("deployed") / "operators"
    assert main(["compile", "nms", "half_topk=topk:dtype=float16", "--target", "cpu", "-o", str(folder)]) == 0
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def outside_data():
    """Real images and network outputs, which are not ours to ship."""
    if not (folder := os.environ.get("TEST_DATA")):
        pytest.skip("set TEST_DATA to the folder of real inputs")
    return Path(folder)
