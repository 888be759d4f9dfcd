"""The operators under `torch.compile`, and `nms` and `batched_nms` in place of torchvision's."""

import functools
import inspect

import numpy as np
import pytest
import torch
import torch._inductor.config
import torchvision
from torch._dynamo.testing import CompileCounterWithBackend

import tvm_vision as tv
from tests.backends import HAS_GPU, map_arrays, needs_gpu, to_numpy, to_torch
from tests.test_arrays import parts
from tvm_vision.api import OPERATORS
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import SAMPLES, YOLO_ANCHORS, clustered_boxes, scores, yolo_head

DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    is_old = torch.__version__ < "2.9"  # Later releases turn this on with `fullgraph=True`.
    with torch._dynamo.config.patch({"capture_dynamic_output_shape_ops": True} if is_old else {}):
        yield


def tensors(*arrays):
    return map_arrays(lambda array: to_torch(array, DEVICE), arrays)


def same(found, expected):
    assert type(found) is type(expected)
    assert_same(map_arrays(to_numpy, found), map_arrays(to_numpy, expected))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_every_operator_is_one_node_with_the_right_results(rng, operator, dynamic):
    arguments, options, _ = SAMPLES[operator](rng)
    function, arguments, described = getattr(tv, operator), tensors(*arguments), []

    def backend(graph, _):
        (node,) = (node for node in graph.graph.nodes if "tvm_vision" in str(node.target))
        described.extend(parts(node.meta["example_value"]))
        return graph

    found = torch.compile(lambda: function(*arguments, **options), backend=backend, fullgraph=True, dynamic=dynamic)()
    same(found, function(*arguments, **options))
    for promised, result in zip(described, found if isinstance(found, tuple) else [found], strict=True):
        assert (promised.dtype, promised.device, promised.ndim) == (result.dtype, result.device, result.ndim)
        hints = [size if isinstance(size, int) else size.node.hint for size in promised.shape]
        assert all(hint in (None, size) for hint, size in zip(hints, result.shape, strict=True))


def detect(boxes, logits):
    found = tv.multiclass_nms(boxes, logits, 0.5, score_threshold=0.1, max_output=20)
    return found, tv.topk(found.boxes.flatten(1), k=5, index_dtype=torch.int32)


# Inductor would take a minute to probe the processor, and as long again to compile any arithmetic.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_inductor_with_gradients_and_changing_sizes(rng):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(detect, backend=counter, fullgraph=True)
    for n in (100, 230, 77, 512):
        boxes, logits = tensors(clustered_boxes(rng, n)[None], scores(rng, 1, n, 3))
        same(compiled(boxes, logits.requires_grad_()), detect(boxes, logits))
    assert counter.frame_count == 2


