"""The flags of `tvm-vision detect --model`, and the examples in docs/models.md."""

# ruff: noqa: F811  (A fixture is imported.)

import argparse

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests.commands import detect  # noqa: F401
from tests.examples import example
from tests.yolo_models import BOX, ColorFinder, R, constant_model, export, final, planted
from tvm_vision.cli import detectors, model_flags
from tvm_vision.families import FAMILIES


@pytest.fixture
def found(detect, tmp_path):
    """A field of each detection in an image with a red square, or the last line of the error."""
    pixels = np.zeros((64, 64, 3), "uint8")
    pixels[:32, 32:, 0] = 255
    Image.fromarray(pixels).save(tmp_path / "red.png")

    def run(model, *flags, field="class"):
        status, lines, errors = detect(tmp_path / "red.png", "--model", model, "--target", "cpu", *flags)
        return errors[-1] if status else [detection[field] for detection in lines[0]["detections"]]

    return run


def test_nms_flags(found, tmp_path):
    model = constant_model(tmp_path / "m.onnx", planted((*R, 0.4, 0.8), (32, 30, 20, 20, 0.7, 0)).mT)
    assert found(model) == [1, 0]
    assert found(model, "--multi-label", "--iou", 0.9) == [1, 0, 0]
    assert found(model, "--class-agnostic") == found(model, "--max-output", 1) == [1]
    assert "--max-output: expected a number of at least 1" in found(model, "--max-output", 0)
    assert "its input is fixed at 64 x 64" in found(model, "--input-size", 32, 32)
    model = constant_model(tmp_path / "m.onnx", final((*BOX, 0.8, 1), count=300))
    assert "--class-agnostic would have no effect" in found(model, "--class-agnostic")


def test_preprocessing_flags(found, tmp_path):
    model = export(ColorFinder("v8"), tmp_path / "m.onnx", (64, 64), is_dynamic=True)
    size = "--input-size", 128, 64
    assert found(model, *size, field="box") == [[32, 0, 64, 32]]
    assert found(model, *size, "--channel-order", "bgr") == [1]
    assert found(model, *size, "--scale", "1/510", field="score") == [0.5]
    assert found(
        model, *size, "--letterbox", "stretch", "--antialias", "--mean", "0.2,0,0", "--std", 2, field="score"
    ) == [*(0.4, pytest.approx(0.4, abs=0.01))]
    assert "mean: expected one number, or one for each of 3" in found(model, *size, "--mean", "1,2")


def test_a_gpu_that_onnxruntime_cannot_use(detect, tmp_path, monkeypatch):
    monkeypatch.setattr(detectors, "choose_device", lambda target: (True, "CUDA"))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    Image.new("RGB", (64, 64)).save(tmp_path / "blank.png")
    arguments = tmp_path / "blank.png", "--model", constant_model(tmp_path / "m.onnx", planted((*R, 0.9)).mT)
    status, (line,), (warning,) = detect(*arguments)
    assert (status, len(line["detections"])) == (0, 1)
    assert "using the CPU" in warning
    assert "install tvm-vision[onnx-gpu]" in warning
    assert detect(*arguments, "--target", "cuda")[0] == 1


def test_every_flag_needs_a_model_and_the_help_has_every_family():
    model_flags.declare(parser := argparse.ArgumentParser())
    assert set(vars(parser.parse_args([]))) == set(model_flags.ALL)
    assert all(family in "".join(parser.format_help().split()) for family in FAMILIES)


@pytest.mark.parametrize("heading", ["Detector", "OnnxDetector"])
def test_the_manuals_examples(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(ColorFinder("yolox"), "yolox_nano.onnx", (416, 416))
    exec(example("models.md", heading), {})
