"""`tvm-vision compile --onnx`, and running what it writes."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import c
from tests.commands import contents
from tests.disks import full_disk
from tests.examples import example
from tests.sessions import (
    CPU,
    CUDA,
    HAS_CUDA_PROVIDER,
    NMS,
    detections,
    onnxruntime,
    parse,
    run,
    save_with_external_data,
    stock,
)
from tvm_vision.cli import main
from tvm_vision.onnx import serving
from tvm_vision.onnx.serving import LIBRARY_NAME, MODEL_NAME
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import scores

ROOT = Path(__file__).parents[1]


def compile_onnx(model, folder, *targets):
    return main(["compile", "--onnx", str(model), *(f"--target={t}" for t in targets or ["cpu"]), "-o", str(folder)])


def served(folder, provider=CPU):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / LIBRARY_NAME))
    return onnxruntime.InferenceSession(folder / MODEL_NAME, options, [provider])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A result for the CPU, beside the model that it came from. Tests leave it as it is."""
    parent = tmp_path_factory.mktemp("serving")
    onnx.save(parse(NMS), parent / "original.onnx")
    assert compile_onnx(parent / "original.onnx", parent / "served") == 0
    return parent / "served"


@pytest.fixture
def without_compiling(folder, monkeypatch):
    """Every model gets the library that runs NonMaxSuppression on the CPU."""

    def build(library, targets, size, work):
        shutil.copy(folder / LIBRARY_NAME, work)
        yield from ()

    monkeypatch.setattr(serving, "_build", build)


def example_output(folder, program, *arguments):
    """The C example is linked with the onnxruntime that its wheel holds, and gets only the two files."""
    libraries = Path(onnxruntime.__file__).with_name("capi")
    (library,) = libraries.glob("libonnxruntime.so.*")
    program.with_name("libonnxruntime.so.1").symlink_to(library)
    for provider in libraries.glob("libonnxruntime_providers_*.so"):
        program.with_name(provider.name).symlink_to(provider)
    source, flags = ROOT / "examples/onnxruntime/serve.c", (f"-I{ROOT}/tests/c", f"-Wl,-rpath,{program.parent}")
    subprocess.run(["gcc", "-std=c99", *c.STRICT, source, *flags, library, "-o", program], check=True)
    command = [program, folder / MODEL_NAME, folder / LIBRARY_NAME, *arguments]
    return subprocess.check_output(command, text=True, cwd="/")


def test_the_c_example_runs_it(folder, tmp_path):
    assert set(contents(folder)) == {MODEL_NAME, LIBRARY_NAME}
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert example_output(moved, tmp_path / "serve") == "kept box 1\nkept box 2\n"
    assert not any(name in (folder / LIBRARY_NAME).read_bytes() for name in (b"libpython", b"libtvm_ffi"))


@pytest.mark.skipif(not HAS_CUDA_PROVIDER, reason="needs onnxruntime-gpu and a GPU")
def test_it_runs_on_the_gpu(folder, tmp_path, rng, monkeypatch):
    assert compile_onnx(folder.with_name("original.onnx"), tmp_path / "served", "cuda:compute_75") == 0
    onnxruntime.preload_dlls()
    case = detections(rng, 2, 3, 500)
    assert_same(run(served(tmp_path / "served", CUDA), *case), run(stock(parse(NMS)), *case))
    mapped = Path("/proc/self/maps").read_text().split()
    folders = {os.path.dirname(name) for name in mapped if "/libcu" in name and "/nvidia/" in name}
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(folders), prepend=":")
    assert example_output(tmp_path / "served", tmp_path / "serve", "cuda") == "kept box 1\nkept box 2\n"


def test_external_data_is_copied_and_a_second_result_replaces_the_first(without_compiling, rng, tmp_path):
    case = detections(rng, 1, 2, 400)
    for name in ("a", "b"):
        model = save_with_external_data(tmp_path / name / "model.onnx", scores(rng, 400))
        expected = run(stock(model), *case)
        assert compile_onnx(model, tmp_path / "served") == 0
        shutil.rmtree(model.parent)
        assert_same(run(served(tmp_path / "served"), *case), expected)
        assert len(contents(tmp_path / "served")) == 3


