"""Small ONNX models, and comparing our onnxruntime sessions with stock ones."""

import numpy as np
import onnx

import tvm_vision as tv
from tests.backends import HAS_GPU
from tvm_vision.onnx.graphs import nested_nodes
from tvm_vision.onnx.sessions import CPU, CUDA, import_onnxruntime
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import clustered_boxes, scores

onnxruntime = import_onnxruntime()
HAS_CUDA_PROVIDER = HAS_GPU and CUDA in onnxruntime.get_available_providers()

NMS = """
    suppress (float[B, N, 4] boxes, float[B, C, N] scores) => (int64[M, 3] selected)
        <int64[1] limit = {100}, float[1] iou = {0.5}> {
        selected = NonMaxSuppression(boxes, scores, limit, iou)
    }
"""


def parse(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]> {text}')


def detections(rng, batch, classes, n):
    """Boxes, a third of them with flipped corners, and scores of both signs with ties."""
    boxes = clustered_boxes(rng, batch * n, 20 * max(batch, 1)).reshape(batch, n, 4)
    boxes[:, ::3] = boxes[:, ::3, [2, 1, 0, 3]]
    return boxes, (scores(rng, batch, classes, n) - 0.5).round(2)


def run(session, *arrays):
    inputs = zip(session.get_inputs(), arrays, strict=True)
    return tuple(session.run(None, {value.name: np.asarray(array) for value, array in inputs}))


def stock(model, providers=(CPU,)):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, providers=list(providers))


def operators_of(session):
    """Those of the model that onnxruntime was given, without the numbers that ours end in."""
    model = onnx.load_from_string(session._model_bytes)
    return [node.op_type.rstrip("_0123456789") for node in nested_nodes(model.graph.node)]


def check(model, providers, *cases, tolerance=0.0):
    """Returns our session, which has given what onnxruntime's CPU kernels give."""
    ours, theirs = tv.onnx.session(model, providers), stock(model)
    assert ours.get_providers()[0] == providers[0]
    for arrays in cases:
        assert_same(run(ours, *arrays), run(theirs, *arrays), tolerance)
    return ours


def save_with_external_data(path, shift):
    """The model selects among its boxes after it adds a large initializer to the scores."""
    text = NMS.replace("scores, limit", "sum, limit").replace("selected = ", "sum = Add(scores, shift) selected = ")
    model = parse(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(shift, "shift"))
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path
