"""The examples in docs/cascades.md. Each one asserts its own result."""

import runpy

import pytest

from tests.examples import example
from tests.pictures import needs_opencv4


@pytest.mark.parametrize("heading", [pytest.param("Detecting", marks=needs_opencv4), "Training", "Operators"])
def test_example(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = example("cascades.md", heading)
    assert "assert " in code
    (tmp_path / "example.py").write_text(code)
    runpy.run_path("example.py")
