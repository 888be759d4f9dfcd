"""`torch.onnx.export` of models that call us: standard nodes under onnxruntime, and our own under `from_onnx`."""

import io
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import tvm_vision as tv
from tests.backends import map_arrays, to_numpy
from tests.graphs import CPU, runner
from tests.onnx_models import onnxruntime_gives
from tests.test_torch_compile import tensors
from tests.test_torch_tracing import Call, Function
from tvm_vision.api import OPERATORS
from tvm_vision.onnx import domain
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import clustered_boxes, random_image, rotated_boxes, scores

pytestmark = pytest.mark.filterwarnings("ignore")

STANDARD = {"argsort", "batched_nms", "box_iou", "nms", "roi_align", "sort", "topk"}


def export(function, arrays, dynamic_axes=(), **options):
    """`dynamic_axes` has a list for each array."""
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes)
    module = Function(function).eval()
    options |= {"dynamic_shapes": (shapes,)} if shapes else {}
    return torch.onnx.export(module, tensors(*arrays), verbose=False, **options).model_proto


def eager(function, arrays):
    return map_arrays(to_numpy, tuple(function(*tensors(*arrays))))


def our_nodes(model):
    return [node for node in model.graph.node if node.domain]


def awkward_detections(rng, n):
    """Flipped and NaN boxes far from the origin, scores with ties, NaN and -inf, and labels too large to shift by."""
    boxes, values = clustered_boxes(rng, n) - 5000, (scores(rng, n) - 0.5).round(1)
    boxes[::7] = boxes[::7, [2, 1, 0, 3]]
    boxes[5::31, 1] = np.nan
    values[3::11] = np.nan
    values[4::13] = -np.inf
    return boxes, values, rng.choice([-3, 10**12, 10**12 + 1], n)


def test_nms_and_iou_are_standard_nodes(rng):
    def function(boxes, values, labels):
        passes = values > -0.2
        kept = tv.nms(boxes[passes], values[passes], 0.5)
        sized = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)
        return (
            boxes[passes][kept].reshape(kept.shape[0], 2, 2),
            tv.nms(boxes, values, 0.3),
            tv.nms(
                sized, values.half(), 2, score_threshold=-np.inf, max_output=values.shape[0] // 2, box_format="xywh"
            ),
            tv.batched_nms(boxes, values, labels, 0.4),
            tv.batched_nms(sized, values, values > 0, 0.4, score_threshold=0, max_output=9, box_format="cxcywh"),
            tv.box_iou(boxes, boxes[passes]),
            tv.box_iou(sized.double(), sized, box_format="xywh", offset=1),
        )

    model = export(function, awkward_detections(rng, 50), [[0]] * 3)
    assert not our_nodes(model)
    for arrays in (awkward_detections(rng, n) for n in (300, 1, 0)):
        assert_same(onnxruntime_gives(model, *arrays), eager(function, arrays))


def test_sorting_and_roi_align_are_standard_nodes(rng):
    def function(x, rois):
        ties, corners = x.round(decimals=1), rois[:, 1:]
        return (
            *tv.sort(ties.half(), 2, descending=True),
            tv.argsort(x > 0.5, index_dtype="int32"),
            *tv.topk((ties * 10).to(torch.uint8), x.shape[2] // 2, dim=2, largest=False),
            *tv.topk(ties[0, 0, 0], 3),
            tv.roi_align(x, rois, (2, 3), 0.1, aligned=True),
            tv.roi_align(x, [corners, corners + 9], 2, 0.05, 2),
            tv.roi_align(x, corners.expand(x.shape[0], -1, -1), 1, 0.1),
        )

    def inputs(batch, height, width, k):
        rois = np.column_stack([rng.integers(batch, size=k), clustered_boxes(rng, k)]).astype("float32")
        return scores(rng, batch, 3, height, width), rois

    model = export(function, inputs(2, 12, 10, 5), [[0, 2, 3], [0]])
    assert not our_nodes(model)
    for arrays in (inputs(3, 9, 17, 20), inputs(2, 4, 4, 0)):
        assert_same(onnxruntime_gives(model, *arrays), eager(function, arrays), 1e-5)


def test_every_other_operator_is_one_node_that_from_onnx_reads():
    calls = [Call(operator) for operator in OPERATORS if operator not in STANDARD]
    inputs = [call.inputs(0) for call in calls]

    def function(*flat):
        rest = iter(flat)
        return [result for call, own in zip(calls, inputs, strict=True) for result in call(*(next(rest) for _ in own))]

    arrays = [to_numpy(tensor) for own in inputs for tensor in own]
    model = export(function, arrays)
    onnx.checker.check_model(model)
    assert [node.op_type for node in our_nodes(model)] == [call.operator for call in calls]
    assert (domain.DOMAIN, domain.VERSION) in [(entry.domain, entry.version) for entry in model.opset_import]
    assert len(tv.relax.from_onnx(model, CPU)["main"].ret_ty.fields) == len(model.graph.output)


def test_nodes_of_version_1_are_still_read():
    """The file is the model of the test above as release 0.2.0 exported it, with `nms` and its kin added."""
    model = onnx.load(Path(__file__).parent / "data" / "onnx_domain_1.onnx")
    results = tv.relax.from_onnx(model, CPU)["main"].ret_ty.fields
    declared = [output.type.tensor_type for output in model.graph.output]
    assert [(str(result.dtype), result.ndim) for result in results] == [
        (onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name, len(kind.shape.dim)) for kind in declared
    ]


def test_our_nodes_follow_dynamic_sizes_and_computed_thresholds(rng):
    def function(image, boxes, values, threshold):
        height, width = image.shape[:2]
        return (
            tv.letterbox(image, (32, height // 2), pad=threshold, mean=(0.4, 0.5, 0.6), std=0.2),
            tv.unletterbox(boxes[None, :, :4], (32, 32), (width, height)),
            *tv.soft_nms(boxes, values, box_format="cxcywhr", score_threshold=0.3),
        )

    def inputs(width, height, n):
        return random_image(rng, width, height, 3), rotated_boxes(rng, n), scores(rng, n), scores(rng, 1).reshape(())

    run = runner(tv.relax.from_onnx(export(function, inputs(40, 30, 20), [[0, 1], [0], [0], []]), CPU), CPU)
    for arrays in (inputs(21, 50, 70), inputs(64, 9, 3)):
        assert_same(run(*arrays), eager(function, arrays), 1e-6)


def test_an_exported_program_converts_too_and_options_that_onnx_lacks_are_our_nodes(rng):
    def function(boxes, values):
        return tv.nms(boxes, values, 0.3), tv.nms(boxes, values, 0.3, offset=1), tv.nms(boxes.double(), values, 0.3)

    program = torch.export.export(Function(function), tensors(clustered_boxes(rng, 9), scores(rng, 9)), strict=True)
    model = torch.onnx.export(program, verbose=False).model_proto
    calls = [domain.read_node(node) for node in our_nodes(model)]
    assert [(call.variant.options["offset"], call.arguments[2]) for call in calls] == [(1, np.float32(0.3)), (0, 0.3)]
    assert "NonMaxSuppression" in [node.op_type for node in model.graph.node]


def test_the_torchscript_exporter_refuses(rng):
    module, inputs = Function(lambda *x: tv.nms(*x, 0.5)), tensors(clustered_boxes(rng, 50), scores(rng, 50))
    with pytest.raises(RuntimeError, match=r"tvm_vision::nms .* pass dynamo=True"):
        torch.onnx.export(module, inputs, io.BytesIO(), dynamo=False)
