"""A compiled folder, called from C and C++."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvm_vision as tv
from tests import c
from tests.backends import Backend, needs_gpu
from tvm_vision.cli import main
from tvm_vision.compiler import c_library
from tvm_vision.compiler.lower import defaults, interface
from tvm_vision.compiler.variant import Variant
from tvm_vision.ops import DEFINITIONS
from tvm_vision.runtime.manifest import Entry, Manifest

EXAMPLE = Path(__file__).parents[1] / "examples" / "c"
PROGRAM = """
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include "tvm_vision.h"
%s
static void say(tvm_vision_status status) { printf("%%d %%s\\n", status.code, status.message); }
int main(void) { %s return 0; }
"""
NMS = """
float boxes[][4] = {{0, 0, 10, 10}, {1, 0, 11, 10}, {50, 50, 60, 60}}, scores[] = {0.8f, 0.9f, 0.7f};
int64_t indices[3];
int32_t count;
int device = TVM_VISION_CPU;
tvm_vision_nms_sizes sizes = {3, 100};
size_t bytes;
void* scratch = (tvm_vision_nms_scratch_bytes(device, sizes, &bytes), malloc(bytes + 16));
#define RUN(boxes, indices, scratch, bytes) \\
  say(tvm_vision_nms_run(device, sizes, boxes, scores, 0.5f, NAN, indices, &count, scratch, bytes, NULL))
