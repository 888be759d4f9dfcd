"""`TVM_VISION_PRECOMPILED`: the public functions on a machine with no compiler, no TVM and no writable disk."""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch

import tvm_vision as tv
from tests import c, deployed_program
from tests.backends import HAS_GPU
from tests.mutations import mutations, resavings
from tvm_vision.api import call
from tvm_vision.cli import main
from tvm_vision.compiler import precompiled, recording, settings
from tvm_vision.compiler.logs import Record, append
from tvm_vision.compiler.lower import defaults
from tvm_vision.compiler.tunables import changes
from tvm_vision.compiler.variant import Variant
from tvm_vision.compiler.variant_words import parse_variants
from tvm_vision.ops import DEFINITIONS
from tvm_vision.runtime import ManifestError, driver
from tvm_vision.runtime.libraries import TorchPlace
from tvm_vision.runtime.manifest import Manifest
from tvm_vision.runtime.places import place_of

ROOT = Path(__file__).parents[1]
BARE_MACHINE = {"PATH": "", "CUDA_HOME": "/dev/null", "HOME": "/dev/null", "PYTHONDONTWRITEBYTECODE": "1"}
CALLS = '{"format": 1, "operator": "nms", "options": {"offset": 1}, "elements": 15}\n'


def run_bare(code, folder):
    """In a process with no compiler and no cache. It fails if TVM is imported."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(("LD_", "PYTHONPATH", "CUDA_VIS"))}
    environment = kept | BARE_MACHINE | {"TVM_VISION_PRECOMPILED": str(folder)}
    code = f"import sys\n{code}\nassert 'tvm' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.fixture
def restart(monkeypatch):
    """`restart(NAME=value)` stands for a new process with these variables."""

    def restart(**variables):
        for name in ("TVM_VISION_PRECOMPILED", "TVM_VISION_RECORD"):
            monkeypatch.setenv(name, str(variables.pop(name, "")))
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for host in (np.empty(0), torch.empty(0)):
            monkeypatch.setattr(place_of(host, "x"), "runners", {})
        monkeypatch.setattr(call, "_every_tuned", [])
        settings.forget_logs()

    yield restart
    settings.forget_logs()


@pytest.fixture
def folder(compiled, tmp_path):
    return Path(shutil.copytree(compiled, tmp_path / "a folder"))


def launches(function):
    with call.watched((seen := []).append):
        function()
    return seen


def test_numpy_calls_need_no_compiler_and_import_little(compiled):
    code = """
import numpy as np
import tvm_vision as tv
boxes = np.float32([[0, 0, 10, 10], [1, 0, 11, 10]])
print(tv.nms(boxes, np.float32([0.8, 0.9]), 0.5), tv.topk(np.float16([[1, 3, 2]]), 2).indices)
try:
    tv.nms(boxes, np.float32([1]), 0.5)
except ValueError as error:
    print(error)
try:
    tv.argsort(boxes)
except tv.BuildError as error:
    print(str(error).splitlines()[-1].partition("_")[0])
print(sorted({"tvm_ffi", "torch", "scipy", "PIL", "onnx", "onnxruntime"} & set(sys.modules)))
print("nvrtc" in open("/proc/self/maps").read())
"""
    assert run_bare(code, compiled).splitlines() == [
        "[1] [[1 2]]",
        "scores: expected shape [2], got [1]",
        "tvm-vision compile argsort",
        "[]",
        "False",
    ]


def test_detectors_recorded_on_the_cpu_run_with_no_compiler(folder, restart, tmp_path):
    """On the GPU if there is one. PyTorch is imported after a NumPy call has loaded a module without tvm-ffi."""
    device, family = ("cuda", "mask") if HAS_GPU else ("cpu", "retinanet")
    restart(TVM_VISION_RECORD=tmp_path / "calls.jsonl")
    boxes, labels = deployed_program.run("cpu", family)
    assert (boxes, len(labels) > 5) == ([[48, 24, 80, 40]], True)
    target = f"cuda:{driver.architecture(0)}" if HAS_GPU else "cpu"
    assert main(["compile", "--calls", str(tmp_path / "calls.jsonl"), "--target", target, "-o", str(folder)]) == 0
    code = f"""
