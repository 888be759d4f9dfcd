"""Rotated boxes in the three NMS functions, and the reference's IoU against plain polygon clipping."""

import numpy as np
import pytest
import torch
import torchvision

import tvm_vision as tv
from tests.test_nms import INF, NAN, falling
from tvm_vision.reference.boxes.iou import iou
from tvm_vision.selfcheck.samples import rotated_boxes, scores

ROTATED = {"box_format": "cxcywhr"}
BAR = [0, 0, 40, 4, 30]
WRONG = [[0, 0, 0, 4, 30], [0, 0, -40, -4, 30], [NAN, 0, 40, 4, 30], [0, 0, INF, 4, 30], [0, 0, 40, 4, NAN]]
WRONG += [[0, 0, 40, 4, INF], [INF, 0, 40, 4, 0], [0, 0, NAN, 4, 0]]


def cross(a, b):
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def clipped_iou(a, b):
    """Sutherland and Hodgman's clipping in float64, of the corners that torchvision gives."""
    pair = torch.tensor(np.float64([a, b]) - [*a[:2], 0, 0, 0])
    outline, polygon = torchvision.ops.box_convert(pair, "cxcywhr", "xyxyxyxy").numpy().reshape(2, 4, 2)
    for start, end in zip(outline, np.roll(outline, -1, 0), strict=True):
        depths, inside = cross(end - start, polygon - start), []
        for p, q, d, e in zip(polygon, np.roll(polygon, -1, 0), depths, np.roll(depths, -1), strict=True):
            inside += [p] * int(d >= 0) + ([p + (q - p) * d / (d - e)] if d * e < 0 else [])
        polygon = np.reshape(inside, (-1, 2))
    common = cross(polygon, np.roll(polygon, -1, 0)).sum() / 2
    return common / (float(pair[:, 2:4].prod(1).sum()) - common)


def coinciding(rng, n):
    """Boxes near (9000, 9000), and the same ones with their sides swapped and a quarter turn added."""
    boxes = rng.uniform([8990, 8990, 5, 5, -180], [9010, 9010, 200, 200, 180], (n, 5))
    boxes[:, 4] = (boxes[:, 4] * 64).round() / 64
    return np.float32(boxes), np.float32(boxes[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, 90])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-13)])
def test_reference_against_polygon_clipping(rng, dtype, tolerance):
    anywhere = rng.uniform([8970, 8970, 2, 2, -400], [9030, 9030, 80, 80, 400], (300, 2, 5))
    on_a_grid = rng.integers([0, 0, 1, 1, -8], [4, 4, 5, 5, 8], (300, 2, 5)) * [1, 1, 2, 2, 45]
    nearly_equal = anywhere[:100, :1] + rng.normal(0, 1, (100, 2, 5)) * 10 ** rng.uniform(-7, -1, (100, 1, 5))
    pairs = np.concatenate([anywhere, on_a_grid, nearly_equal]).astype(dtype)
    expected = [clipped_iou(*pair) for pair in pairs]
    np.testing.assert_allclose(iou(pairs[:, 0], pairs[:, 1], 0), expected, rtol=0, atol=tolerance)


def test_edges_that_coincide(once, rng):
    boxes, swapped = coinciding(rng, 100)
    np.testing.assert_allclose(iou(boxes, swapped, 0), 1, rtol=0, atol=0)
    for triple in np.stack([boxes, boxes, swapped], 1):
        assert once.nms(triple, falling(3), 0.9999999, **ROTATED).tolist() == [0]


@pytest.mark.parametrize(
    ("boxes", "threshold", "expected"),
    [
        ([BAR, [0, 0, 40, 4, -30], [0, 0, 40, 4, 210]], 0.5, [0, 1]),
        ([BAR, [8.66, 5, 40, 4, 30], [8.66, -5, 40, 4, 30]], 0.5, [0, 1]),
        ([BAR, [3, 5, 40, 4, 30]], 0, [0, 1]),
        ([[0, 0, 10, 10, 0], [10, 0, 10, 10, 90]], 0, [0, 1]),
        ([[0, 0, 10, 10, 0], [0, 0, 5, 10, 270]], 0.5, [0, 1]),
        ([BAR, BAR], 1, [0, 1]),
        ([[0, 0, 40, 4, 1e30]] * 2, 0.9, [0]),
        ([*WRONG, BAR, *WRONG], 0, list(range(2 * len(WRONG) + 1))),
        ([], 0.5, []),
    ],
)
def test_small_cases(once, boxes, threshold, expected):
    boxes = np.float32(boxes).reshape(-1, 5)
    assert once.check("nms", boxes, falling(len(boxes)), threshold, **ROTATED).tolist() == expected


def test_iou_is_rounded_as_in_the_reference(once, rng):
    for pair in rng.uniform([0, 0, 40, 40, -400], [20, 20, 100, 100, 400], (100, 2, 5)).astype("float32"):
        (value,) = iou(pair[1:], pair[:1], 0)
        assert len(once.nms(pair, falling(2), value, **ROTATED)) == 2
        assert len(once.nms(pair, falling(2), np.nextafter(value, np.float32(0)), **ROTATED)) == 1


@pytest.mark.parametrize("threshold", [1e-4, 0.3, 0.7, 0.999])
def test_pairs_that_barely_overlap_enough(once, rng, threshold):
    """For a given IoU, the shrunk boxes are farthest apart when an axis-aligned or thin box is shifted lengthwise."""
    width = 10 ** rng.uniform(-20, 15, 300)
    height, degrees = width * 10 ** rng.uniform(-5, 1, 300), rng.choice([0, 90, 1e-3, 20, 45], 300)
    shift = width * (1 - threshold) / (1 + threshold) * (1 + rng.normal(0, 1, 300) * 10 ** rng.uniform(-8, -1, 300))
    start, way = width * rng.choice([0, 1e3], 300), np.exp(-1j * np.radians(degrees))
    boxes = np.float32([[z.real, z.imag, width, height, degrees] for z in (start + 0j, start + shift * way)])
    values = np.ones((300, 2, 1), "float32")
    found = once.check("multiclass_nms", boxes.transpose(2, 0, 1), values, threshold, max_output=2, **ROTATED)
    assert set(found.count) == {1, 2}


@pytest.mark.parametrize("n", [300, 4500])
def test_lists(once, rng, n):
    once.check("nms", rotated_boxes(rng, n), scores(rng, n).round(2), 0.5, **ROTATED)


def test_classes(once, rng):
    boxes = np.stack([rotated_boxes(rng, 600) for _ in range(2)])
    found = once.check("multiclass_nms", boxes, scores(rng, 2, 600, 3), 0.4, max_output=400, **ROTATED)
    assert found.boxes.shape == (2, 400, 5)


def test_labels_in_float64_with_an_offset(once, rng):
    boxes, labels = rotated_boxes(rng, 700).astype("float64"), rng.integers(3, size=700)
    once.check("batched_nms", boxes, rng.random(700), labels, 0.5, offset=1, **ROTATED)


def test_four_columns_are_refused():
    with pytest.raises(ValueError, match=r"boxes: expected .*5"):
        tv.nms(np.zeros((3, 4), "float32"), falling(3), 0.5, **ROTATED)
