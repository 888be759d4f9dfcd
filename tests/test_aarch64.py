"""Folders cross-compiled for a Jetson, run under qemu."""

import io
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvm_vision as tv
from tests.c import STRICT
from tvm_vision.api import call
from tvm_vision.cli import main
from tvm_vision.compiler.tools import BuildError, find_compiler
from tvm_vision.runtime import ManifestError, elf
from tvm_vision.runtime.manifest import Manifest
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.run import problem
from tvm_vision.selfcheck.samples import SAMPLES

TESTS = Path(__file__).parent
GCC, QEMU = "aarch64-linux-gnu-gcc", ("qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu")

pytestmark = pytest.mark.skipif(
    elf.THIS_HOST != "x86_64" or not all(map(shutil.which, ("aarch64-linux-gnu-g++", QEMU[0]))),
    reason="needs x86-64, with Debian's g++-aarch64-linux-gnu and qemu-user",
)


def cross_compile(folder, *words):
    assert main(["compile", *words, "--host", "aarch64", "-o", str(folder)]) == 0
    flags = f"-I{folder}", folder / "libtvm_vision.so", f"-Wl,-rpath,{folder}"
    subprocess.run([GCC, *STRICT, TESTS / "c/run_entry.c", *flags, "-o", folder.with_name("run_entry")], check=True)
    return folder


@pytest.fixture(scope="module")
def jetson(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jetson") / "operators"
    return cross_compile(folder, "grey", "--target", "cuda:sm_87", "--target", "cpu")


def run_entry(folder, name, values, device=-1, options=()):
    data = b"".join(
        struct.pack(f"{v.ndim + 1}q", *v.shape, v.nbytes) + v.tobytes() if hasattr(v, "shape") else struct.pack("d", v)
        for v in values
    )
    return subprocess.check_output([*QEMU, *options, folder.with_name("run_entry"), name, str(device)], input=data)


class QemuRunner:
    """Takes the place of a public function's module."""

    def __init__(self, folder, entries, variant):
        self.folder = folder
        self.name = variant.operator
        self.signature = entries[self.name].signature
        assert entries[self.name].serves(variant.operator, variant.options)

    def run(self, arguments):
        results = [np.zeros(*kind) for kind in self.signature.plan(arguments).results]
        output = io.BytesIO(run_entry(self.folder, self.name, [*arguments, *results]))
        for result in results:
            output.readinto(result.ravel().view("uint8"))
        return results

    def run_counted(self, arguments):
        *results, count = self.run(arguments)
        return [*results, int(count[0])]

    def run_trimmed(self, arguments):
        *results, count = self.run_counted(arguments)
        return results[0][0, :count] if len(results) == 1 else [result[0, :count] for result in results]


def test_every_operator_equals_the_reference(tmp_path, monkeypatch):
    """And the C example runs. It is one test so that the folder is compiled once."""
    names = [name for name in SAMPLES if name in tv.api.OPERATORS]
    folder = cross_compile(tmp_path / "operators", *names, "--target", "cpu")
    entries, host = Manifest.read(folder).entries, place_of(np.empty(0), "x")
    monkeypatch.setattr(host, "runners", {})
    monkeypatch.setattr(call, "_Tuned", lambda place, variant: QemuRunner(folder, entries, variant))
    assert {name: problem(host, name, SAMPLES[name]) for name in names} == dict.fromkeys(names)
    assert len(host.runners) == len(names) > 30

    options = f"-DOPERATORS={folder}", "-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_C_COMPILER={GCC}"
    subprocess.run(["cmake", "-S", TESTS.parent / "examples/c", "-B", tmp_path / "build", *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    assert subprocess.check_output([*QEMU, tmp_path / "build/suppress"], text=True) == "kept box 1\nkept box 2\n"


def test_an_orin_is_given_its_kernel(jetson, tmp_path):
    subprocess.run([GCC, "-shared", "-fPIC", TESTS / "c/driver.c", "-o", tmp_path / "libcuda.so.1"], check=True)
    values = np.full((1, 1, 3), 9, "uint8"), np.zeros((1, 1), "uint8")
    orin = "-E", f"LD_LIBRARY_PATH={tmp_path}", "-E", "STAND_IN_GPU=87 163 13.0"
    assert run_entry(jetson, "grey", values, 0, orin) == f"{jetson}/cuda-sm_87/grey.so on stream 0\n\0".encode()
    assert run_entry(jetson, "grey", values) == b"\x09"


def test_all_its_libraries_are_for_aarch64(jetson):
    assert Manifest.read(jetson).host == "aarch64"
    assert [elf.host_of(path.read_bytes()) for path in jetson.rglob("*.so*")] == ["aarch64"] * 4


def test_another_architecture_is_refused_by_name(jetson, compiled, monkeypatch, capsys):
    with pytest.raises(ManifestError, match="was compiled for aarch64, and this machine is x86_64"):
        tv.load(jetson)
    assert main(["compile", "nms", "--target", "cpu", "-o", str(jetson)]) == 1
    assert "was compiled for aarch64, not x86_64" in capsys.readouterr().err
    assert main(["compile", "nms", "--target", "cpu", "--host", "aarch64", "-o", str(compiled)]) == 1
    assert "was compiled for x86_64, not aarch64" in capsys.readouterr().err
    monkeypatch.setenv("TVM_VISION_PRECOMPILED", str(jetson))
    monkeypatch.setattr(place_of(np.empty(0), "x"), "runners", {})
    with pytest.raises(ManifestError, match=r"TVM_VISION_PRECOMPILED: .* was compiled for aarch64"):
        tv.argsort(np.float32([1, 2]))


@pytest.mark.parametrize(
    ("words", "compiler", "message"),
    [
        (["--target=cpu:native", "--host=aarch64"], "g++", "cpu:native is this machine's"),
        (["--target=cpu:skylake", "--host=aarch64"], "g++", "no processor called 'skylake' for aarch64"),
        (["--target=cuda:sm_87"], "aarch64-linux-gnu-g++", "CXX builds for aarch64, and not for x86_64"),
    ],
)
def test_mixed_up_requests_write_nothing(tmp_path, monkeypatch, capsys, words, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    assert main(["compile", "grey", *words, "-o", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_cross_compiler_is_chosen_or_named(monkeypatch):
    cross = shutil.which("aarch64-linux-gnu-g++")
    monkeypatch.setenv("CXX", f"{cross} -mcpu=cortex-a76")
    assert find_compiler("aarch64") == [cross, "-mcpu=cortex-a76"]
    monkeypatch.setenv("CXX", shutil.which("g++"))
    assert find_compiler("aarch64") == [cross]
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BuildError, match=r"install g\+\+-aarch64-linux-gnu"):
        find_compiler("aarch64")