import numpy as np
import tvm_vision as tv
boxes, scores = np.float32([[0, 0, 10, 10], [1, 0, 11, 10]]), np.float32([0.8, 0.9])
tv.nms(boxes, scores, 0.5)
import torch
from tests import deployed_program
print(tv.nms(torch.tensor(boxes), torch.tensor(scores), 0.5), *deployed_program.run("{device}", "{family}"))
"""
    assert run_bare(code, folder) == f"tensor([1]) {boxes} {labels}"


def test_a_missing_variant_compiles_where_it_can(compiled, restart):
    restart(TVM_VISION_PRECOMPILED=compiled)
    boxes, scores = np.float32([[0, 0, 1, 1]]), np.float32([1])
    seen = launches(lambda: (tv.nms(boxes, scores, 0.5), tv.argsort(boxes)))
    assert [launch.precompiled for launch in seen] == [compiled, None]


def test_the_error_gives_a_command_that_adds_the_variant(folder, restart, monkeypatch, tmp_path):
    def unletterbox():
        return tv.unletterbox(np.float64([[[1, 2, 3, 4]]]), (10, 10), (20, 20), letterbox="stretch").tolist()

    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        restart(TVM_VISION_PRECOMPILED=folder, XDG_CACHE_HOME=tmp_path / "cache")
        with pytest.raises(tv.BuildError, match=r"lacks this variant of unletterbox.*no-such-compiler") as raised:
            unletterbox()
    program, *words = shlex.split(str(raised.value).splitlines()[-1])
    assert (program, main(words)) == ("tvm-vision", 0)
    restart(TVM_VISION_PRECOMPILED=folder, CXX="no-such-compiler")
    assert unletterbox() == [[[2, 4, 6, 8]]]


@pytest.mark.parametrize("operator", DEFINITIONS)
def test_the_command_line_can_name_any_options(operator):
    variant = Variant(operator, defaults(operator))
    assert parse_variants([variant.word()]) == {operator: variant}


def test_another_versions_modules_are_not_used(folder, restart, tmp_path):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"compiled_by": "', '"compiled_by": "other'))
    restart(TVM_VISION_PRECOMPILED=folder, XDG_CACHE_HOME=tmp_path / "cache", CXX="no-such-compiler")
    with pytest.raises(tv.BuildError, match=r"(?s)from another version of tvm_vision.*compile half_topk=topk:"):
        tv.topk(np.float16([[1, 2]]), 1)


def test_a_wrong_folder_is_named(restart, tmp_path):
    restart(TVM_VISION_PRECOMPILED=tmp_path / "typo")
    with pytest.raises(ManifestError, match=r"TVM_VISION_PRECOMPILED: cannot read .*typo"):
        tv.argsort(np.float32([1, 2]))


def test_each_gpu_takes_its_own_library_or_is_told_the_command(folder, restart, monkeypatch, tmp_path):
    """On a stand-in driver."""
    manifest = Manifest.read(folder)
    for target in ("cuda:compute_90", "cuda:sm_90", "cuda:sm_86"):
        manifest = manifest.with_entry("nms", manifest.entries["nms"]._replace(target=target))
    (folder / "manifest.json").write_bytes(manifest.encode())
    restart(TVM_VISION_PRECOMPILED=folder)
    stand_in = ctypes.CDLL(str(c.stand_in_driver(tmp_path)))
    monkeypatch.setattr(driver, "_library", lambda: stand_in)
    for gpu, targets in [("90", ["cuda:sm_90"]), ("89", ["cuda:sm_86"]), ("120", ["cuda:compute_90"]), ("80", [])]:
        monkeypatch.setenv("STAND_IN_GPU", f"{gpu} 227 12")
        assert [entry.target for entry in precompiled.entries(Variant("nms"), 0)] == targets
    command = r"compile nms=nms --target cuda:sm_90 .* --target cuda:sm_80 --cuda 12 -o '.*a folder'$"
    with pytest.raises(tv.BuildError, match=command), precompiled.advising(Variant("nms"), 0):
        raise tv.BuildError("no NVRTC")


@pytest.mark.parametrize("variable", ["TVM_VISION_PRECOMPILED", "TVM_VISION_RECORD"])
def test_gpus_ask_for_the_variants_that_the_cpu_does(restart, monkeypatch, variable):
    monkeypatch.setattr(driver, "architecture", lambda index: "sm_90")
    restart()
    assert TorchPlace(torch.device("cuda:0")).prefers_scalars
    restart(**{variable: "anything"})
    assert not TorchPlace(torch.device("cuda:0")).prefers_scalars


def test_recorded_calls_are_compiled_with_the_settings_of_their_sizes(restart, monkeypatch, tmp_path):
    def program(sides=(20, 21, 40, 1000)):
        return [int(tv.integral_image(np.ones((side, side), "uint8"))[-1, -1]) for side in sides]

    calls, folder, logs = tmp_path / "calls.jsonl", tmp_path / "operators", tmp_path / "logs"
    restart(TVM_VISION_RECORD=calls)
    assert program() == program() == [400, 441, 1600, 10**6]
    assert [recorded.elements for recorded in recording.read(calls)] == [400, 1600, 10**6]

    kind, field, value = changes(Variant("integral_image"), call.target_of(place_of([], "x")))[0]
    record = Record(operator="integral_image", size="medium", workload="a", config={}, us=9, device="", tvm="")
    for own in (record, attrs.evolve(record, config={kind: {field: value}}, us=1)):
        append(logs / "cpu-generic.jsonl", own)
    restart(TVM_VISION_TUNING_LOGS=logs)
    assert main(["compile", "--calls", str(calls), "--target", "cpu", "-o", str(folder)]) == 0
    assert [entry.sizes for entry in Manifest.read(folder).entries.values()] == [(400, 1600), (10**6,)]

    restart(TVM_VISION_PRECOMPILED=folder, TVM_VISION_TUNING_LOGS=tmp_path / "none", CXX="no-such-compiler")
    seen = launches(lambda: program((5, 300, 400, 2100)))
    assert [launch.variant.settings for launch in seen] == [{}, {}, *[{kind: {field: value}}] * 2]
    assert {launch.precompiled for launch in seen} == {folder}
    assert program() == [400, 441, 1600, 10**6]


def test_recording_keeps_another_programs_file(restart, tmp_path):
    (path := tmp_path / "program.py").write_text("import tvm_vision\n")
    restart(TVM_VISION_RECORD=path)
    with pytest.raises(ValueError, match=r"program\.py is not a file of recorded calls: line 1"):
        tv.argsort(np.float32([[1, 2]]))
    assert path.read_text() == "import tvm_vision\n"


def test_a_file_of_calls_is_read_however_it_was_saved_or_is_refused(tmp_path, rng):
    path, outcomes = tmp_path / "calls.jsonl", set()
    for data in resavings(CALLS):
        path.write_bytes(data)
        assert recording.read(path) == [(Variant("nms", {"offset": 1}), 15)]
    for data in mutations(CALLS, rng, 300):
        path.write_bytes(data)
        try:
            outcomes.add(type(recording.read(path)))
        except ValueError as error:
            outcomes.add(str(path) in str(error))
    assert outcomes == {list, True}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "it has format 2"), ({"operator": "nope"}, "unknown operator"), ({"options": {"a": 1}}, "option")],
)
def test_wrong_calls_compile_nothing(tmp_path, capsys, change, message):
    (path := tmp_path / "calls.jsonl").write_text(json.dumps(json.loads(CALLS) | change))
    assert main(["compile", "--calls", str(path), "--target", "cpu", "-o", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
