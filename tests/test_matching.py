"""`match_boxes` and `encode_boxes`."""

import numpy as np
import pytest
import torch
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.ops import box_iou

import tvm_vision as tv
from tests.examples import example
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import batch_of_boxes, clustered_boxes
from tvm_vision.selfcheck.samples.training import pyramid_anchors, target_boxes

ANCHORS = pyramid_anchors(100, 60)


def torchvision_matches(anchors, targets, *rule):
    return Matcher(*rule)(box_iou(torch.tensor(targets), torch.tensor(anchors))).numpy()


@pytest.mark.parametrize("rule", [(0.7, 0.3, True), (0.5, 0.4, True), (0.5, 0.5, False), (0.25, 0, False)])
def test_matches_are_torchvisions(either, rng, rule):
    """Whole coordinates give ties, and IoUs of exactly a threshold."""
    targets, count = target_boxes(rng, 3, 70, 100, 60, (4, 60)).round(), np.int32([70, 33, 1])
    targets[0, 40] = targets[0, 2] = ANCHORS[500]
    found = either.match_boxes(ANCHORS, targets, count, *rule[:2], allow_low_quality=rule[2])
    assert_same(found, np.stack([torchvision_matches(ANCHORS, targets[b, :n], *rule) for b, n in enumerate(count)]))


def test_a_target_that_overlaps_no_anchor_matches_all_as_in_torchvision(either):
    targets = np.float32([[[500, 500, 510, 510], [10, 10, 40, 40]]])
    found = either.match_boxes(ANCHORS[:300], targets, np.int32([2]), 0.7, 0.3, allow_low_quality=True)
    assert_same(found[0], torchvision_matches(ANCHORS[:300], targets[0], 0.7, 0.3, True))
    assert set(found[0]) == {0, 1}


@pytest.mark.parametrize("n", [1, 32, 129, 700])
def test_each_images_own_anchors_with_degenerate_boxes_and_any_count(on, rng, n):
    boxes = batch_of_boxes(rng, 5, n + 40)
    anchors, targets = boxes[:, :n].copy(), boxes[:, n:].copy()
    anchors[:, 3::7] = anchors[:, 3::7, ::-1]
    anchors[:, 5::11, 1] = anchors[1, :40] = targets[:2, 35, 0] = np.nan
    anchors[:, 6::50, 2] = targets[0, 36, 3] = np.inf
    for allow in (False, True):
        count = np.int32([99, 35, 0, -3, 32])
        found = on.check("match_boxes", anchors, targets, count, 0.6, 0.0, allow_low_quality=allow)
        assert (found[2:4] == -1).all()


def test_float64_targets_and_integer_anchors(once, rng):
    targets = target_boxes(rng, 1, 9, 100, 60).astype("float64")
    targets[0, 1] = targets[0, 0] + [0, 0, 1e-9, 0]
    found = once.check("match_boxes", ANCHORS.astype("int32"), targets, np.int32([9]), 0.7, 0.3, allow_low_quality=True)
    assert {0, 1} <= set(found[0])


def test_empty_input(once):
    targets, count = np.ones((2, 3, 4), "float32"), np.int32([3, 3])
    for anchors, batch, capacity in [(ANCHORS[:0], 2, 3), (ANCHORS, 0, 3), (ANCHORS, 2, 0)]:
        found = once.match_boxes(anchors, targets[:batch, :capacity], count[:batch], 0, 0, allow_low_quality=True)
        assert_same(found, np.full((batch, len(anchors)), -1))
    assert once.encode_boxes(targets[:0], ANCHORS[:3]).shape == (0, 3, 4)


def test_encoding_is_torchvisions_and_decoding_inverts_it(either, rng):
    boxes, anchors, weights = batch_of_boxes(rng, 2, 50), clustered_boxes(rng, 50), (10, 9, 5, 4)
    deltas = either.encode_boxes(boxes, anchors, weights=weights)
    assert_same(tv.reference.decode_boxes(deltas, anchors, weights=weights), boxes, 1e-5)
    boxes[0, 0] = anchors[1] = 0
    expected = BoxCoder(weights).encode_single(torch.tensor(boxes[0]), torch.tensor(anchors))
    assert_same(either.encode_boxes(boxes[0], anchors, weights=weights), expected.numpy(), 1e-6)


BOXES = np.ones((2, 3, 4), "float32")
REFUSED = {
    r"anchors: expected shape \[N, 4\] or": lambda: tv.match_boxes(BOXES[0, 0], BOXES, [1, 1], 0.5, 0.5),
    "anchors: expected 1 or 1 images, got 2": lambda: tv.match_boxes(BOXES, BOXES[:1], [1], 0.5, 0.5),
    r"targets: expected shape \[B, G, 4\]": lambda: tv.match_boxes(BOXES, BOXES[0], [1], 0.5, 0.5),
    r"count: expected shape \[2\]": lambda: tv.match_boxes(BOXES, BOXES, [1], 0.5, 0.5),
    "low: expected at most high": lambda: tv.match_boxes(BOXES, BOXES, [1, 1], 0.3, 0.7),
    r"boxes: expected shape \[..., 4\]": lambda: tv.encode_boxes(BOXES[..., :3], BOXES),
    "anchors: expected a shape that broadcasts": lambda: tv.encode_boxes(BOXES[0], BOXES),
    "boxes: requires a gradient": lambda: tv.encode_boxes(torch.ones(4, requires_grad=True), torch.ones(4)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_the_manuals_example():
    exec(example("training.md", "Matching anchors"), {})
