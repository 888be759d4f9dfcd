import cv2
import numpy as np
import pytest

import tvm_vision as tv
from tests.test_nms import INF, NAN, A, F, chain, falling
from tests.test_rotated import ROTATED
from tvm_vision.reference.nms.soft import _decay
from tvm_vision.selfcheck.samples import clustered_boxes, rotated_boxes, scores

HALF = [0, 0, 10, 5]

SMALL_CASES = {
    "a lowered score falls behind": ([A, HALF, F], [1, 0.9, 0.6], {}, {0: 1, 2: 0.6, 1: 0.9 * np.exp(-0.5)}),
    "a tie": ([F, A, A], [0.5, 0.5, 0.5], {}, {0: 0.5, 1: 0.5, 2: 0.5 * np.exp(-2)}),
    "a score at the threshold": ([A, F], [0.25, 0.5], {"score_threshold": 0.25}, {1: 0.5}),
    "a limit": ([A, F], [0.2, 0.5], {"max_output": 1}, {1: 0.5}),
    "a limit of 0": ([A, F], [0.2, 0.5], {"max_output": 0}, {}),
    "NaN and infinite scores": ([A, F, F], [NAN, INF, -INF], {"score_threshold": -INF}, {1: INF}),
    "a negative score rises": ([A, A, F], [1, -4, -1], {"score_threshold": -2}, {0: 1, 1: -4 * np.exp(-2), 2: -1}),
    "a weight that underflows": ([A, A], [2, 1], {"sigma": 1e-3, "score_threshold": 0}, {0: 2}),
    "boxes with no area": ([[NAN, 0, 9, 9], [5, 5, 5, 5], [9, 9, 0, 0], A], [4, 3, 2, 1], {}, {0: 4, 1: 3, 2: 2, 3: 1}),
    "no boxes": ([], [], {}, {}),
}


@pytest.mark.parametrize("name", SMALL_CASES)
def test_small_cases(once, name):
    boxes, values, options, expected = SMALL_CASES[name]
    found = once.check("soft_nms", np.float32(boxes).reshape(-1, 4), np.float32(values), **options)
    assert found.indices.tolist() == list(expected)
    np.testing.assert_allclose(found.scores, list(expected.values()), rtol=1e-6)


@pytest.mark.parametrize("n", [31, 33, 1025])
def test_sizes_beside_a_tile(on, rng, n):
    on.check("soft_nms", clustered_boxes(rng, n), scores(rng, n).round(2), score_threshold=0.1)


def test_a_thread_that_holds_several_of_the_best(once, rng):
    values = scores(rng, 3200)
    values[rng.integers(128, size=20) + np.array([[0], [1024], [2048], [3072]])] += 1
    once.check("soft_nms", clustered_boxes(rng, 3200), values, max_output=150)


def test_hard_lists(once, rng):
    once.check("soft_nms", chain(150), falling(150))
    once.check("soft_nms", chain(150), np.ones(150, "float32"), sigma=3.0)
    once.check("soft_nms", np.tile(np.float32(A), (100, 1)), scores(rng, 100), sigma=4.0)
    once.check("soft_nms", clustered_boxes(rng, 90), scores(rng, 90).round(1) - 0.5, score_threshold=-0.15)


def test_linear_with_labels_on_rotated_boxes_in_float64(once, rng):
    def check(boxes, values, labels, **options):
        return once.check("soft_nms", boxes, values, idxs=labels, method="linear", **ROTATED, **options)

    check(rotated_boxes(rng, 300), rng.random(300), rng.integers(3, size=300))
    boxes, values = np.float32([[0, 0, 8, 8, 0], [0, 0, 8, 4, 0], [0, 0, 8, 8, 0]]), np.array([3.0, 2, 0.5])
    assert check(boxes, values, np.array([0, 0, 1]), iou_threshold=0.5).scores.tolist() == [3, 2, 0.5]
    assert check(boxes, values, np.array([0, 0, 1]), iou_threshold=0.4).scores.tolist() == [3, 1, 0.5]


def test_gaussian_in_float64(once, rng):
    once.check("soft_nms", clustered_boxes(rng, 200), rng.random(200))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-7), ("float64", 1e-13)])
def test_the_weight_is_the_exponential(dtype, tolerance):
    x = np.geomspace(1e-9, 86, 10_000).astype(dtype)
    np.testing.assert_allclose(_decay(x), np.exp(-x.astype("float64")), rtol=tolerance)


@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_reference_against_opencv(rng, method):
    boxes, values = rng.integers([0, 0, 5, 5], [90, 90, 40, 40], (200, 4)), scores(rng, 200)
    found = tv.reference.soft_nms(boxes, values, method=method, iou_threshold=0.37, box_format="xywh")
    number = getattr(cv2.dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    expected, indices = cv2.dnn.softNMSBoxes(boxes.tolist(), values.tolist(), 0.001, 0.37, 0, 0.5, number)
    assert found.indices.tolist() == indices.tolist()
    np.testing.assert_allclose(found.scores, expected, rtol=1e-5)


@pytest.mark.parametrize("options", [{"sigma": 0}, {"method": "hard"}, {"score_threshold": NAN}, {"idxs": [1, 2]}])
def test_wrong_options_are_named(options):
    with pytest.raises(ValueError, match=f"{min(options)}: expected"):
        tv.soft_nms(np.float32([A]), falling(1), **options)
