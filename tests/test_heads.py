"""Box decoding, FPN proposals, the box head, dense heads and keypoints. `test_accelerate.py` has whole models."""

import numpy as np
import pytest
import torch
from torchvision.models.detection import _utils, roi_heads

import tvm_vision as tv
from tvm_vision.compiler.lower import lower
from tvm_vision.compiler.targets import Cuda
from tvm_vision.compiler.variant import Variant
from tvm_vision.selfcheck.samples import batch_of_boxes, clustered_boxes, scores
from tvm_vision.selfcheck.samples.heads import box_head_outputs, dense_outputs, fpn_outputs

CLOSE = {"tolerance": 1e-5}
WILD = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30])


def spoil(rng, *arrays):
    for array in arrays:
        array.flat[rng.integers(array.size, size=array.size // 20)] = rng.choice(WILD, array.size // 20)


def test_decoding_is_torchvisions(either, rng):
    deltas, anchors = rng.normal(0, 12, (50, 3, 4)).astype("float32"), clustered_boxes(rng, 50)
    expected = _utils.BoxCoder((10, 10, 5, 5)).decode(torch.from_numpy(deltas), [torch.from_numpy(anchors)])
    found = either.decode_boxes(deltas, anchors[:, None], weights=(10, 10, 5, 5))
    assert (deltas[..., 2:] > 5 * np.log(62.5)).any()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "anchor_shape"),
    [((), ()), ((0,), (0,)), ((2, 5), (5,)), ((2, 5, 3), (2, 5, 1)), ((2, 1, 3, 2), (3, 2)), ((2, 3, 2, 2), (3, 1, 1))],
    ids=str,
)
def test_anchors_are_broadcast(once, rng, shape, anchor_shape):
    once.check("decode_boxes", scores(rng, *shape, 4), scores(rng, *anchor_shape, 4), **CLOSE)


def test_numpy_anchors_go_with_the_tensors_of_another_library(rng):
    deltas, anchors = scores(rng, 5, 4), clustered_boxes(rng, 5)[::-1]
    found = tv.decode_boxes(torch.from_numpy(deltas), anchors)
    np.testing.assert_array_equal(found.numpy(), tv.decode_boxes(deltas, anchors))


def test_decoded_boxes_are_clipped_to_their_own_image():
    deltas, anchor = np.zeros((2, 1, 4), "float32"), np.float32([-5, -5, 50, 50])
    for library in (tv, tv.reference):
        found = library.decode_boxes(deltas, anchor, image_wh=[(20, 30), (60, 40)])
        assert found.tolist() == [[[0, 0, 20, 30]], [[0, 0, 50, 40]]]


def test_a_box_for_each_class(on, rng):
    boxes, values = batch_of_boxes(rng, 2, 900).reshape(2, 300, 3, 4), scores(rng, 2, 300, 3).round(2)
    found = on.check("multiclass_nms", boxes, values, 0.5, score_threshold=0.1, max_per_class=60)
    assert (found.count > 100).all()
    for empty in (np.s_[:0], np.s_[:, :0], np.s_[:, :, :0]):
        assert not on.check("multiclass_nms", boxes[empty], values[empty], 0.5).count.any()


def test_class_agnostic_suppression_takes_the_box_of_the_best_class(rng):
    boxes, values = batch_of_boxes(rng, 2, 300).reshape(2, 100, 3, 4), scores(rng, 2, 100, 3)
    best = np.take_along_axis(boxes, values.argmax(2)[..., None, None], 2)[:, :, 0]
    expected = tv.reference.multiclass_nms(best, values, 0.5, class_agnostic=True)
    for library in (tv, tv.reference):
        np.testing.assert_equal(library.multiclass_nms(boxes, values, 0.5, class_agnostic=True), expected)


def test_proposals_from_levels_of_several_chunks_with_ties(on, rng):
    logits, *others = fpn_outputs(rng, 1, 400, 210)
    logits = [level.round(1) for level in logits]
    assert on.check("fpn_proposal", logits, *others, top_k=70, max_output=200, **CLOSE).count == [200]


