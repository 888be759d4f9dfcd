"""HOG detectors and SVMs, as people save them."""

import json
import re

import cv2
import numpy as np
import pytest

import tvm_vision as tv
from tests.images import PORTRAIT, in_order, needs_opencv4
from tests.mutations import mutations
from tvm_vision.cli import main
from tvm_vision.detect.hog import load_hog

SVM = np.random.default_rng(0).normal(0, 0.1, 3781).astype("float32")
PARAMS = tv.HogParams((36, 48), (12, 24), (6, 12), (6, 6), 7, False, signed_gradient=True, win_sigma=3.5, nlevels=9)
OWN_SVM = SVM[: PARAMS.descriptor_size + 1]


def saved_by_opencv(path, svm=OWN_SVM):
    hog = cv2.HOGDescriptor((36, 48), (12, 24), (6, 12), (6, 6), 7, 1, 3.5, 0, 0.2, False, 9, True)
    hog.setSVMDetector(svm)
    hog.save(str(path))
    return path.with_name(path.name.removesuffix("?base64"))


@needs_opencv4
@pytest.mark.parametrize("ending", ["", ".gz", "?base64"])
@pytest.mark.parametrize("name", ["hog.yml", "hog.xml", "hog.json"])
def test_every_form_that_opencv_writes(tmp_path, name, ending):
    np.testing.assert_equal(load_hog(saved_by_opencv(tmp_path / (name + ending))), (OWN_SVM, PARAMS))


@needs_opencv4
def test_json_with_comments_as_opencv_allows(tmp_path):
    path = saved_by_opencv(tmp_path / "hog.json?base64")
    path.write_text("// people\n" + path.read_text().replace('"nbins"', '// of a "cell": 7\n"nbins"'))
    np.testing.assert_equal(load_hog(path), (OWN_SVM, PARAMS))


@needs_opencv4
@pytest.mark.parametrize("form", ["as saved", "no bias", "few fields"])
def test_the_boxes_are_opencvs(tmp_path, capsys, form):
    path = saved_by_opencv(tmp_path / "hog.yml", OWN_SVM[:-1] if form == "no bias" else OWN_SVM)
    if form == "few fields":
        path.write_text(re.sub(r" +(winSigma|signedGradient|gammaCorrection|derivAperture).*\n", "", path.read_text()))
    hog, image = cv2.HOGDescriptor(str(path)), np.array(PORTRAIT)[..., ::-1].copy()
    (expected,) = in_order(hog.detectMultiScale(image)[0])
    assert len(expected)
    np.testing.assert_equal(in_order(tv.hog_detect(image, *load_hog(path))[0]), (expected,))
    PORTRAIT.save(tmp_path / "portrait.png")
    assert main(["detect", str(tmp_path / "portrait.png"), "--people", "--svm", str(path), "--json"]) == 0
    boxes = sorted(found["box"] for found in json.loads(capsys.readouterr().out)["detections"])
    assert boxes == [[x, y, x + w, y + h] for x, y, w, h in expected.tolist()]


WEIGHTS = {
    "column.npy": lambda path: np.save(path, SVM[:, None].astype(">f8")),
    "header.txt": lambda path: np.savetxt(path, SVM, header="3780 poids, pour l'été\n1 bias", footer="end 2"),
    "header.txt.gz": lambda path: np.savetxt(path, SVM, header="weights"),
    "bare header.csv": lambda path: np.savetxt(path, SVM, header="weights for 64 x 128", comments=""),
    "row.csv": lambda path: np.savetxt(path, SVM[None], delimiter=";", encoding="utf-8-sig"),
    "quoted.csv": lambda path: np.savetxt(path, SVM, '"%.9g"', newline="\r\n", encoding="utf-16"),
    "list.json": lambda path: path.write_text(json.dumps(SVM.tolist(), indent=1)),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_bare_weights(tmp_path, name):
    WEIGHTS[name](tmp_path / name)
    np.testing.assert_equal(load_hog(tmp_path / name), (SVM, tv.HogParams()))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: np.savez(file, SVM), "a zip archive, such as np.savez writes"),
        (lambda file: np.save(file, {"svm": SVM}), "not an array of real numbers"),
        (lambda file: np.save(file, SVM * 1j), "not an array of real numbers"),
        (lambda file: np.save(file, SVM[1:]), "expected 3781 finite numbers, got 3780 of 3780"),
        (lambda file: np.savetxt(file, [np.nan, 1e39, *SVM[2:]]), "got 3779 of 3781"),
        (lambda file: file.write(b"1\n2\nthree\n"), "line 3: .*'three'"),
        (lambda file: file.write(b"0,5\n" * 3781), "decimal point"),
        (lambda file: file.write(b"%YAML:1.0\nopencv_ml_svm:\n  format: 3"), "got <opencv_ml_svm> with no <winSize>"),
        (lambda file: file.write(b"%YAML:1.0\nhog:\n  winSize: [ 64,"), "not valid YAML"),
        (lambda file: file.write(b"---\n" + b"[" * 100), "nested deeper than the limit"),
    ],
)
def test_a_bad_file_gets_its_cause_named(tmp_path, write, cause):
    with open(tmp_path / "svm.npy", "wb") as file:
        write(file)
    with pytest.raises(ValueError, match=rf"svm\.npy: .*{cause}"):
        load_hog(tmp_path / "svm.npy")


@needs_opencv4
@pytest.mark.parametrize("name", ["hog.yml", "hog.xml", "hog.json"])
def test_a_damaged_file_is_read_or_named(tmp_path, rng, name):
    hog, errors = cv2.HOGDescriptor((8, 8), (8, 8), (8, 8), (8, 8), 4), []
    hog.setSVMDetector(SVM[:5])
    hog.save(str(path := tmp_path / name))
    for data in mutations(path.read_text(), rng, 600):
        path.write_bytes(data)
        try:
            svm, params = load_hog(path)
            assert len(svm) == params.descriptor_size + 1
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 300
    assert all(error.startswith(f"{path}: ") for error in errors)
