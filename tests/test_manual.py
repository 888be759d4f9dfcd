"""The manual's examples, each of which asserts its own result, and its links."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tvm_vision as tv
from scripts import reference
from tests.examples import example
from tests.images import needs_opencv4

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("../README.md", "Use"),
        ("operators.md", "Suppression"),
        ("yolo.md", "From a frame to boxes"),
        ("yolo.md", "Raw heads"),
        ("yolo.md", "Masks, poses and rotated boxes"),
        ("rois.md", "Pooling boxes"),
        ("rois.md", "Feature pyramids"),
        ("rois.md", "Pasting masks"),
        ("detectors.md", "A whole model"),
        ("detectors.md", "Operators"),
        ("migrating.md", "torchvision"),
        pytest.param("migrating.md", "OpenCV", marks=needs_opencv4),
        pytest.param("hog.md", "Detecting", marks=needs_opencv4),
        ("hog.md", "Training a detector"),
        pytest.param("cascades.md", "Detecting", marks=needs_opencv4),
        ("cascades.md", "Batches of frames"),
        ("cascades.md", "Training"),
        ("cascades.md", "Operators"),
    ],
)
def test_example(page, heading, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = example(page, heading)
    assert "assert " in code
    exec(code, {})


def test_an_operator_is_five_new_files(tmp_path):
    shutil.copytree(ROOT / "tvm_vision", tmp_path / "tvm_vision")
    (tmp_path / "schedules").symlink_to("tvm_vision/schedules")
    _, *parts = re.split(r"^# (\S+\.py)\n", example("architecture.md", "Adding an operator"), flags=re.MULTILINE)
    for name, code in zip(parts[::2], parts[1::2], strict=True):
        with open(tmp_path / name, "x") as file:
            file.write(code)
    program = """
import sys; sys.modules["torch"] = None  # TVM imports it otherwise, which takes seconds.
import tvm_vision.relax
from tvm_vision.cli import main
from tvm_vision.compiler.lower import lower
from tvm_vision.compiler.variant import Variant
from tvm_vision.schedules.cuda import CudaSchedule

assert "box_area" in tvm_vision.relax.__all__
tuned = Variant("box_area", settings={"AreasConfig": {"threads": 512}})
assert "512" in lower(tuned, CudaSchedule("sm_90")).function.script()
main(["check", "box_area", "--target", "cpu"])
"""
    assert len(parts) == 10
    assert "1 of 1 operators agree" in subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_and_the_stub_are_current():
    stale = [path.name for path, text in reference.files().items() if path.read_text() != text]
    assert stale == [], "run python scripts/reference.py"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("idxs: ", "", "batched_nms does not explain idxs"), ("idxs:", "idxs, labels:", "labels, which is not an")],
)
def test_a_docstring_has_to_match_the_arguments(monkeypatch, old, new, message):
    monkeypatch.setattr(tv.batched_nms, "__doc__", tv.batched_nms.__doc__.replace(old, new))
    with pytest.raises(ValueError, match=message):
        reference.reference()