@pytest.mark.parametrize(
    "options",
    [{"top_k": None, "max_output": 900}, {"score_threshold": 0.6, "min_size": 14}, {"weights": (2, 3, 0.5, 0.1)}],
    ids=str,
)
def test_proposal_options(once, rng, options):
    assert once.check("fpn_proposal", *fpn_outputs(rng, 2, 56, 40), **options, **CLOSE).count.all()


@pytest.mark.parametrize("options", [{"top_k": 0}, {"max_output": 0}, {"score_threshold": 1.5}], ids=str)
def test_nothing_to_propose(once, rng, options):
    assert not once.check("fpn_proposal", *fpn_outputs(rng, 2, 24, 16), **options).count.any()


def test_proposals_from_wild_numbers_and_empty_levels(once, rng):
    logits, deltas, anchors, sizes = fpn_outputs(rng, 2, 56, 40)
    spoil(rng, *logits, *deltas)
    logits[-1], deltas[-1] = logits[-1][..., :0], deltas[-1][..., :0]
    assert once.check("fpn_proposal", logits, deltas, anchors[:-3], sizes, top_k=50, **CLOSE).count.all()


def test_box_head(on, rng):
    logits, deltas, proposals, sizes = box_head_outputs(rng, 3, 70, 37)
    spoil(rng, logits[:10], deltas, proposals)
    options = {"score_threshold": 0.01, "min_size": 30, "max_output": 300}
    found = on.check("rcnn_detect", logits, deltas, proposals, sizes, [70, 0, 33], **options, **CLOSE)
    assert found.count[1] == 0 < found.count[2] < found.count[0]
    assert 0 not in found.classes


@pytest.mark.parametrize(("n", "classes"), [(0, 3), (5, 1), (5, 0)])
def test_an_empty_box_head(once, rng, n, classes):
    assert not once.check("rcnn_detect", *box_head_outputs(rng, 2, n, classes), [n, n]).count.any()


def dense_call(rng, family, width=96, height=64, classes=5):
    outputs, level_sizes = dense_outputs(rng, 2, width, height, classes)
    logits, deltas = outputs[:2]
    if family == "ssd":
        return outputs, {"activation": "softmax", "weights": (10, 10, 5, 5)}
    if family == "fcos":
        deltas += 0.5
        centerness = rng.standard_normal((*logits.shape[:2], 1), "float32")
        return (*outputs, centerness), {"level_sizes": level_sizes, "coding": "distances"}
    return outputs, {"level_sizes": level_sizes}


@pytest.mark.parametrize("family", ["retinanet", "fcos", "ssd"])
def test_dense_heads(once, rng, family):
    if family == "fcos" and once.name.startswith("emulator"):
        pytest.skip("its kernels differ from RetinaNet's only in formulas, which the CPU shares")
    arguments, options = dense_call(rng, family)
    for limits in ({"top_k": 20, "score_threshold": 0.1}, {"top_k": None, "score_threshold": None, "max_output": 40}):
        assert once.check("dense_detect", *arguments, **options, **limits, **CLOSE).count.all()
    for limits in ({"top_k": 0}, {"score_threshold": 1}):
        assert not once.check("dense_detect", *arguments, **options, **limits).count.any()
    arguments[0][:, ::7, 1] = np.nan
    assert once.check("dense_detect", *arguments, **options, top_k=20, **CLOSE).count.all()


@pytest.mark.parametrize("top_k", [30, 700])
def test_long_dense_levels_with_ties_beside_short_and_empty_ones(on, rng, top_k):
    (logits, *others), options = dense_call(rng, "retinanet", 160, 96, 75)
    first, second, *_ = options["level_sizes"]
    logits[1, 3:first] = np.nan
    sizes = [first, 0, second, logits.shape[1] - first - second - 2, 2]
    limits = {"top_k": top_k, "score_threshold": None, "iou_threshold": 1, "max_output": 2500}
    on.check("dense_detect", logits.round(1), *others, level_sizes=sizes, **limits, **CLOSE)


def test_a_dense_head_without_top_k_needs_memory_linear_in_its_logits():
    signature = lower(Variant("dense_detect", {"levels": 1, "has_top_k": False}), Cuda("sm_90").schedule()).signature
    shapes = {"logits": (1, 180_000, 91), "deltas": (1, 180_000, 4), "anchors": (180_000, 4)}
    arguments = [
        1 if p.shape is None else np.broadcast_to(np.zeros((), p.dtype), shapes.get(p.name, (1, 2)))
        for p in signature.arguments
    ]
    (length,), dtype = signature.plan(arguments).scratch
    assert length * np.dtype(dtype).itemsize < 4 * arguments[0].nbytes


