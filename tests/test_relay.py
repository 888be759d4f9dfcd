"""Relay cannot share a process with TVM 0.27, so its tests run in the environment that `.ci/relay-env` makes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.backends import HAS_GPU, map_arrays, to_numpy, to_torch
from tests.examples import example
from tvm_vision.api.call import call
from tvm_vision.cli import main
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.compare import assert_same

ROOT = Path(__file__).parents[1]
OPERATORS = (
    *(
        "argsort",
        "sort",
        "topk",
        "nms",
        "soft_nms",
        "region",
        "detr_detect",
        "relay_nms",
        "relay_valid_counts",
        "relay_multibox",
    ),
    *("all_class_nms", "tensorflow=all_class_nms:per_image=true", "letterbox:antialias=true,normalized=true"),
)
"""Beside those that the example compiles."""
TVM_PATHS = "TVM_HOME", "TVM_LIBRARY_PATH"

needs_relay = pytest.mark.skipif("RELAY_PYTHON" not in os.environ, reason="set RELAY_PYTHON: see .ci/relay-env")


def in_relay(folder, *arguments):
    """Runs the Python that has Relay, and returns what it printed."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TOPHUB_LOCATION": "NONE"}
    environment["TORCH_FOLDER"] = str(Path(torch.__file__).parents[1])  # Lent to Relay's PyTorch front end.
    command = os.environ["RELAY_PYTHON"], *arguments
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_relay
def test_under_relay(tmp_path):
    """The steps share compiled operators. As separate tests, each pytest worker would compile them again."""
    check_the_example(tmp_path)
    assert not main(["compile", *OPERATORS, "--target", "cpu", "-o", str(tmp_path / "ops")])
    gpus = "--target", "cuda:sm_80", "--target", "cuda:sm_90"
    assert not main(["compile", "grey", *gpus, "-o", str(tmp_path / "gpus")])
    check_the_cases(tmp_path)
    check_the_manuals_graph_from_python_and_from_cpp(tmp_path)
    check_the_benchmark(tmp_path)


def check_the_example(folder):
    """One of the cases checks its detections."""
    compiler = Path(sys.executable).with_name("tvm-vision")
    script = ROOT / "examples/relay/faster_rcnn.py"
    report = in_relay(folder, script, "cpu", "cuda:sm_90", "--compiler", compiler, "-o", ".")
    assert "cpu, graph executor: 100 detections" in report
    library = (folder / "cuda-sm_90.so").read_bytes()
    assert b"-arch sm_90" in library  # Relay's own kernels
    assert all(f"tvm_vision.{name}_".encode() in library for name in ("proposal", "roi_align", "rcnn_detect"))


def check_the_cases(folder):
    cases = ROOT / "tests/relay"
    options = "-q", f"--confcutdir={cases}", "-p", "no:cacheprovider"
    report = in_relay(folder, "-m", "pytest", *options, *sorted(cases.glob("*_cases.py")))
    assert " passed" in report
    assert "skipped" not in report


def check_the_benchmark(folder):
    command = ROOT / "scripts/benchmark_relay.py", "--target", "llvm", "-k", "topk 100 of"
    in_relay(folder, *command, "build", "ops")
    assert re.search(r"\| topk 100 of 32x24000 \|.*x \| equal \|", in_relay(folder, *command, "run", "ops"))


def check_the_manuals_graph_from_python_and_from_cpp(folder):
    ending = "\nexecutor.get_output(0).numpy().tofile('expected.bin'); print(tvm.__path__[0])"
    home = in_relay(folder, "-c", example("relay.md", "Building a graph") + ending).strip()
    (folder / "examples").symlink_to(ROOT / "examples")
    (commands,) = re.findall(r"```sh\n(g\+\+.*?)```", (ROOT / "docs/relay.md").read_text(), re.DOTALL)
    subprocess.run(["sh", "-ec", commands], cwd=folder, env=os.environ | dict.fromkeys(TVM_PATHS, home), check=True)
    assert (folder / "output0.bin").read_bytes() == (folder / "expected.bin").read_bytes()

    done = subprocess.run(["./run_graph", "lost", "./graph.so", "cpu"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, "lost/libtvm_vision.so" in done.stderr) == (1, True)


def test_the_tables_are_the_same_on_cuda(rng, emulate):
    """`tests/relay` compares those for the CPU with Relay's own."""
    data = np.concatenate([rng.integers(-2, 9, (2, 300, 2)), rng.integers(0, 12, (2, 300, 4))], -1, dtype="float32")
    table = data, np.int32([300, 170]), np.int32([rng.permutation(300)] * 2)
    calls = [("relay_valid_counts", data, np.float32([3]), 1, 0)]
    for limit, iou, id_index, top_k in [(-1, 0.25, 0, 300), (20, 0.5, -1, 200), (0, 0.5, 0, 300), (5, 0, 0, 9)]:
        calls.append(("relay_nms", *table, np.int32([limit]), np.float32([iou]), 2, 1, id_index, top_k, 300))
    ssd = (
        rng.random((2, 4, 300), "float32").round(1),
        rng.normal(size=(2, 1200)).astype("float32"),
        data[:1, :, 2:] / 12,
    )
    calls += [("relay_multibox", *ssd, 0.7, 0.1, 0.1, 0.2, 0.2, clip, not clip) for clip in (True, False)]

    def results(calls):
        return tuple(tuple(call(place_of(arguments[1], "data"), *arguments)) for arguments in calls)

    expected = results(calls)
    if not HAS_GPU:
        emulate("shuffled")
    found = map_arrays(to_numpy, results(map_arrays(to_torch, calls))) if HAS_GPU else results(calls)
    assert_same(found[:-2], expected[:-2])
    assert_same(found[-2:], expected[-2:], 1e-5)  # Each target has its own `exp`.


def test_without_relay_the_import_says_what_to_use():
    with pytest.raises(ImportError, match=r"needs a TVM that has Relay"):
        import tvm_vision.relay  # noqa: F401