"""


@pytest.fixture
def run(compiled, tmp_path):
    return lambda body, **options: c.program(PROGRAM % ("", body), tmp_path / "program", compiled, **options)()


def example_output(folder, build, *options):
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", build, f"-DOPERATORS={folder}", *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return subprocess.check_output([build / "suppress"], text=True, cwd="/")


def test_the_example_runs_on_the_cpu(compiled, tmp_path):
    assert example_output(compiled, tmp_path) == "kept box 1\nkept box 2\n"


@needs_gpu
@pytest.mark.parametrize("targets", [["cpu", "cuda"], ["cuda:compute_75"]], ids="+".join)
def test_the_example_runs_on_the_gpu(tmp_path, targets):
    assert main(["compile", "nms", *(f"--target={t}" for t in targets), "-o", str(tmp_path / "operators")]) == 0
    assert example_output(tmp_path / "operators", tmp_path / "build", "-DUSE_CUDA=ON") == "kept box 1\nkept box 2\n"


def test_every_operator_has_valid_c_and_cplusplus(tmp_path):
    entries = {name: [Entry(name, defaults(name), "", "", "", interface(Variant(name)), "cpu")] for name in DEFINITIONS}
    c_library.write(Manifest(entries), tmp_path)
    body = "".join(f"say(tvm_vision_{name}_scratch_bytes(-1, {name}, NULL));" for name in DEFINITIONS)
    source = PROGRAM % ("".join(f"tvm_vision_{name}_sizes {name};" for name in DEFINITIONS), body)
    for compiler in (("gcc", "-std=c99", "-xc"), ("g++", "-std=c++11", "-xc++")):
        lines = c.program(source, tmp_path / "program", tmp_path, compiler=compiler)()
        assert lines == ["1 bytes: expected a pointer, got null"] * len(DEFINITIONS)
    assert max(map(len, (tmp_path / "tvm_vision.h").read_text().splitlines())) <= 120


def test_half_precision_from_cplusplus(run):
    body = """
    const uint16_t x[] = {0x3c00, 0x4200, 0x4000};
    uint16_t values[2];
    int64_t indices[2];
    tvm_vision_half_topk_sizes sizes = {1, 3, 2, 1};
    tvm_vision_half_topk_shapes shapes;
    size_t bytes;
    say(tvm_vision_half_topk_result_shapes(sizes, &shapes));
    say(tvm_vision_half_topk_scratch_bytes(TVM_VISION_CPU, sizes, &bytes));
    say(tvm_vision_half_topk_run(TVM_VISION_CPU, sizes, x, values, indices, malloc(bytes), bytes, nullptr));
    printf("%ld %ld, ", shapes.indices[0], shapes.indices[1]);
    printf("%x %x, %ld %ld", values[0], values[1], indices[0], indices[1]);
    """
    assert run(body, compiler=("g++", "-xc++")) == ["0 ", "0 ", "0 ", "1 2, 4200 4000, 1 2"]


def test_wrong_calls_get_a_status_and_a_message(run):
    cases = {
        "RUN(NULL, indices, scratch, bytes);": "1 boxes: expected a pointer, got null",
        "RUN(boxes[0], (int64_t*)4, scratch, bytes);": "1 out_indices: expected a pointer aligned to 8 bytes, got 0x4",
        "RUN(boxes[0], indices, NULL, bytes);": "1 scratch: expected a pointer, got null",
        "RUN(boxes[0], indices, (char*)scratch + 8, bytes);": "1 scratch: expected a pointer aligned to 16 bytes",
        "RUN(boxes[0], indices, scratch, bytes - 1);": "1 scratch: expected at least",
        "say(tvm_vision_nms_result_shapes(sizes, NULL));": "1 shapes: expected a pointer, got null",
        "say(tvm_vision_nms_scratch_bytes(device, sizes, NULL));": "1 bytes: expected a pointer, got null",
        "say(tvm_vision_nms_scratch_bytes(-2, sizes, &bytes));": "1 device: expected TVM_VISION_CPU or 0 to 63, got -2",
        "sizes.n = -1; RUN(boxes[0], indices, scratch, bytes);": "1 n: expected 0 to 2000000000, got -1",
        "sizes.n = 1 << 30; RUN(boxes[0], indices, scratch, bytes);": "1 boxes: expected at most 2,000,000,000",
        "sizes.n = 0; RUN(NULL, NULL, scratch, bytes);": "0 ",
        'printf("%d kept\\n", count);': "0 kept",
        "sizes.max_output = 1L << 31; RUN(boxes[0], indices, scratch, bytes);": "1 max_output: expected at most 2147",
    }
    lines = run(NMS + "\n".join(cases))
    assert [line[: len(start)] for line, start in zip(lines, cases.values(), strict=True)] == list(cases.values())


def test_numbers_out_of_range_are_refused(run, compiled):
    call = "say(tvm_vision_nms_run(device, sizes, boxes[0], scores, %s, NAN, indices, &count, scratch, bytes, NULL));"
    body = call % "NAN" + call % "-0.5f" + "sizes.max_output = -1;" + call % "0.5f"
    body += "tvm_vision_nms_shapes shapes; say(tvm_vision_nms_result_shapes(sizes, &shapes));"
    messages = {
        (np.nan, 100): "iou_threshold: expected a number, got nan",
        (-0.5, 100): "iou_threshold: expected at least 0, got -0.5",
        (0.5, -1): "max_output: expected at least 0, got -1",
    }
    assert run(NMS + body) == [f"1 {message}" for message in (*messages.values(), messages[0.5, -1])]
    for (iou_threshold, max_output), message in messages.items():
        with pytest.raises(ValueError, match=message):
            tv.load(compiled)["nms"](np.zeros((3, 4), "f"), np.zeros(3, "f"), iou_threshold, np.nan, max_output)


def test_only_a_score_threshold_may_be_nan_and_no_iou_threshold_is_negative():
    scalars = [p for name in DEFINITIONS for p in interface(Variant(name)).arguments if p.shape is None]
    assert {p.name for p in scalars if p.range.allows_nan} == {"score_threshold"}
    assert {p.range.least for p in scalars if p.name in ("iou_threshold", "max_output", "max_per_class")} == {0}


def test_entries_can_be_listed_and_called_by_name(run):
    body = """
    const tvm_vision_entry *nms = tvm_vision_entries(), *entry;
    int64_t shapes[][2] = {{3, 4}, {3}, {1, 3}, {1}}, extents[3];
    tvm_vision_value values[] = {{boxes, shapes[0], 0}, {scores, shapes[1], 0}, {0, 0, 0.5}, {0, 0, 0.75}, {0, 0, 9},
                                 {indices, shapes[2], 0}, {&count, shapes[3], 0}};
    for (entry = nms; entry->name; ++entry)
      printf("%s %d %s\\n", entry->name, entry->argument_count, entry->parameters[0].dtype);
    say(tvm_vision_entry_result_shapes(nms, values, extents));
    printf("[%ld, %ld] [%ld]\\n", extents[0], extents[1], extents[2]);
    say(tvm_vision_entry_result_shapes(entry, values, extents));
    say(nms->scratch_bytes(device, values, &bytes));
    say(nms->run(device, values, scratch, bytes, NULL));
    printf("%d: %ld\\n", count, indices[0]);
    shapes[1][0] = 2;
    say(nms->run(device, values, scratch, bytes, NULL));
    """
    assert run(NMS + body) == [
        *("nms 5 float32", "half_topk 3 float16"),
        *("0 ", "[1, 3] [1]", "1 entry: expected one from this library's tvm_vision_entries()"),
        *("0 ", "0 ", "1: 1", "1 scores: expected 3 along axis 0, got 2"),
    ]


def test_two_folders_link_into_one_program_and_can_grow(compiled, tmp_path):
    other = tmp_path / "other folder"
    assert main(["compile", "unletterbox", "--target", "cpu", "-o", str(other)]) == 0
    body = """
    tvm_vision_unletterbox_sizes wrong = {3, 1, 2, 10, 10, 1}, right = {1, 3, 1, 10, 10, 0};
    const int32_t image_wh[] = {20, 20};
    float moved[12];
    RUN(boxes[0], indices, scratch, bytes);
    say(tvm_vision_unletterbox_scratch_bytes(device, wrong, &bytes));
    say(tvm_vision_unletterbox_run(device, right, boxes[0], image_wh, moved, NULL, 0, NULL));
    printf("%d %g", count, moved[11]);
    """
    program = c.program(PROGRAM % (f'#include "{other}/tvm_vision.h"', NMS + body), tmp_path / "both", compiled, other)
    expected = ["0 ", "1 image_wh: expected shape [3, 2], got [2, 2]", "0 ", "2 120"]
    assert program() == expected
    assert main(["compile", "grey", "--target", "cpu", "-o", str(other)]) == 0
    assert program() == expected

    moved = shutil.move(other, tmp_path / "moved")
    assert program(LD_LIBRARY_PATH=str(moved)) == expected
    os.remove(moved / "unletterbox.so")
    assert program(LD_LIBRARY_PATH=str(moved))[1].startswith(f"2 {moved}/unletterbox.so: cannot open")


def test_the_variant_with_the_most_arguments_fits_the_host_code(rng):
    images = [rng.integers(256, size=(5 + i, 9, 3), dtype="uint8") for i in range(17)]
    Backend("cpu").check("letterbox", images, (8, 8), mean=0.5, std=0.25, tolerance=1e-5)
