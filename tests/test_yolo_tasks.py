import numpy as np
import pytest
import torch

import tvm_vision as tv
from tvm_vision.selfcheck.samples import yolov8_output
from tvm_vision.selfcheck.samples.yolo_tasks import nms_free_rows, prototypes, with_extras

SIZE = (160, 96)
IMAGES = [(640, 480), (333, 500)]


def mask_inputs(rng, planes, cells, size, count=5):
    corners = np.sort(rng.uniform(-0.1, 1.1, (count, 2, 2)), 1) * size
    corners[0] = (0, 0), size
    coefficients = rng.standard_normal((count, planes), "float32")
    return coefficients, prototypes(rng, planes, *cells[::-1]), corners.reshape(-1, 4).astype("float32")


@pytest.mark.parametrize(
    ("planes", "cells", "size"),
    [
        (35, (40, 24), SIZE),
        (3, (13, 9), (101, 67)),
        (2, (1, 1), (3, 70)),
        (2, (150, 90), (37, 41)),
        (33, (31, 30), (31, 30)),
        (2, (500, 9), (1500, 40)),  # Only the logits under a lower band fit shared memory.
        (2, (900, 3), (1000, 12)),  # Those of no band do.
        (0, (4, 4), (1, 1)),
    ],
)
def test_prototype_masks_of_any_size(on, rng, planes, cells, size):
    on.check("prototype_masks", *mask_inputs(rng, planes, cells, size), size)


@pytest.mark.parametrize("size", [(60, 25), (35, 18)])
def test_small_masks_share_tiles_but_not_values_that_are_not_finite(on, rng, size):
    coefficients, planes, boxes = mask_inputs(rng, 3, (35, 18), size, count=43)
    coefficients[3, 2], boxes[20:40], boxes[1:4] = np.nan, 0, boxes[0]
    planes[2, [7, 15, 17, 3, 17], [15, 30, 4, 34, 34]] = np.inf
    with np.errstate(invalid="ignore"):
        assert on.check("prototype_masks", coefficients, planes, boxes, size)[40:].any()


def test_prototype_masks_against_pytorch(either, rng):
    arrays = mask_inputs(rng, 32, (40, 24), (161, 95))
    coefficients, planes, boxes = map(torch.from_numpy, arrays)
    x1, y1, x2, y2 = (boxes * torch.tensor([40 / 161, 24 / 95] * 2)).T[..., None, None]
    x, y = torch.arange(40), torch.arange(24)[:, None]
    logits = torch.einsum("kp,phw->khw", coefficients, planes) * ((x >= x1) & (x < x2) & (y >= y1) & (y < y2))
    logits = torch.nn.functional.interpolate(logits[None], (95, 161), mode="bilinear")[0].numpy()
    differs = either.prototype_masks(*arrays, (161, 95)) != (logits > 0)
    assert (logits > 0).any((1, 2)).all()
    assert differs.mean() < 1e-3
    assert np.abs(logits[differs]).max(initial=0) < 1e-3


def test_masks_of_boxes_off_the_image(once, rng):
    nothing = [[9, 9, 9, 9], [50, 50, 9, 9], [np.nan, 0, 50, 50], [0, 0, 50, np.nan], [-9, -9, 0, 0], [1e9, 0, 1e30, 9]]
    boxes = np.float32([*nothing, [-np.inf, -1e30, np.inf, 1e30]])
    found = once.check("prototype_masks", np.ones((7, 1), "float32"), np.ones((1, 24, 40), "float32"), boxes, SIZE)
    assert found.mean((1, 2)).tolist() == [0] * 6 + [1]
    assert once.prototype_masks(*(x[:0] if x.ndim == 2 else x for x in mask_inputs(rng, 2, SIZE, SIZE)), SIZE).size == 0


def test_a_mask_lies_where_its_box_does(either):
    """The image is halved, and 8 rows down. The prototype is positive left of the input's x = 32."""
    rows = np.float32([[[16, 16, 48, 40, 0.9, 3, 1], [0, 0, 64, 64, 0.1, 0, 1]]])
    planes = np.broadcast_to(7.5 - np.arange(16, dtype="float32"), (1, 1, 16, 16))
    found = either.yolov8_segment(rows, planes, (64, 64), image_wh=(128, 96), max_output=2, nms_free=True)
    expected = np.zeros((1, 2, 96, 128), bool)
    expected[0, 0, 16:64, 32:64] = True
    assert (found.boxes[0, 0].tolist(), found.classes.tolist()) == ([32, 16, 96, 64], [[3, -1]])
    np.testing.assert_array_equal(found.masks, expected)


@pytest.mark.parametrize("image_wh", [(333, 150), (45, 70)])
def test_masks_in_the_images_pixels(once, rng, image_wh):
    arguments = nms_free_rows(rng, 2, 12, 5), prototypes(rng, 2, 5, 24, 40), SIZE
    found = once.check("yolov8_segment", *arguments, image_wh=image_wh, max_output=7, nms_free=True, tolerance=1e-5)
    assert found.masks.any()


