"""Our operators on the outputs of Ultralytics' own architectures, beside what it predicts from them."""

import functools

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from .models import frame, published

SIZE, IMAGE = (160, 160), (400, 300)
OPTIONS = {"image_wh": IMAGE, "score_threshold": 1e-7, "max_output": 40}


def arrays_in(value):
    if isinstance(value, torch.Tensor):
        return [value.numpy().copy()]
    return [array for item in value for array in arrays_in(item)] if isinstance(value, list | tuple) else []


@functools.cache
def recorded(name):
    """What went into a model, its outputs "a" and "b", and the parts of its result."""
    model = published(name)
    seen = {}
    options = {"imgsz": 160, "rect": False, "retina_masks": True, "max_det": 40, "conf": 1e-7, "device": "cpu"}
    options |= {"nms": False} if name.startswith(("yolov10", "yolo26")) else {}
    results = model.predict(frame(*IMAGE), stream=True, **options)
    with model.predictor.model.register_forward_hook(
        lambda _, given, made: seen.update(input=given[0].numpy(), **dict(zip("ab", arrays_in(made), strict=False)))
    ):
        (result,) = results
    model.predictor = None
    parts = {part: getattr(result, part) for part in ("boxes", "masks", "keypoints", "obb")}
    return seen | {part: value.data.numpy() for part, value in parts.items() if value is not None}


def table(found):
    return np.column_stack([found.boxes[0], found.scores[0], found.classes[0]])[: found.count[0]]


def nearest(found, expected):
    return np.abs(expected[:, None] - found).sum(-1).argmin(1)


def assert_rows(found, expected):
    assert len(found) == len(expected) > 10
    np.testing.assert_allclose(found[:, :-2], expected[:, :-2], atol=1e-2)
    np.testing.assert_allclose(found[:, -2:], expected[:, -2:], rtol=1e-6)


def test_input(either):
    found = either.letterbox(frame(*IMAGE)[None], SIZE)
    assert np.abs(found - recorded("yolov8n")["input"]).max() < 1.01 / 255


def test_boxes(either):
    theirs = recorded("yolov8n")
    found = either.yolov8_detect(theirs["a"], SIZE, iou_threshold=0.7, multi_label=False, **OPTIONS)
    assert_rows(table(found), theirs["boxes"])


@pytest.mark.parametrize("model", ["yolov10n", "yolo26n"])
def test_boxes_without_nms(either, model):
    theirs = recorded(model)
    assert_rows(table(either.yolov10_detect(theirs["a"], SIZE, **OPTIONS)), theirs["boxes"])


@pytest.mark.parametrize("family", ["yolo11n", "yolo26n"])
def test_masks(either, family):
    theirs = recorded(f"{family}-seg")
    options = {"iou_threshold": 0.7, "nms_free": family == "yolo26n", **OPTIONS}
    found = either.yolov8_segment(theirs["a"], theirs["b"], SIZE, **options)
    masks = theirs["masks"] > 0
    # Saturated scores and clipped boxes can make two rows equal but for their masks.
    distances = np.abs(theirs["boxes"][:, None] - table(found)).sum(-1)
    mismatches = [(mask != found.masks[0, : found.count[0]]).mean((1, 2)) for mask in masks]
    rows = linear_sum_assignment(distances + mismatches)[1]
    # They drop a detection whose mask is empty, and near the border of the image they do not look past it.
    assert_rows(table(found)[rows], theirs["boxes"])
    assert not np.delete(found.masks[0], rows, 0)[:, 5:-5].any()
    assert (found.masks[0, rows] != masks)[:, 5:-5].sum() < 1e-4 * masks.sum()


@pytest.mark.parametrize("family", ["yolo11n", "yolo26n"])
def test_poses(either, family):
    theirs = recorded(f"{family}-pose")
    found = either.yolov8_pose(theirs["a"], SIZE, iou_threshold=0.7, nms_free=family == "yolo26n", **OPTIONS)
    assert_rows(table(found), theirs["boxes"])
    np.testing.assert_allclose(found.keypoints[0, : found.count[0]], theirs["keypoints"], atol=1e-2)


@pytest.mark.parametrize("family", ["yolo11n", "yolo26n"])
def test_rotated_boxes(either, family):
    """Their suppression is approximate, so each box that they keep is looked up among all of ours."""
    theirs = recorded(f"{family}-obb")
    options = OPTIONS | {"iou_threshold": 1, "max_output": 600, "nms_free": family == "yolo26n"}
    found, expected = table(either.yolov8_obb(theirs["a"], SIZE, **options)), theirs["obb"].copy()
    expected[:, 4] = -np.degrees(expected[:, 4])
    assert_rows(found[nearest(found, expected)], expected)
