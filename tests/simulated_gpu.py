"""Fixtures for `OnnxDetector` on CUDA: a real GPU if onnxruntime can use one, and else stand-ins in host memory.

The stand-ins check the bookkeeping: addresses, sizes, binding and threads. They run every call at once.
"""

import ctypes
import functools
import types

import numpy as np
import onnxruntime
import pytest

from tests.backends import HAS_GPU
from tvm_vision.api import call
from tvm_vision.compiler.targets import parse_target
from tvm_vision.detect.onnx_model import device_arrays, network
from tvm_vision.families import cuda
from tvm_vision.onnx import session
from tvm_vision.onnx.graphs import read_model
from tvm_vision.runtime import Operator, driver, places
from tvm_vision.runtime.dltensor import describe

_HAS_PROVIDER = HAS_GPU and "CUDAExecutionProvider" in onnxruntime.get_available_providers()


class _Driver:
    """Calls that it has no method for do nothing."""

    def __init__(self):
        self.blocks = {}

    def __call__(self, name, *arguments):
        if method := getattr(self, name, None):
            method(*(getattr(value, "_obj", getattr(value, "value", value)) for value in arguments))

    def cuMemAlloc_v2(self, pointer, size):
        block = np.full(size, 0xA5, "uint8")
        self.blocks[block.ctypes.data] = block
        pointer.value = block.ctypes.data

    cuMemAllocHost_v2 = cuMemAlloc_v2

    def cuMemcpyAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    def cuMemcpy2DAsync_v2(self, runs, stream):
        for y in range(runs.height):
            source, target = runs.source.host + y * runs.source.pitch, runs.target.device + y * runs.target.pitch
            ctypes.memmove(target, source, runs.width)


class _OnTheHost:
    """A session that claims the CUDA provider, or its binding. Its input is "on the host" if `has_cpu_nodes`."""

    def __init__(self, real, has_cpu_nodes):
        self._real = real
        self._has_cpu_nodes = has_cpu_nodes
        self._copies = {}

    def get_inputs(self):
        return self._real.get_inputs()

    def get_input_memory_infos(self):
        return [types.SimpleNamespace(name="Cpu" if self._has_cpu_nodes else "Cuda") for _ in self.get_inputs()]

    def get_providers(self):
        return ["CUDAExecutionProvider"]

    def io_binding(self):
        return _OnTheHost(self._real.io_binding(), self._has_cpu_nodes)

    def run_with_iobinding(self, binding, options):
        self._real.run_with_iobinding(binding._real, options)

    def bind_input(self, name, device, number, dtype, shape, address):
        if self._has_cpu_nodes:  # onnxruntime then copies the array as it is now.
            copy = self._copies[name] = np.empty(shape, dtype)
            address = ctypes.memmove(copy.ctypes.data, address, copy.nbytes)
        self._real.bind_input(name, "cpu", 0, dtype, shape, address)

    def bind_output(self, name, device, number):
        self._real.bind_output(name, "cpu")

    def get_outputs(self):
        return self._real.get_outputs()


def _session(path, providers, options):
    real = session(path, ["CPUExecutionProvider"], options)
    has_cpu_nodes = any(node.op_type == "DynamicQuantizeLinear" for node in read_model(path).graph.node)
    return real if providers == ["CPUExecutionProvider"] else _OnTheHost(real, has_cpu_nodes)


@pytest.fixture
def gpu(monkeypatch):
    if _HAS_PROVIDER:
        return
    if HAS_GPU:
        pytest.skip("needs onnxruntime-gpu")
    cpu = parse_target("cpu:native")
    monkeypatch.setattr(driver, "call", _Driver())
    monkeypatch.setattr(driver, "architecture", lambda index: "sm_90")
    monkeypatch.setattr(driver, "primary_context", lambda index: None)
    monkeypatch.setattr(places, "_places", dict(places._places))
    monkeypatch.setattr(call, "target_of", lambda place: cpu)
    monkeypatch.setattr(Operator, "choose", lambda operator, gpu, choose=Operator.choose: choose(operator, None))
    monkeypatch.setattr(cuda, "_idle_buffers", functools.cache(cuda._idle_buffers.__wrapped__))
    monkeypatch.setattr(
        device_arrays, "_described", lambda address, shape, dtype, _: describe(address, shape, dtype, None)
    )
    monkeypatch.setattr(device_arrays, "_release", lambda *_: None)
    monkeypatch.setattr(network, "session", _session)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    device_arrays.Stream(0).place.prefers_scalars = False  # So it takes the variants that the CPU's tests compile.


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param
