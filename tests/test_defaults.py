"""Default arguments give right answers, or an error that asks."""

import cv2
import numpy as np
import pytest
import torch
import tvm

import tvm_vision as tv
from tvm_vision.selfcheck.samples import SAMPLES


def test_unletterbox_undoes_letterbox(either):
    boxes = either.unletterbox(np.float32([[[200, 260, 400, 380]]]), (640, 640), (6000, 4000))
    assert boxes[0, 0].tolist() == [1875, 1443.75, 3750, 2568.75]


def test_yolox_detect_asks_how_the_image_was_letterboxed(either):
    output = np.float32([[[320, 320, 100, 50, 1, 0.9]]])
    with pytest.raises(TypeError, match="letterbox"):
        either.yolox_detect(output, (640, 640), strides=None, image_wh=(1920, 1080))
    found = either.yolox_detect(output, (640, 640), strides=None, image_wh=(1920, 1080), letterbox="ultralytics")
    assert found.boxes[0, 0].tolist() == [810, 465, 1110, 615]


def test_a_box_has_one_label(either):
    box = [320, 320, 100, 50]
    for found in (
        either.yolov8_detect(np.float32([*box, 0.5, 0.9])[None, :, None], (640, 640)),
        either.yolox_detect(np.float32([[[*box, 1, 0.5, 0.9]]]), (640, 640), strides=None),
    ):
        assert found.trimmed()[0].classes.tolist() == [1]


@pytest.mark.parametrize(
    ("operator", "shape", "input_wh", "options"),
    [
        ("yolov8_detect", (1, 8400, 84), (640, 640), {}),
        ("yolov8_detect", (1, 25200, 85), (640, 640), {}),
        ("yolov8_detect", (2, 5040, 5), (640, 384), {}),
        ("yolov8_detect", (1, 34000, 84), (1280, 1280), {}),
        ("yolov8_detect", (1, 300, 6), (640, 640), {}),
        ("yolov8_pose", (1, 8400, 56), (640, 640), {}),
        ("yolov8_obb", (1, 21504, 20), (1024, 1024), {}),
        ("yolov10_detect", (1, 84, 8400), (640, 640), {}),
        ("yolov10_detect", (1, 25200, 85), (640, 640), {}),
        ("yolox_detect", (1, 84, 8400), (640, 640), {"strides": None}),
    ],
)
def test_another_model_s_layout_is_refused(operator, shape, input_wh, options):
    with pytest.raises(ValueError, match=r"output: .* for an input of \d+ x \d+"):
        getattr(tv, operator)(np.zeros(shape, "float32"), input_wh, **options)


@pytest.mark.parametrize(("shape", "side"), [((1, 84, 10), 64), ((1, 1207, 525), 160), ((1, 525, 525), 160)])
def test_many_classes_and_few_boxes_are_no_other_layout(shape, side):
    assert tv.yolov8_detect(np.zeros(shape, "float32"), (side, side)).count.tolist() == [0]
    with pytest.raises(ValueError, match="other axis"):  # Now the compiled module is the one that refuses.
        tv.yolov8_detect(np.zeros((1, 8400, 84), "float32"), (640, 640))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_integral_of_a_color_image_is_opencv_s(either, rng, channels):
    images = rng.integers(256, size=(2, 37, 70, channels), dtype="uint8")
    sums, _, tilted = (table.reshape(38, 71, channels) for table in cv2.integral3(images[1]))
    np.testing.assert_array_equal(either.integral_image(images, channels_last=True)[1], sums)
    np.testing.assert_array_equal(either.integral_image(images[1], tilted=True, channels_last=True), tilted)


@pytest.mark.parametrize("shape", [(5, 6, 3), (2, 5, 6, 4)])
def test_an_axis_that_may_be_colors_is_asked_about(either, shape):
    x = np.ones(shape, "uint8")
    with pytest.raises(ValueError, match="channels_last"):
        either.integral_image(x)
    assert (either.integral_image(x, channels_last=False)[..., -1, -1] == shape[-2] * shape[-1]).all()


@pytest.mark.parametrize(
    "operator", ["multiclass_nms", "yolov8_segment", "yolov8_pose", "hog_detect_batch", "cascade_detect_batch"]
)
def test_trimmed_rows(rng, operator):
    arguments, options, _ = SAMPLES[operator](rng)
    found = getattr(tv, operator)(*arguments, **options)
    images = found.trimmed()
    assert [image.count for image in images] == found.count.tolist()
    for b, image in enumerate(images):
        for name in set(found._fields) - {"count"}:
            np.testing.assert_array_equal(getattr(image, name), getattr(found, name)[b, : image.count], strict=True)


@pytest.mark.parametrize("library", [np.asarray, torch.as_tensor, tvm.runtime.tensor])
def test_trimmed_proposals(library):
    rois = np.arange(30, dtype="float32").reshape(6, 5)
    first, second = tv.Proposals(*map(library, (rois, rois[:, 0].copy(), np.int32([3, 1])))).trimmed()
    assert (first.scores.tolist(), second.rois.tolist(), second.count) == ([0, 5, 10], [rois[3].tolist()], 1)


def test_a_frame_with_too_many_hits_is_not_trimmed_to_nothing():
    with pytest.raises(ValueError, match="frame 1 has 900 hits"):
        tv.CascadeBoxes(np.zeros((2, 3, 4)), np.zeros((2, 3)), np.int32([1, -900])).trimmed()