def test_a_model_with_nothing_to_replace(tmp_path, capsys):
    onnx.save(parse("negate (float[N] x) => (float[N] y) { y = Neg(x) }"), tmp_path / "plain.onnx")
    assert compile_onnx(tmp_path / "plain.onnx", tmp_path / "served") == 0
    assert "no node" in capsys.readouterr().out
    assert run(served(tmp_path / "served"), np.float32([2]))[0].tolist() == [-2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--target=cuda:sm_90"], ["onnx_topk_0", "RoiAlign"]),
        (["--target=cuda:sm_90", "--replace-roi-align"], ["onnx_topk_0", "onnx_roi_align_1"]),
        (["--target=cuda:sm_90", "--target=cpu", "--replace-roi-align"], ["TopK", "RoiAlign"]),
    ],
)
def test_what_is_replaced_depends_on_the_targets(without_compiling, tmp_path, flags, expected):
    text = """both (float[B, C, H, W] x, int64[1] k, float[K, 4] rois, int64[K] images) => (float[] y) {
        v, i = TopK(x, k)
        y = RoiAlign(v, rois, images)
    }"""
    onnx.save(parse(text), tmp_path / "both.onnx")
    assert main(["compile", "--onnx", str(tmp_path / "both.onnx"), *flags, "-o", str(tmp_path)]) == 0
    nodes = onnx.load(tmp_path / MODEL_NAME).graph.node
    assert [node.op_type for node in nodes if node.op_type != "Constant"] == expected


def test_the_input_and_other_files_are_never_replaced(folder, without_compiling, tmp_path, capsys):
    original = folder.with_name("original.onnx")
    for name in ("input", "model", "library", "link"):
        (tmp_path / name).mkdir()
    shutil.copy(original, tmp_path / "input" / MODEL_NAME)
    shutil.copy(original, tmp_path / "model" / MODEL_NAME)
    (tmp_path / "library" / LIBRARY_NAME).write_bytes(b"\x7fELF of another program")
    (tmp_path / "link" / MODEL_NAME).symlink_to(original)
    cases = [
        (tmp_path / "input" / MODEL_NAME, tmp_path / "input", "would be replaced by its own result"),
        (original, tmp_path / "link", "would be replaced by its own result"),
        (original, tmp_path / "model", "model.onnx is not a result of `tvm-vision compile --onnx`"),
        (original, tmp_path / "library", "onnxruntime.so is not a result of `tvm-vision compile --onnx`"),
        (folder / MODEL_NAME, folder, "give it the original model"),
        (tmp_path / "library" / LIBRARY_NAME, folder, "expected an ONNX model"),
    ]
    for model, output, message in cases:
        before = contents(output)
        assert compile_onnx(model, output) == 1
        assert message in capsys.readouterr().err
        assert contents(output) == before


def test_external_data_outside_the_models_folder_is_refused(tmp_path, rng, capsys):
    path = save_with_external_data(tmp_path / "a" / "model.onnx", scores(rng, 400))
    path.with_name("weights.bin").rename(tmp_path / "weights.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[-1].external_data[0].value = "../weights.bin"
    path.write_bytes(model.SerializeToString())
    assert compile_onnx(path, tmp_path / "served") == 1
    assert "its external data '../weights.bin' lies outside its folder" in capsys.readouterr().err
    assert not (tmp_path / "served").exists()


def test_a_full_disk_keeps_the_earlier_result(folder, without_compiling, tmp_path, rng):
    output = shutil.copytree(folder, tmp_path / "served")
    model = save_with_external_data(tmp_path / "a" / "model.onnx", scores(rng, 1 << 20))
    with full_disk(2 << 20):
        assert compile_onnx(model, output) == 1
    assert contents(output) == contents(folder)


def test_the_manuals_examples(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder.with_name("original.onnx"), "model.onnx")
    shutil.copytree(folder, "served")
    for heading in ("A session", "Serving without Python"):
        exec(example("onnx.md", heading), names := {})
        assert run(names["session"], np.float32([[[0, 0, 9, 9]]]), np.float32([[[1]]]))[0].tolist() == [[0, 0, 0]]
