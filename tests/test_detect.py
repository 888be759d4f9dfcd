"""`tvm-vision detect`, on images as people have them."""

import json
import sys

import cv2
import numpy as np
import pycocotools.mask
import pytest
from PIL import Image

from tests.images import PORTRAIT, needs_opencv4
from tests.yolo_models import ColorFinder, R, constant_model, export, model_for, planted
from tvm_vision.cli import detectors, images
from tvm_vision.cli.images import read_image

pytest_plugins = ["tests.commands"]


@pytest.fixture
def portrait(tmp_path):
    PORTRAIT.save(tmp_path / "portrait.png")
    return tmp_path / "portrait.png"


@needs_opencv4
def test_faces_are_opencvs(detect, portrait):
    cascade = cv2.CascadeClassifier(cv2.data.haarcascades + "haarcascade_frontalface_default.xml")
    ((x, y, w, h),), (neighbors,) = cascade.detectMultiScale2(cv2.imread(portrait))
    face = {"box": [x, y, x + w, y + h], "score": neighbors, "label": "face"}
    assert detect(portrait, "--faces") == (0, [{"image": str(portrait), "detections": [face]}], [])
    assert detect(portrait, "--faces", "--threshold", neighbors)[1][0]["detections"] == []


@needs_opencv4
def test_bad_files_are_named_and_the_rest_go_on(detect, portrait, tmp_path, monkeypatch):
    PORTRAIT.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:3000])
    (tmp_path / "empty\n.png").touch()
    (tmp_path / "._portrait.png").touch()
    PORTRAIT.resize((500, 500)).save(tmp_path / "huge.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 100_000)
    status, (line,), errors = detect(tmp_path, tmp_path / "missing.png", "--faces")
    assert (status, line["image"]) == (1, str(portrait))
    causes = (
        "cut.jpg: image file is truncated",
        r"empty\n.png: not an image",
        "huge.png: larger",
        "missing.png: No such",
    )
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))


def test_a_failure_while_detecting_is_named_and_the_rest_go_on(detect, portrait, tmp_path, monkeypatch):
    def small_device(image):
        if len(image) > PORTRAIT.height:
            raise RuntimeError("out of memory\non the device")
        return []

    PORTRAIT.resize((500, 500)).save(tmp_path / "large.png")
    monkeypatch.setattr(detectors, "choose_detector", lambda *_: detectors.Detector(small_device, []))
    line = rf"tvm-vision: {tmp_path}/large.png: out of memory\non the device"
    assert detect(tmp_path, "--faces") == (1, [{"image": str(portrait), "detections": []}], [line])


@needs_opencv4
def test_drawn_images_replace_no_other_and_are_no_input_to_later_runs(detect, portrait, tmp_path):
    (tmp_path / "more").mkdir()
    PORTRAIT.save(namesake := tmp_path / "more" / "portrait.png")
    for _ in range(3):
        status, lines, _ = detect(tmp_path, "--faces", "-o", tmp_path)
        assert (status, [line["image"] for line in lines]) == (0, [str(namesake), str(portrait)])
    drawn = {path.name for path in tmp_path.rglob("*.png") if not np.array_equal(read_image(path), PORTRAIT)}
    assert drawn == {"portrait.detections.png", "portrait.detections-2.png"}


@needs_opencv4
def test_a_drawn_image_replaces_no_input(detect, portrait, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "portrait.detections.png").hardlink_to(portrait)
    assert detect(portrait, "--faces", "-o", tmp_path / "out")[0] == 0
    assert np.array_equal(read_image(portrait), PORTRAIT)


@needs_opencv4
def test_people_are_opencvs(detect, outside_data):
    path, hog = outside_data / "images" / "street600_bgr.png", cv2.HOGDescriptor()
    hog.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())
    expected = [[x, y, x + w, y + h] for x, y, w, h in hog.detectMultiScale(cv2.imread(path))[0].tolist()]
    assert sorted(found["box"] for found in detect(path, "--people")[1][0]["detections"]) == sorted(expected) != []


@pytest.mark.parametrize("flag", ["--faces", "--people"])
def test_a_missing_extra_is_one_line(detect, portrait, monkeypatch, flag):
    monkeypatch.setitem(sys.modules, "cv2", None)
    status, lines, (error,) = detect(portrait, flag)
    assert (status, lines) == (1, [])
    assert "pip install" in error


@pytest.fixture
def colors(tmp_path):
    return export(ColorFinder("v8"), tmp_path / "model.onnx", (192, 128), names="['red', 'bleu foncé']")


@pytest.fixture
def gray(tmp_path):
    Image.new("RGB", (64, 64), "gray").save(tmp_path / "000042.png")
    return tmp_path / "000042.png"


