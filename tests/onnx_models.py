"""Small ONNX models, and what onnxruntime makes of them."""

import io
import warnings

import onnx
import onnxruntime
import torch
import tvm

import tvm_vision as tv
from tests.backends import HAS_GPU
from tests.graphs import CUDA, runner
from tvm_vision.selfcheck.compare import assert_same


def parse(text, opset=13):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')


def exported(forward, *arrays, dynamic=None, opset=None):
    """As PyTorch writes it, with nothing folded. `dynamic` names the first axis of each input."""
    module, file, names = type("Model", (torch.nn.Module,), {"forward": forward})(), io.BytesIO(), "abc"[: len(arrays)]
    axes = dynamic and {name: {0: size} for name, size in zip(names, dynamic, strict=True)}
    options = {"input_names": list(names), "dynamic_axes": axes, "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(map(torch.from_numpy, arrays)), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def onnxruntime_gives(model, *arrays):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    results = session.run(None, {value.name: a for value, a in zip(session.get_inputs(), arrays, strict=True)})
    return results[0] if len(results) == 1 else tuple(results)


def check(model, target, *cases, tolerance=0.0):
    """Compares `from_onnx` with onnxruntime on each case's arrays, and returns the imported model."""
    run = runner(tv.relax.from_onnx(model, target), target)
    for arrays in cases:
        assert_same(run(*arrays), onnxruntime_gives(model, *arrays), tolerance)
    return run


def check_and_build_for_cuda(model, target, *cases, tolerance=0.0):
    check(model, target, *cases, tolerance=tolerance)
    if not HAS_GPU:
        tvm.compile(tv.relax.from_onnx(model, CUDA), CUDA)
