"""`tvm-vision detect`, on pictures as people have them."""

import json
import sys

import cv2
import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image

from tests.pictures import needs_opencv4
from tests.yolo_models import ColourFinder, export
from tvm_vision.cli import main, pictures
from tvm_vision.cli.pictures import find_pictures, read_picture

PORTRAIT = Image.fromarray(skimage.data.astronaut()[20:220, 120:360])
GREY = np.array(PORTRAIT.convert("L"))


def sideways(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PORTRAIT.rotate(90, expand=True).save(path, quality=98, exif=exif)


SAVERS = {
    "Café au lait.JPG": sideways,
    "cmyk.jpeg": lambda path: PORTRAIT.convert("CMYK").save(path, quality=98),
    "palette.gif": PORTRAIT.quantize().save,
    "alpha.PNG": PORTRAIT.convert("RGBA").save,
    "grey with alpha.png": PORTRAIT.convert("LA").save,
    "16-bit.png": Image.fromarray(GREY.astype("uint16") * 257).save,
    "16-bit.pgm": Image.fromarray(GREY.astype("uint16") * 257).save,
    "16-bit colour.tiff": lambda path: cv2.imwrite(path, np.array(PORTRAIT, "uint16")[..., ::-1] * 257),
    "lossless.webp": lambda path: PORTRAIT.save(path, lossless=True),
}


@pytest.fixture
def detect(capsys):
    def run(*arguments):
        status = main(["detect", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err.splitlines()

    return run


@pytest.fixture
def portrait(tmp_path):
    PORTRAIT.save(tmp_path / "portrait.png")
    return tmp_path / "portrait.png"


@pytest.mark.parametrize("name", SAVERS)
def test_a_picture_reads_as_it_looks(tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert find_pictures([tmp_path]) == [tmp_path / name]
    assert np.abs(read_picture(tmp_path / name, "L") - GREY.astype(int)).mean() < 2.5


def test_transparent_parts_are_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert (read_picture(tmp_path / "clear.png") == 255).all()


@needs_opencv4
def test_faces_are_opencvs(detect, portrait):
    cascade = cv2.CascadeClassifier(cv2.data.haarcascades + "haarcascade_frontalface_default.xml")
    ((x, y, w, h),), (neighbours,) = cascade.detectMultiScale2(cv2.imread(portrait))
    face = {"box": [x, y, x + w, y + h], "score": neighbours, "label": "face"}
    assert detect(portrait, "--faces") == (0, [{"image": str(portrait), "detections": [face]}], [])
    assert detect(portrait, "--faces", "--threshold", neighbours)[1][0]["detections"] == []


@needs_opencv4
def test_bad_files_are_named_and_the_rest_go_on(detect, portrait, tmp_path, monkeypatch):
    PORTRAIT.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:3000])
    (tmp_path / "empty\n.png").touch()
    (tmp_path / "._portrait.png").touch()
    PORTRAIT.resize((500, 500)).save(tmp_path / "huge.png")
    monkeypatch.setattr(pictures, "MAX_PIXELS", 100_000)
    status, (line,), errors = detect(tmp_path, tmp_path / "missing.png", "--faces")
    assert (status, line["image"]) == (1, str(portrait))
    causes = (
        "cut.jpg: image file is truncated",
        r"empty\n.png: not a picture",
        "huge.png: larger",
        "missing.png: No such",
    )
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))


@needs_opencv4
def test_drawn_pictures_replace_no_input_and_no_other_result(portrait, tmp_path, capsys):
    (tmp_path / "more").mkdir()
    inputs = [portrait, tmp_path / "portrait.detections.png", tmp_path / "more" / "portrait.png"]
    for path in inputs:
        PORTRAIT.save(path)
    assert main(["detect", str(tmp_path), "--faces", "-o", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count(" face ") == 3
    is_plain = {path: np.array_equal(read_picture(path), PORTRAIT) for path in find_pictures([tmp_path])}
    assert len(is_plain) == 6
    assert {path for path in is_plain if is_plain[path]} == set(inputs)


@needs_opencv4
def test_people_are_opencvs(detect, outside_data):
    path, hog = outside_data / "images" / "street600_bgr.png", cv2.HOGDescriptor()
    hog.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())
    expected = [[x, y, x + w, y + h] for x, y, w, h in hog.detectMultiScale(cv2.imread(path))[0].tolist()]
    assert sorted(found["box"] for found in detect(path, "--people")[1][0]["detections"]) == sorted(expected) != []


def test_an_svm_of_ones_own(detect, portrait, tmp_path, rng):
    svm = np.append(rng.normal(0, 0.01, 3780), 0.5)
    np.save(tmp_path / "svm.npy", svm)
    (tmp_path / "svm.csv").write_text(",\r\n".join(map(str, svm)), "utf-8-sig")
    first, second = (detect(portrait, "--people", "--svm", tmp_path / name) for name in ("svm.npy", "svm.csv"))
    assert first == second
    assert first[1][0]["detections"]
    (tmp_path / "short.txt").write_text("1 2 3")
    assert "expected 3781 finite numbers" in detect(portrait, "--people", "--svm", tmp_path / "short.txt")[2][0]


@pytest.mark.parametrize("flag", ["--faces", "--people"])
def test_a_missing_extra_is_one_line(detect, portrait, monkeypatch, flag):
    monkeypatch.setitem(sys.modules, "cv2", None)
    status, lines, (error,) = detect(portrait, flag)
    assert (status, lines) == (1, [])
    assert "pip install" in error


def test_a_model(detect, tmp_path):
    model = export(ColourFinder("v8"), tmp_path / "model.onnx", (192, 128), names="['red', 'bleu foncé']")
    picture = np.zeros((128, 384, 3), "uint8")
    picture[:64, 64:128, 2] = 255
    Image.fromarray(picture).save(tmp_path / "blue.png")
    _, (line,), _ = detect(tmp_path / "blue.png", "--model", model, "-o", tmp_path)
    assert line["detections"] == [{"box": [64, 0, 128, 64], "score": pytest.approx(1, 1e-3), "label": "bleu foncé"}]
    assert (tmp_path / "blue.detections.png").exists()
