"""Fixtures that run `tvm-vision detect`. A test file takes them with `pytest_plugins`.

Its helpers are imported first, so: PYTEST_DONT_REWRITE
"""

import json

import numpy as np
import pytest
from PIL import Image

from tvm_vision.cli import detectors, main
from tvm_vision.cli.detectors import Detection, Detector


def strict_json(text):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def square(path, x=8, size=(64, 48)):
    """Writes a black image with a white square of 16 x 16 at (x, 8)."""
    image = Image.new("RGB", size)
    image.paste("white", (x, 8, x + 16, 24))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def bright_part(image):
    ys, xs = np.nonzero(image.min(axis=2) > 128)
    return [Detection([int(v) for v in (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)], 1, "spot")] if len(xs) else []


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def detect(capsys):
    """Gives the exit status, the lines of JSON, and the lines of standard error."""

    def run(*arguments):
        status = main(["detect", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return status, [strict_json(line) for line in out.splitlines()], err.splitlines()

    return run


@pytest.fixture
def detect_with(detect, monkeypatch):
    """As `detect`, with a Python function for a detector, so that nothing is compiled."""

    def run(*arguments, find=bright_part, names=("spot",)):
        monkeypatch.setattr(detectors, "choose_detector", lambda *_: Detector(find, names))
        return detect(*arguments, "--faces", "--target", "cpu")

    return run
