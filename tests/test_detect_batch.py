"""Grouping on the device, and the classical detectors' forms with a fixed shape."""

import cv2
import numpy as np
import pytest
import torch

import tvm_vision as tv
from tests.backends import map_arrays, to_numpy, to_torch
from tests.images import in_order, needs_opencv4, noise
from tvm_vision.api.call import call
from tvm_vision.compiler.cache import load_or_build
from tvm_vision.compiler.targets import parse_target
from tvm_vision.compiler.variant import Variant
from tvm_vision.detect import grouping
from tvm_vision.detect.cascade import detector, plan_windows
from tvm_vision.detect.cascade.model import ACCEPT_ALL
from tvm_vision.reference.sliding_window.grouping import group_rectangles
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.samples import SAMPLES, linear_svm, random_image
from tvm_vision.selfcheck.samples.cascades import random_cascade, random_lbp_cascade, textures
from tvm_vision.tables import TILE, Grid


def random_hits(rng, plan, count):
    """About the given number of hits in blobs that span levels: as a cascade's bits, and as boxes in order."""
    words, boxes = np.zeros((len(plan.scans[0].tiles), TILE), "uint32"), []
    centers = rng.uniform(0, 1, (count // 8 + 1, 3))
    for level, (grid, scale) in enumerate(zip(map(Grid._make, plan.grids.table), plan.grids.scales, strict=True)):
        near = centers[abs(centers[:, 2] ** 3 * len(plan.grids.scales) - level) < 2, :2].repeat(2, 0)
        spots = near * (grid.rows, grid.columns) + rng.normal(0, 1.5, near.shape)
        rows, columns = np.unique(spots.clip(0, (grid.rows - 1, grid.columns - 1)).astype(int), axis=0).T
        tiles = grid.start + rows // TILE * -(-grid.columns // TILE) + columns // TILE
        np.bitwise_or.at(words, (tiles, rows % TILE), (1 << columns % TILE).astype("uint32"))
        corners = np.rint((np.stack([columns, rows], 1) * grid.step_x).astype("float32") * scale)
        boxes += [(*corner, grid.width, grid.height) for corner in corners]
    return words.view("int32"), np.array(boxes, "int32").reshape(-1, 4)


def group(backend, words, size, plan, *limits):
    words = to_torch(words) if backend.name == "gpu" else words
    found = call(place_of(words, "hits"), "group_cascade_hits", words, *size, *plan.grids, *limits)
    boxes, neighbors, (count,) = map_arrays(to_numpy, found) if backend.name == "gpu" else found
    return boxes[0, :count], neighbors[0, :count]


@pytest.mark.parametrize(
    ("size", "window", "scale", "count", "threshold"),
    [
        ((200, 150), (20, 20), 1.2, 300, 1),
        ((200, 150), (20, 20), 1.2, 300, 0),
        ((2300, 40), (7, 16), 1.3, 1500, 2),
        ((130, 90), (60, 40), 1.02, 100, 3),
        ((90, 700), (4, 5), 1.6, 1500, 1),
    ],
)
def test_grouping_equals_the_reference(on, rng, size, window, scale, count, threshold):
    plan = plan_windows(size, window, scale)
    words, hits = random_hits(rng, plan, count)
    expected, members = group_rectangles(hits, threshold, "float32", size)
    boxes, neighbors = group(on, words, size, plan, threshold, len(hits), len(hits))
    assert len(expected)
    np.testing.assert_equal((boxes, neighbors), (expected, [len(own) for own in members]))


@needs_opencv4
def test_a_crowded_image_is_grouped_as_in_opencv(rng, tmp_path):
    cascade, image = random_cascade(rng, (12, 12), (3, 5, 7, 9)), textures(rng, 1, 420, 300)[0]
    cascade.save(tmp_path / "cascade.xml")
    boxes, neighbors = cv2.CascadeClassifier(str(tmp_path / "cascade.xml")).detectMultiScale2(image, 1.2, 1)
    assert len(boxes) > 100
    np.testing.assert_equal(in_order(*cascade.detect(image, scale=1.2, min_neighbors=1)), in_order(boxes, neighbors))


@pytest.mark.parametrize(("rows", "hits", "min_neighbors"), [(2, 1 << 16, 0), (2, 1 << 16, 1), (2048, 9, 1)])
def test_a_synchronizing_call_grows_its_capacity_as_needed(once, monkeypatch, rng, rows, hits, min_neighbors):
    monkeypatch.setattr(grouping, "_first_rows", lambda *_: rows)
    monkeypatch.setattr(detector, "_USUAL_HITS", hits)
    cascade, image = random_cascade(rng, (12, 12), (3, 5, 9, 7)), textures(rng, 1, 90, 50)[0]
    assert len(once.check("cascade_detect", image, cascade, scale=1.4, min_neighbors=min_neighbors)[0]) > 2


def test_each_frame_gets_what_it_would_alone(once, rng):
    cascade, frames = random_cascade(rng, (10, 14), (3, 5, 4), depth=2), textures(rng, 3, 90, 45)[..., None]
    frames[1], options = 9, {"scale": 1.5, "min_neighbors": 1, "min_size": (12, 12)}
    boxes, neighbors, count = once.check("cascade_detect_batch", frames, cascade.pack(), **options)
    assert (count > 0).tolist() == [True, False, True]
    for b, frame in enumerate(frames):
        np.testing.assert_equal((boxes[b, : count[b]], neighbors[b, : count[b]]), cascade.detect(frame, **options))


def test_color_frames_and_local_binary_patterns(rng):
    cascade, frames = random_lbp_cascade(rng, (9, 9), (3, 5)), np.stack([noise(rng, 70, 20, 3) for _ in range(2)])
    found = tv.cascade_detect_batch(frames, cascade.pack(), min_neighbors=1)
    np.testing.assert_equal(found, tv.reference.cascade_detect_batch(frames, cascade.pack(), min_neighbors=1))
    assert found.count.all()


def test_too_many_hits_are_reported_for_their_frame_alone(once, rng):
    frames, options = np.stack([noise(rng, 30, 20, 1)] * 2), {"min_neighbors": 0, "max_output": 5}
    frames[1, :, 6:] = 0
    cascade = tv.Cascade((8, 8), [ACCEPT_ALL])
    hits = len(cascade.detect(frames[0], min_neighbors=0)[0])
    for max_hits, count in ((hits, 5), (hits - 1, -hits)):
        found = once.check("cascade_detect_batch", frames, cascade.pack(), max_hits=max_hits, **options)
        assert found.count.tolist() == [count, 5]


@pytest.mark.parametrize(
    ("shape", "max_output"), [((0, 140, 70), 3), ((2, 7, 70), 3), ((2, 0, 0), 3), ((1, 128, 64), 0)]
)
def test_nothing_to_find_or_no_capacity(once, rng, shape, max_output):
    frames, cascade = np.zeros((*shape, 1), "uint8"), tv.Cascade((8, 8), [ACCEPT_ALL]).pack()
    for operator, model in (("cascade_detect_batch", cascade), ("hog_detect_batch", linear_svm(rng))):
        found = once.check(operator, frames, model, max_output=max_output)
        assert found.boxes.shape == (shape[0], max_output, 4)
        assert not found.count.any()


@pytest.mark.parametrize("group_threshold", [0, 1])
def test_hog_on_padded_color_frames(once, rng, group_threshold):
    frames, svm = np.stack([random_image(rng, 110, 140, 4) for _ in range(2)]), linear_svm(rng)
    options = {"scale": 1.08, "padding": (24, 16), "hit_threshold": -0.2, "group_threshold": group_threshold}
    assert once.check("hog_detect_batch", frames, svm, max_output=20, tolerance=1e-5, **options).count.all()


def test_tables_can_be_put_where_the_frames_are(rng):
    cascade, frames = random_cascade(rng, (8, 8), (3,)), torch.from_numpy(textures(rng, 1, 30, 20)[..., None])
    packed = cascade.pack(frames)
    assert {type(table) for table in packed.tables} == {torch.Tensor}
    assert all(map(torch.equal, *(tv.cascade_detect_batch(frames, own) for own in (packed, cascade.pack()))))


def test_the_compiled_module_takes_what_the_manual_says(rng):
    (frames, packed), options, _ = SAMPLES["cascade_detect_batch"](rng)
    variant = Variant("cascade_detect_batch", {"channels": 1, "tilted": False, "lbp": False})
    module = load_or_build(variant, parse_target("cpu:native"))
    ((atlas, tiles),), grids, _ = plan_windows(frames.shape[2:0:-1], packed.window, options["scale"])
    arguments = frames, *atlas, *grids, len(tiles), *packed.window, *packed.tables, options["min_neighbors"], 9999, 100
    found = module(*arguments)
    np.testing.assert_equal(tuple(found), tuple(tv.cascade_detect_batch(frames, packed, **options)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"frames": np.zeros((2, 30, 30), "uint8")}, ValueError, r"frames: expected shape \[B, H, W, C\]"),
        ({"frames": np.zeros((2, 30, 30, 2), "uint8")}, ValueError, "frames: expected 1, 3 or 4 channels"),
        ({"frames": np.zeros((2, 30, 30, 1))}, TypeError, "frames: expected one of uint8, got float64"),
        ({"cascade": tv.Cascade((8, 8), [ACCEPT_ALL])}, TypeError, r"cascade: expected the result of Cascade.pack"),
        ({"cascade": tv.PackedCascade((8, 8), False, False, [])}, ValueError, "cascade: expected 9 tables, got 0"),
        ({"scale": 1}, ValueError, "scale: expected a number above 1"),
        ({"max_output": -1}, ValueError, "max_output: expected an integer from 0"),
        ({"max_hits": 0.5}, TypeError, "max_hits: expected an integer"),
    ],
)
def test_bad_input(changes, error, message):
    good = {"frames": np.zeros((2, 30, 30, 1), "uint8"), "cascade": tv.Cascade((8, 8), [ACCEPT_ALL]).pack()}
    with pytest.raises(error, match=message):
        tv.cascade_detect_batch(**good | changes)
