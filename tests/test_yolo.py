import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tvm_vision as tv
from tvm_vision.selfcheck.samples import YOLO_ANCHORS, yolo_head, yolov8_output, yolox_output

CV2 = np.load(Path(__file__).with_name("data") / "region_cv2.npz")
CV2_CASES = sorted({key.split("/")[0] for key in CV2})
ANCHORS = np.float32([(0.6, 0.7), (1.9, 2.1), (3.3, 5.5)])
SIZE = (160, 96)
IMAGES = [(640, 480), (333, 500)]


def heads_of(rng, batch=2, classes=6):
    return [yolo_head(rng, batch, 3, classes, 5 * zoom, 3 * zoom) for zoom in (1, 2, 4)]


def table_of(found):
    """One image's detections as rows of x1, y1, x2, y2, score, class."""
    count = found.count[0]
    return np.column_stack([found.boxes[0, :count], found.scores[0, :count], found.classes[0, :count]])


def assert_detections(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found[:, :4], expected[:, :4], atol=1e-3, rtol=0)
    np.testing.assert_allclose(found[:, 4:], expected[:, 4:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", CV2_CASES)
def test_region_and_nms_against_opencv(either, case):
    params = json.loads(str(CV2[f"{case}/params"]))
    rows = either.region(
        CV2[f"{case}/x"].astype("float32"),
        CV2[f"{case}/anchors"],
        activation=params["class_activation"],
        object_threshold=params["object_prob_cutoff"],
        class_threshold=params["class_prob_cutoff"],
        scale_xy=params["scale_x_y"],
    )
    np.testing.assert_allclose(rows, CV2[f"{case}/decoded"], atol=1e-5, rtol=1e-6)
    found = either.multiclass_nms(
        rows[..., :4], rows[..., 5:], params["nms_threshold"], score_threshold=0, max_output=5000, box_format="cxcywh"
    )
    for b, expected in enumerate(CV2[f"{case}/scores_after_nms"]):
        kept = zip(found.indices[b, : found.count[b]], found.classes[b], strict=False)
        assert sorted(kept) == list(zip(*expected.nonzero(), strict=True))


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_region_shapes(on, rng, layout, activation):
    for classes, width, height in [(0, 3, 2), (1, 33, 1), (27, 5, 13), (80, 7, 3), (92, 4, 2), (400, 3, 3), (3, 0, 4)]:
        x = yolo_head(rng, 2, 3, classes, width, height)
        x = x if layout == "NCHW" else x.transpose(0, 2, 3, 1)
        options = {"object_threshold": 0.1, "class_threshold": 0.01, "scale_xy": 1.1}
        on.check("region", x, ANCHORS, layout=layout, activation=activation, tolerance=1e-5, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), (ml_dtypes.bfloat16, 8e-3), ("float64", 1e-7)])
def test_region_types(once, rng, dtype, tolerance):
    x = yolo_head(rng, 2, 3, 20, 9, 7).astype(dtype)
    once.check("region", x, ANCHORS.tolist(), activation="softmax", tolerance=tolerance)


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_region_with_extreme_logits(once, rng, activation):
    x = rng.choice(np.float32([-1e4, -90, 0, 90, 1e4]), (1, 3, 9, 4, 4))
    x[:, :, 2:4] = 0
    once.check("region", x.reshape(1, 27, 4, 4), ANCHORS, activation=activation, tolerance=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"scale_xy": [1.05, 1.1, 1.2], "score_threshold": 0.05, "clip": False},
        {"image_wh": IMAGES, "max_output": 17},
        {"image_wh": (1280, 720), "decode": "v5", "score_mode": "class", "score_threshold": 0.6},
        {"activation": "softmax", "class_agnostic": True},
        {"score_mode": "objectness"},
    ],
    ids=str,
)
def test_yolo_detect(once, rng, options):
    found = once.check("yolo_detect", heads_of(rng), YOLO_ANCHORS, SIZE, tolerance=1e-5, **options)
    assert found.count.all()


