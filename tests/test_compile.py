"""`tvm-vision compile` and `check`, and the folders that `compile` writes."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

import tvm_vision as tv
from tests.backends import HAS_GPU, needs_gpu, to_torch
from tests.examples import example
from tests.mutations import mutations, resavings
from tvm_vision.cli import main
from tvm_vision.runtime import ManifestError, driver


@pytest.fixture
def folder(compiled, tmp_path):
    return Path(shutil.copytree(compiled, tmp_path / "operators"))


def test_the_manuals_loader_needs_only_tvm_ffi(folder, tmp_path):
    for name in ("tvm_ffi", "numpy", "typing_extensions"):
        origin = Path(importlib.util.find_spec(name).origin)
        for path in origin.parents[origin.name == "__init__.py"].glob(f"*{name}*"):
            (tmp_path / path.name).symlink_to(path)
    code = example("deploying.md", "Loading")
    assert "assert " in code
    subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, env={"PATH": ""}, check=True)


def test_cuda_needs_no_gpu_to_compile(tmp_path):
    arch = driver.architecture(0) if HAS_GPU else "sm_80"
    assert main(["compile", "unletterbox", "--target", f"cuda:{arch}", "-o", str(tmp_path)]) == 0
    assert "__global__" in (tmp_path / "unletterbox.cu").read_text()
    assert f"-arch {arch}".encode() in (tmp_path / "unletterbox.so").read_bytes()
    operator = tv.load(tmp_path)["unletterbox"]
    if HAS_GPU:
        (boxes,) = operator(to_torch(np.float32([[[1, 2, 3, 4]]])), to_torch(np.int32([[20, 20]])), 10, 10, 1)
        assert boxes.tolist() == [[[2, 4, 6, 8]]]


@needs_gpu
def test_tvm_is_not_asked_to_compile_kernels(tmp_path):
    name = "tvm_callback_cuda_compile"
    stock = tvm.get_global_func(name)
    tvm.register_global_func(name, lambda *_: pytest.fail("NVRTC was wanted"), override=True)
    try:
        assert main(["compile", "unletterbox", "--target", "cuda:sm_90", "-o", str(tmp_path)]) == 0
    finally:
        tvm.register_global_func(name, stock, override=True)


def test_compiling_adds_to_a_folder(folder):
    assert main(["compile", "unletterbox", "--target", "cpu", "-o", str(folder)]) == 0
    assert set(tv.load(folder)) == {"nms", "half_topk", "unletterbox"}


@pytest.mark.parametrize(
    ("operator", "target", "message"),
    [
        ("grey", "cpu:x86-64-v3", "would have cpu:generic and cpu:x86-64-v3"),
        ("nms:box_format=xywh", "cuda:sm_90", "has another form of nms, for cpu:generic"),
        ("nms=grey", "cuda:sm_90", "has another form of nms, for cpu:generic"),
        ("libtvm_vision=grey", "cpu", "the folder's own library"),
    ],
)
def test_what_would_clash_leaves_a_folder_alone(folder, capsys, operator, target, message):
    before = (folder / "manifest.json").read_bytes()
    assert main(["compile", operator, "--target", target, "-o", str(folder)]) == 1
    assert message in capsys.readouterr().err
    assert (folder / "manifest.json").read_bytes() == before


@pytest.mark.parametrize(
    ("operator", "target", "message"),
    [
        ("nope", "cpu", "unknown operator 'nope'"),
        ("nms:color=red", "cpu", "nms has no option 'color'"),
        ("nms:box_format=yx", "cpu", "box_format: expected one of xyxy"),
        ("nms", "cuda:sm_70", "expected sm_75 or later"),
        ("nms", "cuda:sm_99", "sm_90, sm_100"),
        ("nms", "tpu", "target: expected"),
        ("nms", "cpu:abacus", "no processor called 'abacus'"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, capsys, operator, target, message):
    assert main(["compile", operator, "--target", target, "-o", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_loaded_operator_checks_its_arguments(compiled):
    topk = tv.load(compiled)["half_topk"]
    assert topk(np.float16([[1, 3, 2]]), k=2, largest=1)[1].tolist() == [[1, 2]]
    with pytest.raises(TypeError, match="x: this module was compiled for float16, got float64"):
        topk(np.zeros((1, 3)), 2, 1)
    with pytest.raises(TypeError, match="expected the arguments x, k, largest"):
        topk(np.float16([[1]]))


def test_a_manifest_saved_another_way_loads_as_usual(folder):
    path, expected = folder / "manifest.json", tv.load(folder)["nms"].signature
    for data in resavings(path.read_text()):
        path.write_bytes(data)
        assert tv.load(folder)["nms"].signature == expected


def test_a_later_format_is_named(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(ManifestError, match="it has format 4, and this release reads formats 1 to 3"):
        tv.load(folder)


def test_a_damaged_manifest_is_refused_or_harmless(folder, rng):
    path, outcomes = folder / "manifest.json", set()
    for data in mutations(path.read_text(), rng, 400):
        path.write_bytes(data)
        try:
            outcomes.add(type(tv.load(folder)))
        except ManifestError:
            outcomes.add(ManifestError)
    assert outcomes == {dict, ManifestError}


def test_check_says_where_it_runs(capsys):
    assert main(["check"]) == 0
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.startswith("Checking on CUDA" if HAS_GPU else "Checking on the CPU, because ")
    assert last.split()[0] == last.split()[2]


def test_compiling_an_unrolled_loop_prints_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [sys.executable, "-m", "tvm_vision.cli", "check", "heatmap_keypoints", "--target", "cpu"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""


def test_check_reports_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(tv.reference, "argsort", lambda x: np.argsort(-x))
    assert main(["check", "argsort"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_missing_compiler_is_explained(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["compile", "argsort", "--target", "cpu", "-o", str(tmp_path)]) == 1
    assert "needs a C++ compiler, and no-such-compiler was not found" in capsys.readouterr().err
