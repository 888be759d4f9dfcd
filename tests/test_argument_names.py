"""A public function passes its arguments to a definition by position. This checks them by name, for every operator.

Each number or array of an operator's sample is changed in turn, with nothing compiled or run. Whatever then changes in
the launch has to be the definition's argument of the same name.
"""

import inspect
import re

import numpy as np
import pytest

from tvm_vision.api import OPERATORS, call
from tvm_vision.api.nms import suppression
from tvm_vision.compiler.lower import interface
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.samples import SAMPLES

PLAN = "levels|atlas_width|atlas_height|grids|scales|lines|tile_count|max_hits"
OTHER_NAMES = {
    "input_wh": ["input_width", "input_height"],
    "image_wh": ["image_wh|image_wh_0|image_width", "image_wh|image_wh_1|image_height"],
    "output_size": ["output_height", "output_width"],
    "keypoint_shape": ["points", "point_numbers"],
    "weights": ["weight_x|weights", "weight_y", "weight_w", "weight_h"],
    "count": "proposal_count|target_count",
    "level_sizes": "level_size{}",
    "canonical_scale": "second_area",
    "canonical_level": "second_area",
    "heads": "head{}",
    "scale_xy": r"scale_xy\d*",
    "images": r"images|image\d+",
    "multiscale_roi_align.scales": "scale{}|second_area|last_level",
    "roi_align_backward.scales": "scale{}|second_area|last_level",
    "proposal.scales": "anchors",
    "proposal.ratios": "anchors",
    "proposal.feature_stride": "feature_stride|anchors",
    "cascade_detect_batch.scale": PLAN,
    "cascade_detect_batch.min_size": PLAN,
    "cascade_detect_batch.max_size": PLAN,
    "hog_detect_batch.scale": PLAN,
    "hog_detect_batch.padding": PLAN,
}
"""Where a definition has another name: a pattern, or one for each item. `{}` stands for an item's index."""
GIVEN = {"image_wh": (640, 480), "classes": np.int32([1, 2]), "min_size": (14, 14), "max_size": (30, 30)}
"""Values for the arrays and pairs that are None by default. Numbers get theirs from their annotations."""
NOT_PUBLIC = {
    *("max_per_class", "clip", "l2hys_threshold", "window_width", "window_height", "stage_starts", "stage_thresholds"),
    *("any_order", "rectangles", "weights", "is_tilted", "thresholds", "children", "leaves", "last_level"),
}
"""Arguments that some functions fix, derive, or take from a `HogParams` or a `PackedCascade`."""


class Launched(Exception):
    pass


class Recorder:
    """A runner that ends the call at its launch."""

    def __init__(self, place, variant):
        self.variant = variant

    def run(self, arguments):
        raise Launched(self.variant, arguments)

    run_trimmed = run_counted = run


@pytest.fixture(params=[False, True], ids=["as on the CPU", "as on a GPU"])
def recording(request, monkeypatch):
    host = place_of(np.empty(0), "x")
    monkeypatch.setattr(host, "runners", {})
    monkeypatch.setattr(host, "prefers_scalars", request.param)
    monkeypatch.setattr(call, "_Tuned", Recorder)


def launch(operator, arguments):
    with pytest.raises(Launched) as launched:
        OPERATORS[operator](**arguments)
    return launched.value.args


def sample_arguments(operator):
    """All arguments by name, with a value for each optional one that the function takes along with the others."""
    positional, options, _ = SAMPLES[operator](np.random.default_rng(0))
    signature = inspect.signature(OPERATORS[operator])
    bound = signature.bind(*positional, **options)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    for name in [name for name, value in arguments.items() if value is None and name != "dim"]:
        annotation = str(signature.parameters[name].annotation)
        number = 0.375 if annotation.startswith("float") else 2 if annotation.startswith("int") else None
        arguments[name] = GIVEN.get(name, number)
    return arguments | ({"letterbox": "top_left"} if arguments.get("letterbox", "") is None else {})


def changes_of(value):
    """The value with each of its items changed in turn, after that item's indices. Named tuples are left alone."""
    if isinstance(value, bool):
        yield (), not value
    elif isinstance(value, int):
        yield (), value + 1
    elif isinstance(value, float):
        yield (), value * 0.96875 or 0.125
    elif isinstance(value, np.ndarray):
        yield (), np.roll(value, 1, axis=0)
    elif type(value) in (list, tuple):
        for i, item in enumerate(value):
            for indices, changed in changes_of(item):
                yield (i, *indices), type(value)([*value[:i], changed, *value[i + 1 :]])


def expected_names(operator, name, indices):
    pattern = OTHER_NAMES.get(f"{operator}.{name}") or OTHER_NAMES.get(name, name + r"(_?{}(_\d+)?)?")
    if isinstance(pattern, list):
        pattern = pattern[indices[-1]] if indices else "|".join(pattern)
    return pattern.format(indices[0] if indices else r"\d")


def misrouted(operator):
    """The pairs of a public argument and a wrong argument that it reaches. Then those that nothing reaches."""
    arguments = sample_arguments(operator)
    variant, before = launch(operator, arguments)
    names = [parameter.name for parameter in interface(variant).arguments]
    wrong, reached = set(), set()
    for name, value in arguments.items():
        for indices, changed in changes_of(value):
            try:
                other_variant, after = launch(operator, arguments | {name: changed})
            except ValueError:  # The new value does not suit the other arguments.
                continue
            if other_variant != variant:
                continue
            differing = {n for n, old, new in zip(names, before, after, strict=True) if not is_same(old, new)}
            wrong |= {(name, n) for n in differing if not re.fullmatch(expected_names(operator, name, indices), n)}
            reached |= differing
    return wrong, set(names) - reached


def is_same(old, new):
    return np.array_equal(old, new, equal_nan=True)


@pytest.mark.parametrize("operator", OPERATORS)
def test_each_argument_reaches_the_one_of_its_name(recording, operator):
    wrong, unreached = misrouted(operator)
    assert wrong == set()
    assert unreached <= NOT_PUBLIC


def test_two_swapped_floats_are_caught(recording, monkeypatch):
    selection = suppression.selection
    monkeypatch.setattr(suppression, "selection", lambda iou, score, *limits: selection(score, iou, *limits))
    wrong, _ = misrouted("multiclass_nms")
    assert wrong == {("iou_threshold", "score_threshold"), ("score_threshold", "iou_threshold")}
