"""Small ONNX models, and what onnxruntime makes of them."""

import onnx
import onnxruntime

import tvm_vision as tv
from tests.graphs import runner
from tvm_vision.selfcheck.compare import assert_same


def parse(text, opset=13):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')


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
