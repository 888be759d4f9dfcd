"""Compiled detectors take their plans as arguments. A wrong one is an error if the host sees it, and never crashes."""

import numpy as np
import pytest

import tvm_vision as tv
from tests.backends import map_arrays, to_numpy, to_torch
from tvm_vision.api.call import watched
from tvm_vision.compiler.cache import load_or_build
from tvm_vision.detect.cascade.training import negatives
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.samples import linear_svm, random_image
from tvm_vision.selfcheck.samples.cascades import random_cascade, random_lbp_cascade, textures

INVALID_TABLES = -(2**31)
INDEX_TABLES = ("levels", "grids", "scales", "tiles", "origins", "stage_starts", "rectangles", "is_tilted", "children")


class Launch:
    """One call of a module by a detector, to be repeated with other arguments."""

    def __init__(self, backend, operator, detect):
        launches = []
        with watched(launches.append):
            detect()
        launch = next(launch for launch in launches if launch.variant.operator == operator)
        self.on_gpu = backend.name == "gpu"
        self.module = load_or_build(launch.variant, launch.target)
        names = [parameter.name for parameter in self.module.signature.arguments]
        self.arguments = {
            name: to_numpy(value) if hasattr(value, "cpu") else value
            for name, value in zip(names, launch.arguments, strict=True)
        }

    def call(self, **changes):
        """With the constant tables in host memory."""
        values = zip(self.module.signature.arguments, (self.arguments | changes).values(), strict=True)
        arguments = [self._placed(v) if p.access != "constant" else v for p, v in values]
        return self.module.runner(place_of(arguments[0], "the first argument")).run(arguments)

    def call_unchecked(self, **changes):
        """Past the host's checks: with the tables on a GPU, or else through `main`, as a graph calls it."""
        arguments = list((self.arguments | changes).values())
        if self.on_gpu:
            return map_arrays(to_numpy, self.module(*map(self._placed, arguments)))
        plan = self.module.signature.plan(arguments)
        results = [np.zeros(*kind) for kind in plan.results]
        self.module.function(*arguments, *results, np.full(plan.scratch[0], -0x5A5A_5A5A_5A5A_5A5B))
        return results

    def _placed(self, value):
        return map_arrays(to_torch, value) if self.on_gpu else value


def hog_launch(backend, rng):
    frames = random_image(rng, 80, 144, 1)[None]
    return Launch(backend, "hog_detect_batch", lambda: backend.hog_detect_batch(frames, linear_svm(rng), scale=1.1))


def cascade_launch(backend, rng, operator="cascade_detect_batch", cascade=None):
    image = textures(rng, 1, 40, 26)[0]
    cascade = cascade or random_cascade(rng, (12, 12), (2, 3), depth=2)

    def detect():
        if operator == "cascade_detect_batch":
            return backend.cascade_detect_batch(image[None, ..., None], cascade.pack(), scale=1.5)
        if operator == "crop_windows":
            place = place_of(to_torch(image) if backend.name == "gpu" else image, "image")
            return negatives.mine(place, cascade, [image], 3, rng)
        return backend.cascade_detect(image, cascade, scale=1.5)

    return Launch(backend, operator, detect)


def make_launch(backend, rng, operator):
    return hog_launch(backend, rng) if operator == "hog_detect_batch" else cascade_launch(backend, rng, operator)


