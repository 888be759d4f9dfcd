"""Per-class NMS on the CPU, at sizes and layouts that take each path of its shortlist and its argmax."""

import numpy as np
import pytest

import tvm_vision as tv
from tests.backends import Backend
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import clustered_boxes

CPU = Backend("cpu")


def sparse_scores(rng, batch, n, classes):
    """Few pass 0.25. Some equal it, one box's best are tied, and some boxes have no number above minus infinity."""
    scores = rng.random((batch, n, classes), "float32") / 8
    scores.flat[rng.integers(scores.size, size=200)] = rng.choice([0.25, 0.5, 0.9, np.inf, np.nan], 200)
    scores[:, 2, -1], scores[:, 2, classes // 2 :: 3] = 0.6, 0.6
    scores[:, 0], scores[:, 1], scores[:, 1, 0], scores[:, -1, -1] = np.nan, -np.inf, np.nan, 0.7
    return scores


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize(
    ("shape", "threshold"), [((2, 1030, 7), 0.25), ((3, 4400, 81), 0.25), ((2, 20, 8), None), ((1, 20, 5), -np.inf)]
)
def test_sparse_scores_in_either_layout(rng, shape, threshold, multi_label):
    batch, n, _ = shape
    boxes = clustered_boxes(rng, batch * n).reshape(batch, n, 4)
    scores = sparse_scores(rng, *shape)
    options = {"score_threshold": threshold, "multi_label": multi_label}
    found = CPU.check("multiclass_nms", boxes, scores, 0.5, **options)
    assert found.count.all()
    transposed = np.ascontiguousarray(scores.swapaxes(1, 2)).swapaxes(1, 2)
    assert_same(tv.multiclass_nms(boxes, transposed, 0.5, **options), found)
