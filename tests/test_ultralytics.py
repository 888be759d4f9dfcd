"""Importing Ultralytics patches PyTorch and Pillow, so the comparisons with it run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif("ULTRALYTICS_PATH" not in os.environ, reason="set ULTRALYTICS_PATH: see .ci/ultralytics-env")
def test_beside_ultralytics():
    """By hand: `python -m pytest tests/with_ultralytics/*_cases.py`."""
    cases = sorted(ROOT.glob("tests/with_ultralytics/*_cases.py"))
    command = [sys.executable, "-m", "pytest", "-q", *cases]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def test_ultralytics_is_imported_only_for_its_models():
    from tvm_vision.pytorch import accelerate

    with pytest.raises(TypeError, match="model"):
        accelerate(object())
    assert "ultralytics" not in sys.modules