def test_equal_dense_scores_go_by_anchor_and_then_class(on, rng):
    (logits, *others), options = dense_call(rng, "retinanet", 160, 96, 20)
    found = on.check("dense_detect", np.zeros_like(logits), *others, **options, top_k=30, iou_threshold=1, **CLOSE)
    assert found.indices[0, :30].tolist() == [0] * 20 + [1] * 10
    assert found.classes[0, :30].tolist() == [*range(20), *range(10)]


def test_keypoints_are_torchvisions(either, rng):
    heatmaps = rng.standard_normal((5, 3, 14, 12), "float32")
    boxes = np.float32([[3, 4, 300.5, 70.2], [0, 0, 12, 14], [5, 5, 9.5, 8], [7, 7, 7, 7], [9, 9, 2, 200]])
    points, heights = roi_heads.heatmaps_to_keypoints(torch.from_numpy(heatmaps), torch.from_numpy(boxes))
    found = either.heatmap_keypoints(heatmaps, boxes)
    np.testing.assert_allclose(found, np.dstack([points[..., :2], heights]), atol=1e-4)


def test_keypoints_of_wild_boxes_and_maps(once, rng):
    heatmaps = rng.standard_normal((4, 3, 5, 6), "float32")
    heatmaps[:, 0], heatmaps[:, 1, 2, 3] = 0, np.nan
    boxes = np.float32([[0, 0, 1e9, 3], [0, np.nan, 4, 4], [2, 0, 4, np.inf], [10, 20, 150, 24]])
    assert once.check("heatmap_keypoints", heatmaps, boxes)[3, 0].tolist() == [10.5, 20.5, 0]
    assert once.check("heatmap_keypoints", heatmaps[:0], boxes[:0]).shape == (0, 3, 3)


def test_keypoints_of_a_large_box_among_many(on, rng):
    """Its warps each take several tiles, and equal peaks lie in different ones."""
    heatmaps = rng.standard_normal((30, 17, 4, 4), "float32")
    heatmaps[0, 0] = 0
    boxes = np.float32([[0, 0, 390, 200], *[[1, 1, 3, 3]] * 29])
    assert on.check("heatmap_keypoints", heatmaps, boxes)[0, 0].tolist() == [0.5, 0.5, 0]


def test_wrong_arguments_are_named(rng):
    logits, deltas, anchors, sizes = fpn_outputs(rng, 2, 24, 16)
    head, (dense, options) = box_head_outputs(rng, 2, 5, 3), dense_call(rng, "retinanet")
    calls = {
        r"deltas: expected a list of 5": lambda: tv.fpn_proposal(logits, deltas[1:], anchors, sizes),
        r"deltas\[0\]: expected shape": lambda: tv.fpn_proposal(logits, deltas[::-1], anchors, sizes),
        r"anchors: expected shape": lambda: tv.fpn_proposal(logits, deltas, anchors[1:], sizes),
        r"image_wh: expected \(width": lambda: tv.fpn_proposal(logits, deltas, anchors, None),
        r"logits: expected a row for each": lambda: tv.rcnn_detect(*head[:2], head[2][:, 1:], sizes, [1, 1]),
        r"level_sizes: expected a sum": lambda: tv.dense_detect(*dense, level_sizes=[1] * 5),
        r"level_sizes: expected None": lambda: tv.dense_detect(*dense, **options, activation="softmax"),
        r"weights: expected four": lambda: tv.decode_boxes(anchors, anchors, weights=(1, 1, 0, 1)),
        r"anchors: expected a shape that broadcasts": lambda: tv.decode_boxes(anchors, anchors[:2]),
        r"deltas: requires a gradient": lambda: tv.decode_boxes(torch.ones(4, requires_grad=True), torch.ones(4)),
        r"heatmaps: expected at least": lambda: tv.heatmap_keypoints(scores(rng, 1, 1, 0, 2), anchors[:1]),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
