"""`task_aligned_assign`. The comparison with Ultralytics is in tests/with_ultralytics."""

import numpy as np
import pytest

import tvm_vision as tv
from tvm_vision.selfcheck.samples.training import assignment_inputs

POINTS = np.float32([[4, 4], [12, 4], [20, 4], [28, 4]])


def test_a_case_by_hand(either):
    """The first two targets both pick anchor 1, which fits the second exactly. Anchor 3 lies only in the padding."""
    targets = np.float32([[[0, 0, 16, 8], [8, 0, 24, 8], [24, 0, 32, 8]]])
    scores = np.float32([[[0.64, 0], [1, 1], [0, 0.25], [1, 1]]])
    arguments = (
        scores,
        targets[:, [0, 1, 1, 2]],
        POINTS,
        np.int64([[0, 1, 1]]),
        targets,
        np.array([[True, True, False]]),
    )
    found = either.task_aligned_assign(*arguments, top_k=2, min_size=0)
    assert found.foreground.tolist() == [[True, True, True, False]]
    assert found.indices.tolist() == found.labels.tolist() == [[0, 1, 1, 0]]
    np.testing.assert_array_equal(found.boxes, targets[:, [0, 1, 1, 0]])
    np.testing.assert_allclose(found.scores[0], [[1, 0], [0, 1], [0, 0.5], [0, 0]], atol=1e-6)
    found = either.task_aligned_assign(*arguments, top_k=2, top_k2=1, min_size=0)
    assert found.foreground.tolist() == [[True, True, False, False]]


@pytest.mark.parametrize(
    ("side", "count", "options"),
    [
        (96, 40, {}),
        (96, 12, {"top_k": 7, "top_k2": 1}),
        (480, 3, {"top_k": 32, "top_k2": 31, "alpha": 1, "beta": 2}),
        (16, 30, {"top_k": 13, "min_size": 0}),
        (64, 5, {"top_k": 1}),
    ],
)
def test_crowds_rounds_and_fewer_anchors_than_picks(on, rng, side, count, options):
    found = on.check("task_aligned_assign", *assignment_inputs(rng, 2, side, 3, count), tolerance=1e-5, **options)
    assert found.scores.any()


def test_ties_go_to_the_lower_anchor_and_target(on, rng):
    scores, boxes, points, labels, targets, valid = assignment_inputs(rng, 3, 128, 2, 4)
    valid[:] = True
    scores[:] = np.float32([0.5, 0.5, 0])[:, None, None]
    boxes[:] = targets[:] = 0, 0, 128, 128
    boxes[1] += 500
    found = on.check("task_aligned_assign", scores, boxes, points, labels, targets, valid, tolerance=1e-5)
    assert found.foreground[:, :10].all()
    assert not found.foreground[:, 10:].any()
    assert not found.indices.any()


def test_bad_numbers_assign_nothing_else(once, rng):
    scores, boxes, points, labels, targets, valid = assignment_inputs(rng, 2, 96, 3, 12)
    scores[:, ::5] = boxes[:, 1::7, 2] = targets[0, 1, 0] = np.nan
    boxes[:, 2::9, 3] = targets[0, 2, 2] = np.inf
    labels[0, 3:6] = -1, 3, 2**40
    found = once.check("task_aligned_assign", scores, boxes, points, labels, targets, valid, tolerance=1e-5)
    assert np.isfinite(found.scores).all()
    assert not {1, 2, 3, 4, 5} & set(found.indices[0])


def test_float16_scores_with_float64_columns_of_one_table(once, rng):
    scores, boxes, points, labels, targets, valid = assignment_inputs(rng, 2, 96, 3, 12)
    table = np.concatenate([labels[..., None], targets, valid[..., None]], -1)
    arguments = scores.astype("float16"), boxes, points, *np.split(table, [1, 5], -1)
    assert once.check("task_aligned_assign", *arguments, tolerance=1e-12).scores.dtype == "float64"


def test_empty_input(once, rng):
    for batch, side, count in [(0, 32, 3), (2, 0, 3), (2, 32, 0)]:
        found = once.check("task_aligned_assign", *assignment_inputs(rng, batch, side, 3, count))
        assert not found.foreground.any()


def test_bad_input_is_named(rng):
    arguments = assignment_inputs(rng, 1, 32, 3, 2)
    with pytest.raises(ValueError, match="top_k: expected an integer from 1 to 32"):
        tv.task_aligned_assign(*arguments, top_k=33)
    with pytest.raises(ValueError, match="beta: expected a number of at least 0"):
        tv.task_aligned_assign(*arguments, beta=-1)
    with pytest.raises(ValueError, match=r"valid: expected shape \[1, 2\]"):
        tv.task_aligned_assign(*arguments[:-1], arguments[-1][:, :1])