def test_heads_that_differ_in_anchors(on, rng):
    heads = [yolo_head(rng, 3, 2, 19, 7, 5), yolo_head(rng, 3, 5, 19, 2, 3)]
    anchors = [rng.uniform(10, 90, (count, 2)).round() for count in (2, 5)]
    on.check("yolo_detect", heads, anchors, SIZE, score_threshold=None, max_output=2000, tolerance=1e-5)


def test_activated_heads(once, rng):
    head = yolo_head(rng, 1, 3, 4, 5, 3).reshape(3, 9, 15)
    activated = np.where(np.isin(np.arange(9), (2, 3))[:, None], head, 1 / (1 + np.exp(-head))).reshape(1, 27, 3, 5)
    found = once.check("yolo_detect", [activated], YOLO_ANCHORS[2:], SIZE, activated=True, tolerance=1e-5)
    expected = tv.reference.yolo_detect([head.reshape(1, 27, 3, 5)], YOLO_ANCHORS[2:], SIZE)
    assert_detections(table_of(found), table_of(expected))


def test_each_image_of_a_batch_is_as_it_is_alone(once, rng):
    heads = heads_of(rng)
    together = once.yolo_detect(heads, YOLO_ANCHORS, SIZE, image_wh=IMAGES)
    alone = once.yolo_detect([head[1:] for head in heads], YOLO_ANCHORS, SIZE, image_wh=IMAGES[1])
    for first, second in zip(together, alone, strict=True):
        np.testing.assert_array_equal(first[1:], second)


@pytest.mark.parametrize(("batch", "max_output"), [(0, 5), (2, 0)])
def test_nothing_to_detect(once, rng, batch, max_output):
    assert not once.check("yolo_detect", heads_of(rng, batch), YOLO_ANCHORS, SIZE, max_output=max_output).count.any()


@pytest.mark.parametrize("image", ["dog", "street600"])
def test_real_heads_give_darknets_detections(either, outside_data, image):
    data = np.load(outside_data / "yolo_fastest.npz")
    heads, size = [data[f"{image}/head{stride}"] for stride in (32, 16)], data[f"{image}/image_wh"]
    found = either.yolo_detect(heads, data["anchors_px"], (320, 320), image_wh=size, score_threshold=0.1, clip=False)
    center, extent, rest = np.split(data[f"{image}/dets_darknet"], [2, 4], 1)
    assert_detections(table_of(found), np.hstack([center - extent / 2, center + extent / 2, rest]))


def test_real_yolox_output(either, outside_data):
    data = np.load(outside_data / "yolox_nano.npz")
    found = either.yolox_detect(
        data["head"], (416, 416), image_wh=data["image_wh"], letterbox="top_left", score_threshold=0.1, clip=False
    )
    assert_detections(table_of(found), data["dets_per_class_ort"])


def test_yolox(once, rng):
    once.check("yolox_detect", yolox_output(rng, 2, 20 * 12 + 10 * 6 + 5 * 3, 20), (155, 90), tolerance=1e-5)
    decoded = yolox_output(rng, 2, 100, 3) * np.float32([160, 96, 30, 30, 1, 1, 1, 1])
    once.check(
        "yolox_detect",
        decoded,
        SIZE,
        strides=None,
        image_wh=IMAGES,
        letterbox="ultralytics",
        class_agnostic=True,
        tolerance=1e-5,
    )


def test_yolov8(once, rng):
    once.check("yolov8_detect", yolov8_output(rng, 2, 315, 20), SIZE, image_wh=IMAGES, tolerance=1e-5)


