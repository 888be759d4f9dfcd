"""`detr_detect`. Whole DETR models are in test_detr_models.py."""

import numpy as np
import pytest

import tvm_vision as tv
from tvm_vision.selfcheck.samples.detr import detr_outputs

SIZES = [(640, 480), (333, 500)]


def test_sigmoid_with_few_and_with_many_passing(on, rng):
    logits, boxes = detr_outputs(rng, 2, 150, 21)
    logits[0, :4, 0] = np.nan, np.inf, -np.inf, 200
    for threshold, limit in (
        (0.25, 300),
        (0.25, 5),
        (0.01, 300),
        (None, 300),
        (None, 1100),
        (None, 0),
        (None, 3200),
        (0.25, 0),
        (1.0, 7),
    ):
        found = on.check(
            "detr_detect", logits, boxes, SIZES, score_threshold=threshold, max_output=limit, tolerance=1e-5
        )
        assert limit < 3200 or found.count.tolist() == [150 * 21 - 1, 150 * 21]


@pytest.mark.parametrize("form", ["all equal", "in a few threads"])
def test_sigmoid_where_the_first_bound_is_too_loose(on, rng, form):
    logits, boxes = detr_outputs(rng, 1, 700, 32)
    logits = np.zeros_like(logits) if form == "all equal" else logits + np.float32(np.arange(32) == 0) * 8
    assert on.check("detr_detect", logits, boxes, SIZES[:1], max_output=100, tolerance=1e-5).count.tolist() == [100]


def test_empty_outputs(once):
    for batch, queries, classes in ((0, 5, 3), (2, 0, 3), (2, 5, 0)):
        outputs = np.zeros((batch, queries, classes), "float32"), np.zeros((batch, queries, 4), "float32")
        assert not once.check("detr_detect", *outputs, [(64, 48)], max_output=3).count.any()


def test_a_query_may_have_two_classes_with_sigmoid(either):
    logits, boxes = np.float32([[[0, 0, -9], [-9, -9, 9]]]), np.float32([[[0.5, 0.5, 0.5, 0.25], [0, 1, 0.5, 0.5]]])
    (found,) = either.detr_detect(logits, boxes, [(200, 80)]).trimmed()
    assert (found.indices.tolist(), found.classes.tolist()) == ([1, 0, 0], [2, 0, 1])
    assert found.boxes[:2].tolist() == [[-50, 60, 50, 100], [50, 30, 150, 50]]


def test_softmax_leaves_out_the_last_class(once, rng):
    logits, boxes = detr_outputs(rng, 2, 100, 92)
    logits[0, 0], logits[0, 1, 5] = -30, np.nan
    logits[0, 0, [7, 91]] = 0, np.log(1.5)
    options = {"activation": "softmax", "tolerance": 1e-5}
    (found, _) = once.check("detr_detect", logits, boxes, SIZES, **options).trimmed()
    row = found.indices.tolist().index(0)
    assert (found.classes[row], found.scores[row]) == (7, pytest.approx(0.4))
    assert once.check("detr_detect", logits, boxes, SIZES, max_output=3, **options).count.tolist() == [3, 3]


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_classes_in_half_precision(once, rng, activation):
    logits, boxes = detr_outputs(rng, 2, 200, 6)
    options = {"activation": activation, "classes": [1, 4], "score_threshold": 0.6, "tolerance": 1e-5}
    logits *= 0.5  # A softmax stays clear of 1, where scores would nearly tie.
    found = once.check("detr_detect", logits.astype("float16"), boxes, (640, 480), **options)
    assert set(found.classes.flat) == {-1, 1, 4}


@pytest.mark.parametrize(
    ("logits", "boxes", "options", "message"),
    [
        ((1, 9, 3), (1, 8, 4), {}, r"boxes: expected shape \[1, 9, 4\], got \[1, 8, 4\]"),
        ((3, 9, 3), (3, 9, 4), {}, r"image_wh: expected shape \[3, 2\], got \[2, 2\]"),
        ((2, 9, 1), (2, 9, 4), {"activation": "softmax"}, "logits: expected at least one class and 'no object'"),
        ((2, 9, 3), (2, 9, 4), {"activation": "relu"}, "activation: expected one of"),
        ((2, 70000, 1), (2, 70000, 4), {}, "logits: expected at most 65,536 queries"),
    ],
)
def test_wrong_arguments(logits, boxes, options, message):
    with pytest.raises(ValueError, match=message):
        tv.detr_detect(np.zeros(logits, "float32"), np.zeros(boxes, "float32"), SIZES, **options)
