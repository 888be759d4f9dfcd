"""A target with no programs of its own builds every operator, and gets the reference's results."""

from typing import ClassVar

import attrs
import numpy as np
import pytest

from tests.backends import Backend
from tvm_vision.compiler.build import build
from tvm_vision.compiler.targets import Cpu
from tvm_vision.compiler.variant import Variant
from tvm_vision.ops import DEFINITIONS
from tvm_vision.schedules.cpu import CpuSchedule
from tvm_vision.selfcheck.samples import SAMPLES, Sample, clustered_boxes, random_image, scores
from tvm_vision.selfcheck.samples.cascades import random_cascade, textures

CASES = {
    **SAMPLES,
    # The plain sort is quadratic, so it gets shorter rows.
    "topk": lambda rng: Sample((scores(rng, 3, 500).round(2), 20)),
    "sort:middle axis": lambda rng: Sample((rng.choice([np.nan, -np.inf, -0.0, 0, 1], (2, 40, 3)), 1)),
    "nms:limit": lambda rng: Sample((clustered_boxes(rng, 300), scores(rng, 300).round(1), 0.5), {"max_output": 7}),
    "nms:empty": lambda rng: Sample((np.zeros((0, 4), "float32"), scores(rng, 0), 0.5)),
    "integral_image:tilted": lambda rng: Sample((textures(rng, 2, 37, 20),), {"tilted": True}),
    "cascade_detect:every hit": lambda rng: Sample(
        (textures(rng, 1, 150, 40)[0], random_cascade(rng, (20, 20), (3, 5))), {"min_neighbors": 0}
    ),
    "hog:color": lambda rng: Sample((random_image(rng, 80, 136, 3),), {"order": "rows"}, 1e-5),
}


@attrs.frozen
class PlainSchedule(CpuSchedule):
    programs: ClassVar = {}


@attrs.frozen
class PlainCpu(Cpu):
    def __str__(self):
        return f"plain-cpu:{self.model}"

    def schedule(self):
        return PlainSchedule()


@pytest.fixture
def plain(use_target):
    use_target(PlainCpu())
    return Backend("plain")


@pytest.mark.parametrize("case", CASES)
def test_results_match_the_reference(plain, case, rng):
    arguments, options, tolerance = CASES[case](rng)
    plain.check(case.partition(":")[0], *arguments, tolerance=tolerance, **options)


@pytest.mark.parametrize("name", [name for name in DEFINITIONS if name not in SAMPLES])
def test_operators_without_a_sample_build(name, tmp_path):
    build({name: Variant(name)}, PlainCpu(), tmp_path)
    assert (tmp_path / f"{name}.so").read_bytes().startswith(b"\x7fELF")