def test_a_model(detect, colors, tmp_path):
    image = np.zeros((128, 384, 3), "uint8")
    image[:64, 64:128, 2] = 255
    Image.fromarray(image).save(tmp_path / "blue.png")
    _, (line,), _ = detect(tmp_path / "blue.png", "--model", colors, "-o", tmp_path)
    blue = {"box": [64, 0, 128, 64], "score": pytest.approx(1, 1e-3), "label": "bleu foncé", "class": 1}
    assert line["detections"] == [blue]
    assert (tmp_path / "blue.detections.png").exists()


def test_every_object_is_reported_unless_a_limit_is_given(detect, gray, tmp_path):
    rows = [(16 * x + 8, 16 * y + 8, 8, 8, 0.9, 0) for x in range(20) for y in range(20)]
    output = planted(*rows, count=2100).mT
    model = constant_model(tmp_path / "m.onnx", output, input_wh=(320, 320), names="['a', 'b']")
    assert len(detect(gray, "--model", model)[1][0]["detections"]) == 400
    assert len(detect(gray, "--model", model, "--max-output", 350)[1][0]["detections"]) == 350


def test_the_flags_of_a_model(detect, gray, tmp_path):
    model = constant_model(tmp_path / "m.onnx", planted((*R, 0.4, 0.8), (32, 30, 20, 20, 0, 0.7), (9, 9, 9, 9, 0.5, 0)))
    (names := tmp_path / "names.txt").write_text("cat\ndog\n")

    def labels(*flags):
        status, lines, errors = detect(gray, "--model", model, *flags)
        return errors[-1] if status else [found["label"] for found in lines[0]["detections"]]

    assert labels("--family", "yolov8") == ["1", "0"]
    assert labels("--names", names, "--iou", 0.9) == ["dog", "dog", "cat"]
    assert labels("--names", names, "--classes", "cat") == labels("--names", names, "--classes", 0) == ["cat"]
    assert "--iou: expected a number from 0 to 1" in labels("--iou", 45)
    assert "family: expected one of" in labels("--family", "v8")
    names.write_text("cat\ndog\nbird")
    assert "has 2 classes, but 3 names" in labels("--names", names, "--family", "yolov8")
    assert detect(gray, "--faces", "--iou", 0)[2] == ["tvm-vision: --iou goes with --model"]


@pytest.mark.parametrize(
    ("task", "flags", "marked", "plain"),
    [
        ("segment", [], (25, 32), (35, 32)),
        ("pose", ["--keypoints", 2, 3], (25, 25), (35, 36)),
        ("obb", ["--task", "obb"], (25, 40), (12, 35)),
    ],
)
def test_each_task_is_printed_and_drawn(detect, gray, tmp_path, task, flags, marked, plain):
    model, results = model_for(task, tmp_path / "m.onnx"), tmp_path / "results.json"
    if flags:
        status, _, (error,) = detect(gray, "--model", model)
        assert (status, "--task" in error) == (1, True)
    _, (line,), _ = detect(gray, "--model", model, *flags, "-o", tmp_path, "--coco", results)
    (found,), (result,) = line["detections"], json.loads(results.read_text())
    assert (result["image_id"], result["category_id"], result["score"]) == (42, 1, 0.8)
    assert result["bbox"] == ([25, 10, 10, 40] if task == "obb" else [20, 20, 20, 20])
    if task == "segment":
        mask = pycocotools.mask.decode(found["mask"])
        assert (mask[21:39, 21:31].all(), mask[:, 33:].any(), result["segmentation"]) == (True, False, found["mask"])
    elif task == "pose":
        assert (found["keypoints"], result["keypoints"]) == ([[25, 22, 0.9], [35, 38, 0.1]], [25, 22, 0.9, 35, 38, 0.1])
    else:
        assert found["rotated_box"] == result["rotated_box"] == [30, 30, 40, 10, 90]
    drawn = Image.open(tmp_path / "000042.detections.png")
    assert drawn.getpixel(marked) != drawn.getpixel(plain) == (128, 128, 128)


def test_coco_ids(detect, gray, tmp_path):
    output, results = planted((*R, *np.eye(80)[11])).mT, tmp_path / "results.json"
    model = constant_model(tmp_path / "m.onnx", output, names=str(["person", *map(str, range(1, 79)), "toothbrush"]))
    categories = [{"id": 200 - i, "name": f"thing {i}"} for i in range(80)]
    data_set = {"images": [{"id": 7, "file_name": f"val/{gray.name}"}], "categories": categories}
    (annotations := tmp_path / "instances.json").write_text(json.dumps(data_set))

    def ids(*arguments):
        status, _, errors = detect(*arguments, "--model", model, "--coco", results)
        return errors[-1] if status else [(r["image_id"], r["category_id"]) for r in json.loads(results.read_text())]

    assert ids(gray) == [(42, 13)]
    assert ids(gray, "--annotations", annotations) == [(7, 132)]
    assert "expected COCO annotations" in ids(gray, "--annotations", gray)
    assert "left as it is" in detect(gray, "--model", model, "--coco", annotations)[2][-1]
    assert json.loads(annotations.read_text()) == data_set