@pytest.mark.parametrize(
    ("letterbox", "expected"),
    [
        # 300 x 200 fills the width of 100 x 100, and is then 66.67 high.
        ("darknet", [30, 23 * 200 / 66, 150, 63 * 200 / 66]),
        ("ultralytics", [30, 72, 150, 192]),
        ("top_left", [30, 120, 150, 200]),
        ("stretch", [30, 80, 150, 160]),
    ],
)
def test_unletterbox(once, rng, letterbox, expected):
    boxes = np.float32([[[10, 40, 50, 80], [0, 0, 0, 0]]])
    found = once.unletterbox(boxes, (100, 100), (300, 200), letterbox=letterbox)
    np.testing.assert_allclose(found, [[expected, [0, 0, 0, 0]]], rtol=1e-6)
    boxes, sizes = rng.uniform(-20, 200, (40, 7, 4)).astype("float32"), rng.integers(20, 2000, (40, 2))
    boxes[:, -1] = 0
    for clip in (False, True):
        once.check("unletterbox", boxes, SIZE, sizes, clip=clip, letterbox=letterbox, tolerance=1e-5)


def test_one_label_for_a_box_and_suppression_within_it(once):
    boxes = np.float32([[[0, 0, 10, 10], [1, 0, 11, 10], [0, 1, 10, 11], [50, 50, 60, 60]]])
    scores = np.float32([[[0.9, 0.8], [0.6, 0.7], [0.5, 0.5], [np.nan, 0.3]]])
    found = once.check("multiclass_nms", boxes, scores, 0.5, max_output=4, multi_label=False)
    assert (found.indices.tolist(), found.classes.tolist()) == ([[0, 1, 3, -1]], [[0, 1, 1, -1]])


@pytest.mark.parametrize("multi_label", [True, False])
def test_chosen_classes_among_the_first_channels(once, rng, multi_label):
    for count, classes in [(45, [44, 0, 7, 7, 99]), (3, np.int64([1])), (50, []), (0, [0])]:
        output = yolov8_output(rng, 2, 150, 50).round(1)
        options = {"num_classes": count, "multi_label": multi_label, "classes": list(classes)}
        found = once.check("yolov8_detect", output, SIZE, **options)
        assert set(found.classes.ravel()) - {-1} == {c for c in classes if c < count}


def test_classes_apply_after_the_best_is_chosen(either):
    output = np.float32([[[30, 30, 20, 20, 1, 0.8, 0.4, 7], [50, 50, 8, 8, 1, 0.3, 0.6, 7]]])
    found = either.yolox_detect(output, SIZE, strides=None, num_classes=2, multi_label=False, classes=[1])
    assert_detections(table_of(found), np.float32([[46, 46, 54, 54, 0.6, 1]]))


def test_one_label_from_raw_heads(once, rng):
    options = {"num_classes": 4, "multi_label": False, "classes": [0, 3], "activation": "softmax"}
    found = once.check("yolo_detect", heads_of(rng)[2:], YOLO_ANCHORS[2:], SIZE, tolerance=1e-5, **options)
    assert set(found.classes.ravel()) == {-1, 0, 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 7}, "num_classes: expected at most the 6 channels after a box, got 7"),
        ({"num_classes": -1}, "num_classes: expected an integer from 0"),
        *(({"classes": wrong}, "classes: expected") for wrong in (3, "person", ["person"], [0.5], [-1], [[1]], [True])),
    ],
)
def test_wrong_choices_of_classes(rng, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tv.yolov8_detect(yolov8_output(rng, 1, 5, 6), SIZE, **options)


@pytest.mark.parametrize(("scale_xy", "center"), [(None, 40), (1.1, 32.8), (1, 32)])
def test_darknets_new_coords_use_scale_xy(either, scale_xy, center):
    head = np.float32([1, 1, 0.5, 0.5, 1, 1]).reshape(1, 6, 1, 1) * np.float32([[0, 0], [0, 1]])
    options = {"decode": "v5", "activated": True, "scale_xy": scale_xy, "clip": False}
    found = either.yolo_detect([head], [[(10, 10)]], (32, 32), **options)
    np.testing.assert_allclose(found.boxes[0, 0], center + np.float32([-5, -5, 5, 5]), rtol=1e-6)