def with_element(table, index, value):
    changed = table.copy()
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    ("operator", "name", "change", "message"),
    [
        ("hog_detect_batch", "lines", lambda _: 70000, "grids: expected consecutive rows .* lines"),
        ("hog_detect_batch", "grids", np.zeros_like, "grids: row 0 or its scale"),
        ("hog_detect_batch", "grids", lambda t: with_element(t, (1, 9), 10**6), "grids: row 1 does not match"),
        ("hog_detect_batch", "scales", lambda t: t * 1e30, "grids: row 0 or its scale"),
        ("hog_detect_batch", "levels", lambda t: with_element(t, (1, 6), 0), "levels: row 1 is not an image inside"),
        ("hog_detect_batch", "atlas_height", lambda n: n - 8, "levels: row . is not an image inside"),
        ("hog_detect_batch", "atlas_width", lambda n: n + 1, "expected multiples of win_stride 8 x 8"),
        ("hog_detect_batch", "frames", lambda x: x[:, :130].copy(), "planned for another frame size"),
        ("hog_detect_batch", "frames", lambda x: x[:, :0].copy(), "levels: expected none for an image of 80 x 0"),
        ("cascade_detect_batch", "tile_count", lambda n: n + 1, "tiles that add up to tile_count"),
        ("cascade_detect_batch", "window_width", lambda n: n + 9, "grids: row 0 has windows outside its level"),
        ("cascade_detect_batch", "window_width", lambda _: 2, "window_width: expected at least 3"),
        ("cascade_detect_batch", "frames", lambda x: np.tile(x, (1, 2, 2, 1)), "planned for another frame size"),
        ("cascade_detect_batch", "stage_starts", lambda t: t[:-1], "stage_starts: expected 3 values, got 2"),
        ("cascade_detect_batch", "stage_starts", lambda t: t * 1000, "stage_starts: stage 0 is not a range"),
        ("cascade_detect_batch", "children", lambda t: with_element(t, (0, 1), 999), "children: those of node 1"),
        ("cascade_detect_batch", "rectangles", lambda t: t | 0xFF00, "rectangles: node 0 reaches outside"),
        ("cascade_detect_batch", "is_tilted", np.ones_like, "tilted in a module without that option"),
    ],
)
def test_a_wrong_plan_is_named(once, rng, operator, name, change, message):
    launch = make_launch(once, rng, operator)
    with pytest.raises(ValueError, match=message):
        launch.call(**{name: change(launch.arguments[name])})


def damaged_tables(launch, rng):
    """Each index table with one element changed, for every column of a plan and a few nodes of a cascade."""
    for name in filter(launch.arguments.__contains__, INDEX_TABLES):
        table = launch.arguments[name]
        for column in range(min(table.shape[-1], 10)):
            index = *map(rng.integers, table.shape[:-1]), column
            values = (np.nan, 0.5, 1e30) if name == "scales" else (table[index] + 1, -1, 2**31 - 1)
            yield from ((name, with_element(table, index, value)) for value in values)


def check_every_damage(launch, rng):
    refused = 0
    for name, table in damaged_tables(launch, rng):
        results = launch.call_unchecked(**{name: table})
        try:
            launch.call(**{name: table})
            is_refused = False
        except ValueError:
            is_refused = True
        refused += is_refused
        if launch.module.signature.results[-1].name == "count":
            assert (results[-1] == INVALID_TABLES).all() == is_refused, (name, table)
            assert not (is_refused and results[0].any())
    assert refused > 3 or launch.on_gpu


@pytest.mark.parametrize(
    "operator",
    ["hog_detect_batch", "cascade_detect_batch", "pyramid", "cascade_hits", "group_cascade_hits", "crop_windows"],
)
def test_the_device_refuses_what_the_host_does_and_stays_in_bounds(once, rng, operator):
    check_every_damage(make_launch(once, rng, operator), rng)


@pytest.mark.parametrize("kind", ["tilted", "lbp"])
def test_the_rectangles_of_other_features_are_checked(once, rng, kind):
    if kind == "lbp":
        cascade = random_lbp_cascade(rng, (12, 12), (2, 3))
    else:
        cascade = random_cascade(rng, (12, 12), (8, 8), tilted=True)
    launch = cascade_launch(once, rng, "cascade_hits", cascade)
    # Upright and alone, this rectangle would fit.
    rectangles = np.full_like(launch.arguments["rectangles"], int.from_bytes([0, 0, 5, 5], "little"))
    with pytest.raises(ValueError, match=r"rectangles: node \d+ reaches outside the window"):
        launch.call(rectangles=rectangles)


def test_a_packed_cascade_that_was_changed_is_refused(rng):
    packed = random_cascade(rng, (12, 12), (2, 3)).pack()
    with pytest.raises(ValueError, match=r"rectangles: node \d+ reaches outside the window"):
        tv.cascade_detect_batch(np.zeros((1, 30, 30, 1), "uint8"), packed._replace(window=(4, 4)))
