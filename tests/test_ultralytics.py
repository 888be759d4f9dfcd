"""Ultralytics' own predictions, from a Python of its own that ULTRALYTICS_PYTHON names. Nothing of them is kept."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tvm_vision.selfcheck.samples import random_image

MODELS = ["yolov8n", "yolov10n", "yolo26n"]
MODELS += [f"{family}-{task}" for family in ("yolo11n", "yolo26n") for task in ("seg", "pose", "obb")]
SIZE, IMAGE = (160, 160), (400, 300)
OPTIONS = {"image_wh": IMAGE, "score_threshold": 1e-7, "max_output": 40}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not (python := os.environ.get("ULTRALYTICS_PYTHON")):
        pytest.skip("set ULTRALYTICS_PYTHON to a Python that has Ultralytics")
    folder = tmp_path_factory.mktemp("ultralytics")
    np.save(folder / "image.npy", random_image(np.random.default_rng(0), *IMAGE, 3))
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    command = [python, "-I", Path(__file__).with_name("ultralytics_oracle.py"), folder, *MODELS]
    subprocess.run(command, cwd=folder, env=os.environ | offline, check=True)
    return folder


def table(found):
    return np.column_stack([found.boxes[0], found.scores[0], found.classes[0]])[: found.count[0]]


def nearest(found, expected):
    return np.abs(expected[:, None] - found).sum(-1).argmin(1)


def assert_rows(found, expected):
    assert len(found) == len(expected) > 10
    np.testing.assert_allclose(found[:, :-2], expected[:, :-2], atol=1e-2)
    np.testing.assert_allclose(found[:, -2:], expected[:, -2:], rtol=1e-6)


def test_input(either, folder):
    found = either.letterbox(np.load(folder / "image.npy")[None], SIZE)
    assert np.abs(found - np.load(folder / "yolov8n.npz")["input"]).max() < 1.01 / 255


def test_boxes(either, folder):
    theirs = np.load(folder / "yolov8n.npz")
    found = either.yolov8_detect(theirs["a"], SIZE, iou_threshold=0.7, multi_label=False, **OPTIONS)
    assert_rows(table(found), theirs["boxes"])


@pytest.mark.parametrize("model", ["yolov10n", "yolo26n"])
def test_boxes_without_nms(either, folder, model):
    theirs = np.load(folder / f"{model}.npz")
    assert_rows(table(either.yolov10_detect(theirs["a"], SIZE, **OPTIONS)), theirs["boxes"])


@pytest.mark.parametrize("family", ["yolo11n", "yolo26n"])
def test_masks(either, folder, family):
    theirs = np.load(folder / f"{family}-seg.npz")
    options = {"iou_threshold": 0.7, "nms_free": family == "yolo26n", **OPTIONS}
    found = either.yolov8_segment(theirs["a"], theirs["b"], SIZE, **options)
    # They drop a detection whose mask is empty, and near the border of the image they do not look past it.
    rows, masks = nearest(table(found), theirs["boxes"]), theirs["masks"] > 0
    assert_rows(table(found)[rows], theirs["boxes"])
    assert not np.delete(found.masks[0], rows, 0)[:, 5:-5].any()
    assert (found.masks[0, rows] != masks)[:, 5:-5].sum() < 1e-4 * masks.sum()


@pytest.mark.parametrize("family", ["yolo11n", "yolo26n"])
def test_poses(either, folder, family):
    theirs = np.load(folder / f"{family}-pose.npz")
    found = either.yolov8_pose(theirs["a"], SIZE, iou_threshold=0.7, nms_free=family == "yolo26n", **OPTIONS)
    assert_rows(table(found), theirs["boxes"])
    np.testing.assert_allclose(found.keypoints[0, : found.count[0]], theirs["keypoints"], atol=1e-2)


@pytest.mark.parametrize("family", ["yolo11n", "yolo26n"])
def test_rotated_boxes(either, folder, family):
    """Their suppression is approximate, so each box that they keep is looked up among all of ours."""
    theirs = np.load(folder / f"{family}-obb.npz")
    options = OPTIONS | {"iou_threshold": 1, "max_output": 600, "nms_free": family == "yolo26n"}
    found, expected = table(either.yolov8_obb(theirs["a"], SIZE, **options)), theirs["obb"]
    expected[:, 4] = -np.degrees(expected[:, 4])
    assert_rows(found[nearest(found, expected)], expected)