def test_poses_in_the_images_pixels(once, rng):
    options = {"image_wh": IMAGES, "nms_free": True, "tolerance": 1e-5}
    for shape, clip in [((17, 3), True), ((4, 2), False)]:
        rows = nms_free_rows(rng, 2, 40, shape[0] * shape[1]).astype("float16")
        rows[..., 6:] *= 100
        once.check("yolov8_pose", rows, SIZE, keypoint_shape=shape, clip=clip, **options)
    rows = np.float16([[[16, 16, 48, 40, 0.9, 0, 20, 30, 0.5, -5, 99, 0.25]]])
    found = once.yolov8_pose(rows, (64, 64), keypoint_shape=(2, 3), image_wh=[(128, 96)], nms_free=True)
    assert found.keypoints[0, 0].tolist() == [[40, 44, 0.5], [0, 96, 0.25]]


def test_rotated_boxes_in_the_images_pixels(once, rng):
    once.check("yolov8_obb", nms_free_rows(rng, 2, 40, 1), SIZE, image_wh=IMAGES, nms_free=True, tolerance=1e-5)
    rows = np.float32([[[60, 30, 20, 10, 0.9, 2, np.pi / 6]]])
    found = once.yolov8_obb(rows, (64, 64), image_wh=[(128, 96)], nms_free=True)
    np.testing.assert_allclose(found.boxes[0, 0], [120, 44, 40, 20, -30], rtol=1e-6)


def test_crossed_boxes_do_not_suppress_one_another(either):
    boxes = [[30, 30, 40, 4, 0.9, np.pi / 4], [30, 30, 40, 4, 0.8, -np.pi / 4], [31, 31, 40, 4, 0.7, np.pi / 4]]
    found = either.yolov8_obb(np.float32([boxes]).transpose(0, 2, 1), (64, 64), max_output=3)
    assert found.indices.tolist() == [[0, 1, -1]]


def test_rows_of_an_nms_free_model(once, rng):
    for rows, most, threshold in [(300, 300, 0.25), (70, 9, None), (3, 50, 0), (0, 4, 0), (5, 0, 0), (0, 0, 0)]:
        output = nms_free_rows(rng, 2, rows, 2).round(1)
        output[:, ::7, 4] = np.nan
        once.check("yolov10_detect", output, SIZE, max_output=most, score_threshold=threshold)
        found = once.check("yolov10_detect", output, SIZE, max_output=most, score_threshold=threshold, classes=[4, 1])
        assert set(found.classes.ravel()) <= {-1, 1, 4}


@pytest.mark.parametrize(
    ("n", "threshold", "max_output"), [(2100, 0.3, 300), (2100, None, 3000), (2100, 0.3, 0), (70_000, 0.97, 300)]
)
def test_many_rows_of_an_nms_free_model(on, rng, n, threshold, max_output):
    rows = (rng.random((2, n, 6)) * [50, 50, 90, 90, 1, 9]).round(2).astype("float32")
    rows[0, ::7, 4] = np.nan
    rows[1, 40:, 4] = 0
    on.check("yolov10_detect", rows, SIZE, score_threshold=threshold, max_output=max_output)


def test_nothing_found(once, rng):
    for batch, rows in [(2, 9), (2, 0), (0, 9)]:
        output = with_extras(rng, yolov8_output(rng, batch, rows, 1), 51, 0, 9)
        assert not once.check("yolov8_pose", output, SIZE, score_threshold=1).keypoints.any()
        planes = prototypes(rng, batch, 51, 3, 5)
        assert not once.check("yolov8_segment", output, planes, SIZE, score_threshold=1, max_output=2).masks.any()


def zeros(*shape):
    return np.zeros(shape, "float32")


WRONG = {
    r"output: expected shape \[B, 4\+C\+51, N\], got \[1, 20, 9\]": lambda: tv.yolov8_pose(zeros(1, 20, 9), SIZE),
    r"keypoint_shape\[1\]: expected": lambda: tv.yolov8_pose(zeros(1, 20, 9), SIZE, keypoint_shape=(3, 1)),
    r"\[B, N, 6\+1\] from an NMS-free model": lambda: tv.yolov8_obb(zeros(1, 20, 9), SIZE, nms_free=True),
    "letterbox: expected one that keeps": lambda: tv.yolov8_obb(
        zeros(1, 6, 9), SIZE, image_wh=SIZE, letterbox="stretch"
    ),
    r"prototypes: expected shape \[1, ": lambda: tv.yolov8_segment(zeros(1, 9, 9), zeros(2, 4, 3, 3), SIZE),
    "image_wh: expected": lambda: tv.yolov8_segment(zeros(2, 9, 9), zeros(2, 4, 3, 3), SIZE, image_wh=IMAGES),
    "the result masks: expected at most": lambda: tv.yolov8_segment(zeros(1, 9, 9), zeros(1, 4, 3, 3), (9000, 9000)),
    r"\[B, N, 6 or more\]": lambda: tv.yolov10_detect(zeros(1, 9, 5), SIZE),
    r"prototypes: expected shape \[3, ": lambda: tv.prototype_masks(zeros(1, 3), zeros(2, 4, 4), zeros(1, 4), SIZE),
    "at least one cell, got 4 x 0": lambda: tv.prototype_masks(zeros(1, 3), zeros(3, 0, 4), zeros(1, 4), SIZE),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments(message):
    with pytest.raises((TypeError, ValueError), match=message):
        WRONG[message]()