@needs_gpu
def test_cuda_graphs(rng):
    def decode(head):
        return tv.region(head * 2, YOLO_ANCHORS[1]) + 1

    compiled = torch.compile(decode, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        (head,) = tensors(yolo_head(rng, 1, 3, 4, 5, 3))
        same(compiled(head), decode(head))


def test_numpy_constants_and_thresholds_may_change(rng):
    def decode(head, anchors, threshold):
        return tv.region(head, anchors, class_threshold=threshold)

    compiled, (head,) = (
        torch.compile(decode, backend="aot_eager", fullgraph=True),
        tensors(yolo_head(rng, 1, 3, 4, 5, 3)),
    )
    for threshold in (0.1, 0.2, 0.05):
        anchors = rng.random((3, 2))
        same(compiled(head, anchors, threshold), decode(head, anchors, threshold))


def test_a_size_that_decides_a_type(rng):
    compiled = torch.compile(lambda x: tv.integral_image(x, squared=True) + 1, backend="aot_eager", dynamic=True)
    for side, dtype in ((200, torch.int64), (20, torch.int32)):
        (image,) = tensors(rng.integers(256, size=(side, side), dtype="uint8"))
        assert compiled(image).dtype == dtype
        same(compiled(image), tv.integral_image(image, squared=True) + 1)


def test_a_parameter_object(rng):
    (image,), params = tensors(rng.integers(256, size=(140, 80, 3), dtype="uint8")), tv.HogParams(l2hys_threshold=0.1)
    same(torch.compile(lambda: tv.hog(image, params), backend="eager", fullgraph=True)(), tv.hog(image, params))


@pytest.mark.parametrize("operator", sorted(set(SAMPLES) - set(OPERATORS)))
def test_whole_detectors_run_outside_the_graph(rng, operator):
    arguments, options, _ = SAMPLES[operator](rng)
    function, arguments = getattr(tv, operator), tensors(*arguments)
    same(torch.compile(lambda: function(*arguments, **options), backend="eager")(), function(*arguments, **options))


def test_a_users_wrapper_is_not_skipped(rng):
    @functools.wraps(tv.argsort)
    def falling(x):
        return tv.argsort(x, descending=True)

    (values,) = tensors(scores(rng, 3, 9))
    same(torch.compile(lambda: falling(values), backend="eager", fullgraph=True)(), falling(values))


def test_a_cascades_method_runs_outside_the_graph(rng):
    (image, cascade), options, _ = SAMPLES["cascade_detect"](rng)
    (image,) = tensors(image)
    same(torch.compile(lambda: cascade.detect(image, **options), backend="eager")(), cascade.detect(image, **options))


def test_numpy_data_runs_outside_the_graph(rng):
    values = scores(rng, 3, 9)
    found = torch.compile(lambda x: tv.argsort(x + 1), backend="eager")(values)
    np.testing.assert_array_equal(found, tv.reference.argsort(values + 1))


def test_bad_arguments_are_named():
    with pytest.raises(Exception, match=r"boxes: expected shape \[B, N, 4\], got \[1, 3, 5\]"):
        torch.compile(detect, backend="eager", fullgraph=True)(torch.zeros(1, 3, 5), torch.zeros(1, 3, 2))


@pytest.mark.parametrize("name", ["nms", "batched_nms"])
def test_torchvisions_arguments_come_first(name):
    theirs, ours = (list(inspect.signature(getattr(home, name)).parameters) for home in (torchvision.ops, tv))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("fullgraph", [None, False, True], ids=["eager", "compiled", "fullgraph"])
def test_changing_the_import_changes_nothing(rng, fullgraph):
    def postprocess(ops, boxes, values, labels):
        kept = ops.batched_nms(boxes, values, labels, iou_threshold=0.5)
        return kept, boxes[ops.nms(boxes, values, 0.3)].detach()

    ours = postprocess if fullgraph is None else torch.compile(postprocess, backend="aot_eager", fullgraph=fullgraph)
    for n in (400, 0):
        boxes, values, labels = tensors(clustered_boxes(rng, n), scores(rng, n), rng.integers(4, size=n))
        arguments = boxes.requires_grad_(), values, labels
        same(ours(tv, *arguments), postprocess(torchvision.ops, *arguments))


def test_a_torchvision_detector_on_our_nms(monkeypatch):
    torch.manual_seed(0)
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4)
    corners = torch.rand(300, 2) * 200
    heads = {"cls_logits": torch.randn(1, 300, 4), "bbox_regression": torch.randn(1, 300, 4)}
    arguments = heads, [torch.cat([corners, corners + 80], 1)], [(320, 320)]
    (expected,) = model.postprocess_detections(*arguments)
    monkeypatch.setattr(torchvision.ops.boxes, "batched_nms", tv.batched_nms)
    (found,) = model.postprocess_detections(*arguments)
    assert len(found["boxes"]) > 50
    same(tuple(found.values()), tuple(expected.values()))


def test_compiling_a_function_itself(rng):
    (values,) = tensors(scores(rng, 3, 9))
    same(torch.compile(tv.sort, backend="aot_eager", fullgraph=True)(values), tv.sort(values))
