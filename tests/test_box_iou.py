import numpy as np
import pytest
import torch
import torchvision

import tvm_vision as tv
from tests.test_nms import INF, NAN, A
from tests.test_rotated import BAR, ROTATED, WRONG, coinciding
from tvm_vision.selfcheck.samples import clustered_boxes, rotated_boxes


@pytest.mark.parametrize(("n", "m"), [(0, 5), (5, 0), (1, 1), (31, 129), (32, 128), (97, 63), (300, 260)])
def test_sizes_beside_a_tile(on, rng, n, m):
    on.check("box_iou", *np.split(clustered_boxes(rng, n + m), [n]))
    on.check("box_iou", *np.split(rotated_boxes(rng, n + m), [n]), **ROTATED)


def test_it_equals_torchvision(either, rng):
    a, b = np.split(clustered_boxes(rng, 300), [100])
    np.testing.assert_array_equal(either.box_iou(a, b), torchvision.ops.box_iou(torch.tensor(a), torch.tensor(b)))


def test_edges_that_coincide(either, rng):
    boxes, swapped = coinciding(rng, 200)
    for others in (boxes, swapped):
        assert (either.box_iou(boxes, others, **ROTATED).diagonal() == 1).all()


def test_boxes_with_no_area_overlap_nothing(once):
    upright = [A, [5, 5, 5, 5], [10, 10, 0, 0], [10, 0, 0, 10], [NAN, 0, 10, 10], [0, 0, 10, NAN], [-INF, 0, INF, 9]]
    for boxes, options in ((np.float32(upright), {}), (np.float32([BAR, *WRONG]), ROTATED)):
        assert once.check("box_iou", boxes, boxes, **options).ravel().tolist() == [1] + [0] * (len(boxes) ** 2 - 1)


def test_rotated_boxes_on_a_coarse_grid(once, rng):
    """Many of them meet at just an edge or a corner."""
    boxes = np.float32(rng.integers([0, 0, 1, 1, -8], [9, 9, 5, 5, 8], (300, 5)) * [1, 1, 2, 2, 45])
    found = once.check("box_iou", boxes, boxes, **ROTATED)
    np.testing.assert_allclose(found, found.T, rtol=0, atol=1e-6)


def test_mixed_types_with_a_format_and_an_offset(once, rng):
    a, b = rng.integers(-1, 12, (2, 70, 4))
    assert once.check("box_iou", a, b / 2, box_format="xywh", offset=1).dtype == "float64"


def test_an_empty_list():
    assert tv.box_iou(torch.tensor([]), torch.ones(3, 4)).shape == (0, 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_is_not_lost_in_silence(compiled):
    boxes, function = torch.tensor([A]).float(), torch.compile(tv.box_iou, backend="eager") if compiled else tv.box_iou
    learned = boxes.clone().requires_grad_()
    with torch.no_grad():
        assert function(learned, learned) == 1
    with pytest.raises(ValueError, match="boxes2: requires a gradient"):
        function(boxes, learned)
    torch.compiler.reset()
