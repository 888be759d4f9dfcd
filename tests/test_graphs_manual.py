"""The examples in docs/graphs.md. Each one asserts its own result."""

import runpy

import pytest
import torch._inductor.config

from tests.examples import example


@pytest.mark.parametrize(
    "heading", ["PyTorch", "Exporting to ONNX", "Importing ONNX", "Relax", "Replacing Relax's operators"]
)
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_example(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = example("graphs.md", heading)
    assert "assert " in code
    (tmp_path / "example.py").write_text(code)
    runpy.run_path("example.py")
