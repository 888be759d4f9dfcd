"""Every operator test runs on the CPU, and on CUDA: a real GPU if there is one, else the emulator."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import emulator
from tests.backends import HAS_GPU, Backend
from tvm_vision import reference
from tvm_vision.api import call
from tvm_vision.compiler import targets
from tvm_vision.runtime import places

_EMULATED = ["emulator-forward", "emulator-backward"]
_ONCE = ["cpu", "gpu" if HAS_GPU else "emulator-shuffled"]


@pytest.fixture(scope="session", autouse=True)
def _cache(request, tmp_path_factory):
    """Modules go to pytest's cache folder, so that tests leave the user's alone and a second run is quick."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.environ.get("TEST_MODULES") or str(request.config.cache.mkdir("modules")))
        patch.setenv("TVM_VISION_TUNING_LOGS", str(tmp_path_factory.mktemp("tuning_logs")))
        yield


@pytest.fixture(autouse=True)
def _poisoned_memory(monkeypatch):
    """Results and scratch start out as garbage, so that whatever a kernel fails to write shows."""

    def poisoning(empty, fill):
        def poisoned(*kind):
            array = empty(*kind)
            fill(array.reshape(-1))
            return array

        return poisoned

    def poison_tensor(flat):
        return flat.numel() and flat.view(torch.uint8).fill_(0xA5)

    allocator = places.TorchPlace.allocator
    monkeypatch.setattr(places.TorchPlace, "allocator", lambda *kind: poisoning(allocator(*kind), poison_tensor))
    monkeypatch.setattr(places.TorchPlace, "empty", poisoning(places.TorchPlace.empty, poison_tensor))
    monkeypatch.setattr(
        places.NumPyPlace, "empty", poisoning(places.NumPyPlace.empty, lambda a: a.view("uint8").fill(0xA5))
    )


@pytest.fixture
def emulate(monkeypatch):
    """`emulate(order, arch)` sends NumPy arrays through the CUDA schedules, on the emulator."""

    def start(order, arch="sm_90"):
        emulator.set_order(order)
        monkeypatch.setattr(places.place_of(np.empty(0), "x"), "target", f"emulated:{arch}")
        monkeypatch.setattr(call, "parse_target", parse_target)

    def parse_target(name):
        kind, _, arch = name.partition(":")
        return emulator.EmulatedCuda(arch) if kind == "emulated" else targets.parse_target(name)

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


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def outside_data():
    """Real pictures and network outputs, which are not ours to ship."""
    folder = Path(os.environ.get("TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set TEST_DATA to the folder of real inputs")
    return folder
