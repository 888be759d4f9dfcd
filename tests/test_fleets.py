"""One folder for several kinds of device, and machines whose GPU or driver is too old or too new."""

import ctypes
import functools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import tvm_vision as tv
from tests import c
from tvm_vision.cli import main
from tvm_vision.compiler import nvrtc
from tvm_vision.compiler.build import build
from tvm_vision.compiler.targets import Cuda, parse_targets, target_of
from tvm_vision.compiler.tools import BuildError
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime import driver, fit
from tvm_vision.runtime.fit import Gpu, Needs, capabilities, preference
from tvm_vision.runtime.manifest import Manifest

ON_THE_GPU = SimpleNamespace(gpu=0)
PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "tvm_vision.h"
int main(void) {
  uint8_t image[] = {9, 9, 9}, grey = 0;
  tvm_vision_grey_sizes sizes = {1, 1, 3};
  tvm_vision_status status = tvm_vision_grey_run(atoi(getenv("DEVICE")), sizes, image, &grey, NULL, 0, (void*)7);
  if (status.code || grey) printf("%d %d %s\\n", status.code, grey, status.message);
  return 0;
}
"""
SEVERAL_LAUNCHES = """
#include "tvm_vision.h"
uint8_t image[300 * 300];
int32_t table[301 * 301], scratch[1 << 20];
int main(void) {
  tvm_vision_integral_image_sizes sizes = {1, 300, 300};
  return tvm_vision_integral_image_run(0, sizes, image, table, scratch, sizeof scratch, NULL).code;
}
"""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return c.stand_in_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def plug_in(stand_in, monkeypatch):
    """`plug_in("86 99 13")` is a GPU of sm_86 with 99 KiB of shared memory, and a driver for CUDA 13."""
    monkeypatch.setattr(driver, "_library", lambda: ctypes.CDLL(str(stand_in)))
    return lambda gpu: monkeypatch.setenv("STAND_IN_GPU", gpu)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """It starts with one target, and gains the others."""
    folder = tmp_path_factory.mktemp("fleet")
    for targets in (["cuda:sm_80"], ["cuda:compute_90", "cpu", "cuda:sm_89", "cuda:sm_120"]):
        assert main(["compile", "grey", *(f"--target={target}" for target in targets), "-o", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def from_c(fleet, stand_in):
    program = c.program(PROGRAM, stand_in.with_name("program"), fleet)
    return lambda gpu, device=0: program(LD_LIBRARY_PATH=str(stand_in.parent), STAND_IN_GPU=gpu, DEVICE=str(device))


@pytest.mark.parametrize(
    ("gpu", "library"),
    [
        ("80 163 13", "grey.so"),
        ("87 163 13.2", "grey.so"),
        ("89 99 13", "cuda-sm_89/grey.so"),
        ("90 227 13", "cuda-compute_90/grey.so"),
        ("121 99 13", "cuda-sm_120/grey.so"),
        ("130 99 14", "cuda-compute_90/grey.so"),
    ],
)
def test_each_gpu_gets_its_library(fleet, plug_in, from_c, gpu, library):
    plug_in(gpu)
    assert tv.load(fleet)["grey"].choose(0).entry.library == library
    assert from_c(gpu) == [f"{fleet / library} on stream 7"]


@pytest.mark.parametrize("gpu", ["75 64 13", "86 99 13", "87 163 13.1", "89 99 12", "130 64 14"])
def test_a_gpu_that_nothing_fits_is_told_what_there_is(fleet, plug_in, from_c, gpu):
    plug_in(gpu)
    with pytest.raises(ValueError, match=rf"grey was not compiled for cuda:0 \(sm_{gpu.split()[0]}, ") as raised:
        tv.load(fleet)["grey"].choose(0)
    assert "cuda:sm_80 (163 KiB, driver 580 or later), cpu:generic, cuda:compute_90 (99 KiB" in str(raised.value)
    assert from_c(gpu) == [f"2 0 {raised.value}"]


def test_the_same_folder_serves_the_cpu(fleet, from_c):
    assert tv.load(fleet)["grey"](np.full((1, 1, 3), 9, "uint8"))[0].tolist() == [[9]]
    assert from_c("80 163 13", device=-1) == ["0 9 "]
    assert from_c("80 163 13", device=1) == ["3 0 the CUDA driver reports: invalid device ordinal (101)"]


def test_each_library_holds_its_own_code(fleet):
    assert b"-arch sm_120" in (fleet / "cuda-sm_120/grey.so").read_bytes()
    assert b"\n.target sm_90\n" in (fleet / "cuda-compute_90/grey.so").read_bytes()


def test_compiling_again_replaces_one_target(fleet, tmp_path):
    folder = shutil.copytree(fleet, tmp_path / "fleet")
    assert main(["compile", "grey", "--target", "cuda:sm_80", "-o", str(folder)]) == 0
    before, after = ([entry.library for entry in Manifest.read(f).builds["grey"]] for f in (fleet, folder))
    assert before == after
    assert "grey" in tv.load(folder)


def test_cuda_means_every_supported_gpu():
    *generations, portable = map(str, parse_targets(["cuda", "cuda:sm_90"]))
    assert capabilities(portable).stop > 200
    for arch in nvrtc.find().architectures():
        assert any(int(arch[3:]) in capabilities(target) for target in generations), arch


@pytest.mark.parametrize(
    ("gpu", "target"),
    [("87 163 13.0", "cuda:sm_87"), ("86 99 13.0", "cuda:sm_86"), ("88 163 13.0", "cuda:sm_86")],
)
def test_cuda_has_the_code_of_a_jetson_orin(plug_in, gpu, target):
    plug_in(gpu)
    fitting = [str(own) for own in parse_targets(["cuda"]) if own.needs().are_met(str(own), Gpu.at(0))]
    assert min(fitting, key=preference) == target


def test_the_oldest_ptx_runs_on_the_oldest_gpu(plug_in):
    plug_in("75 64 13.9")
    assert Cuda("compute_75").needs().are_met("cuda:compute_75", Gpu.at(0))


def test_ptx_needs_a_driver_as_new_as_its_nvrtc(plug_in, stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc.Nvrtc, "minor_version", lambda self: 5)
    assert Cuda("sm_90").needs().cuda_minor == 0
    assert main(["compile", "grey", "--target", "cuda:compute_90", "-o", str(tmp_path)]) == 0
    program = functools.partial(
        c.program(PROGRAM, tmp_path / "program", tmp_path), LD_LIBRARY_PATH=str(stand_in.parent)
    )
    plug_in("90 227 13.0")
    with pytest.raises(ValueError, match=r"for CUDA 13.0\), only for .* a driver for CUDA 13.5 or later") as raised:
        tv.load(tmp_path)["grey"].choose(0)
    assert program(STAND_IN_GPU="90 227 13.0", DEVICE="0") == [f"2 0 {raised.value}"]
    for gpu in ("90 227 13.5", "90 227 14.0"):
        plug_in(gpu)
        assert tv.load(tmp_path)["grey"].choose(0).entry.target == "cuda:compute_90"
        assert program(STAND_IN_GPU=gpu, DEVICE="0") == [f"{tmp_path}/grey.so on stream 7"]


def test_a_launch_is_dependent_only_after_one_of_the_same_call_and_if_its_kernel_waits(stand_in, tmp_path):
    targets = "--target=cuda:compute_80", "--target=cuda:sm_90"
    assert main(["compile", "integral_image", *targets, "-o", str(tmp_path)]) == 0
    program = c.program(SEVERAL_LAUNCHES, tmp_path / "program", tmp_path)
    for gpu, target, waits in [("90 227 13.9", "sm_90", True), ("100 227 13.9", "compute_80", False)]:
        first, *later = program(LD_LIBRARY_PATH=str(stand_in.parent), STAND_IN_GPU=gpu)
        assert first == f"{tmp_path}/cuda-{target}/integral_image.so on stream 0"
        assert set(later) == {first + ", dependent" * waits}
        source = (tmp_path / f"cuda-{target}/integral_image.cu").read_text()
        assert source.count("griddepcontrol.wait") == source.count("\nKERNEL(") * waits


def test_the_version_of_ptx_is_that_of_nvrtc(fleet):
    needs = Manifest.read(fleet).builds["grey"][-1].needs
    assert f"release {needs.cuda}.{needs.cuda_minor},".encode() in (fleet / "cuda-compute_90/grey.so").read_bytes()


def test_a_cpu_without_avx2_is_refused_code_that_needs_it(monkeypatch):
    for level, fits in (("x86-64-v3", True), ("generic", False)):
        monkeypatch.setattr(fit, "cpu_level", lambda: level)
        assert (Needs().are_met("cpu:x86-64-v3", None), Needs().are_met("cpu:generic", None)) == (fits, True)


def test_a_gpu_newer_than_nvrtc_gets_ptx(plug_in, tmp_path):
    plug_in("150 99 15")
    build({"grey": Variant("grey")}, target_of(ON_THE_GPU), tmp_path)
    assert f"\n.target {nvrtc.find().architectures()[-1]}\n".encode() in (tmp_path / "grey.so").read_bytes()
    assert tv.load(tmp_path)["grey"].choose(0).entry.target == "cuda:sm_150"


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ("70 96 13", "the Stand-in GPU has compute capability 7.0, and 7.5 or later is needed"),
        ("86 99 11", "the NVIDIA driver is for CUDA 11, and driver 525 or later is needed"),
    ],
)
def test_a_call_names_the_version_needed(plug_in, gpu, message):
    plug_in(gpu)
    with pytest.raises(driver.DriverError, match=message):
        target_of(ON_THE_GPU)


def test_an_older_driver_takes_the_nvrtc_that_suits_it(plug_in, monkeypatch, tmp_path):
    plug_in("86 99 12")
    installed = [nvrtc.Nvrtc(tmp_path / "libnvrtc.so.13", tmp_path)]
    monkeypatch.setattr(nvrtc, "_installed", lambda: installed)
    with pytest.raises(BuildError, match=r"older than 580.*cuda12"):
        target_of(ON_THE_GPU).needs()
    installed.append(nvrtc.Nvrtc(tmp_path / "libnvrtc.so.12", tmp_path))
    monkeypatch.setattr(nvrtc.Nvrtc, "architectures", lambda self: ["sm_86"])
    assert target_of(ON_THE_GPU).needs().cuda == 12
    assert [parse_targets(["cuda:sm_86"], None, cuda)[0].needs().cuda for cuda in (None, 12)] == [13, 12]


@pytest.mark.parametrize(("gpu", "needed"), [("70 96 13", "7.5 or later"), ("86 99 12", "driver 580 or later")])
@pytest.mark.parametrize("command", ["check", "detect", "train"])
def test_commands_use_the_cpu_unless_cuda_was_asked_for(plug_in, tmp_path, capsys, rng, command, gpu, needed):
    plug_in(gpu)
    for name, count, side in (("with", 20, 8), ("without", 1, 60)):
        (tmp_path / name).mkdir()
        for number in range(count):
            pixels = rng.integers(0, 100, (side, side), "uint8")
            pixels[:, :4] += 150
            Image.fromarray(pixels).save(tmp_path / name / f"{number}.png")
    words = {
        "check": ["argsort"],
        "detect": ["--faces", tmp_path / "without"],
        "train": [tmp_path / "with", tmp_path / "without", "--stages=1", "--max-features=50", "-o", tmp_path / "a.xml"],
    }
    assert main([command, *map(str, words[command])]) == 0
    (line,) = [line for line in "".join(capsys.readouterr()).splitlines() if needed in line]
    assert " on the CPU, because " in line
    assert main([command, *map(str, words[command]), "--target", "cuda"]) == 1
    assert capsys.readouterr().err.endswith(f"{needed} is needed\n")
