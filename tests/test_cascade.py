"""Detecting with a cascade."""

import json
import pickle

import cv2
import numpy as np
import pytest
import skimage.data

import tvm_vision as tv
from tests.backends import HAS_GPU, Backend, to_numpy, to_torch
from tests.cascades import SHIPPED, assert_as_opencv, shipped
from tests.images import in_order, load, needs_opencv4, noise
from tvm_vision.detect.cascade import detector
from tvm_vision.detect.cascade.model import ACCEPT_ALL, Node, Stage
from tvm_vision.reference.cascade.detect import stages_passed
from tvm_vision.selfcheck.samples.cascades import random_cascade, textures

FACE = skimage.data.astronaut()[50:200, 150:300, ::-1]


@pytest.fixture
def saved(tmp_path):
    def save(cascade):
        cascade.save(tmp_path / "cascade.xml")
        return tmp_path / "cascade.xml"

    return save


@needs_opencv4
@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_cascade_equals_opencv(name, saved):
    image, whole = skimage.data.astronaut()[:280, 60:400], tv.Cascade.load(shipped(name))
    assert_as_opencv(whole.detect(image, min_neighbors=0), shipped(name), image, min_neighbors=0)
    # Few of these objects are in the image, but every cascade's first stages let something through.
    start = tv.Cascade(whole.window, whole.stages[:4])
    assert assert_as_opencv(start.detect(image, scale=1.3), saved(start), image, scale=1.3)


@needs_opencv4
@pytest.mark.parametrize("name", ["frontalface_default", "frontalface_alt2", "eye_tree_eyeglasses"])
def test_stumps_trees_and_tilted_features_find_a_face(either, name):
    found = either.cascade_detect(FACE, tv.Cascade.load(shipped(name)), scale=1.2, min_neighbors=0)
    assert assert_as_opencv(found, shipped(name), FACE, scale=1.2, min_neighbors=0)


@pytest.mark.parametrize(
    "case",
    [
        "astronaut_gray.frontalface_default",
        "astronaut_gray.eye",
        "faces_mosaic_gray.frontalface_default",
        "faces_mosaic_gray.frontalface_alt2",
        "street100_gray.fullbody",
    ],
)
def test_real_images(outside_data, case):
    backend = Backend("gpu" if HAS_GPU else "cpu")
    expected, (file, name) = np.load(outside_data / "cascade_cv2.npz"), case.split(".")
    image, cascade = load(outside_data, file), tv.Cascade.load(shipped(name))
    scale = json.loads(str(expected[f"{case}/params"]))["scale_factor"]
    raw, _ = backend.cascade_detect(image, cascade, scale=scale, min_neighbors=0)
    np.testing.assert_array_equal(in_order(raw)[0], expected[f"{case}/raw_boxes"], strict=True)
    grouped = in_order(*backend.cascade_detect(image, cascade, scale=scale))
    np.testing.assert_equal(grouped, (expected[f"{case}/boxes"], expected[f"{case}/neighbours"]))


@pytest.mark.parametrize(
    ("window", "size", "tilted"),
    [
        ((24, 24), (151, 89), False),
        ((6, 9), (73, 70), True),
        ((60, 20), (130, 40), False),
        ((120, 90), (190, 99), True),
    ],
)
def test_any_cascade_equals_the_reference(on, rng, window, size, tilted):
    cascade, image = random_cascade(rng, window, (3, 1, 5, 40, 7), depth=3, tilted=tilted), textures(rng, 1, *size)[0]
    image[:30, :45] //= 8
    assert len(on.check("cascade_detect", image, cascade, scale=1.5, min_neighbors=0)[0])


def test_skipping_carries_across_tiles(on, rng):
    """Stage 0 fails wherever the image is dark, so the length of a dark run decides whether a hit follows it."""
    brightness = Node(ACCEPT_ALL.trees[0].feature, 0.05, -1.0, 1.0)
    image = np.zeros((12, 400), "uint8")
    image[1::2] = 255
    for row, columns in enumerate([(64, 66), (126, 258), (128, 396), (64, 130), (192, 194)]):
        image[2 * row, columns] = 255
    cascade = tv.Cascade((4, 4), [Stage((brightness,), 0.0)])
    boxes, _ = on.check("cascade_detect", image, cascade, scale=4, min_neighbors=0)
    assert boxes[:, :2].tolist() == [[64, 0], [66, 0], [128, 4], [64, 6], [130, 6], [192, 8], [194, 8]]


def test_leaves_that_float64_cannot_hold_are_added_in_order(once, rng):
    feature, image = ACCEPT_ALL.trees[0].feature, noise(rng, 6, 6)
    for leaves, count in (((1e30, -1e30, 1), 1), ((1e30, 1, -1e30), 0)):
        stage = Stage(tuple(Node(feature, 0, leaf, leaf) for leaf in leaves), 0.5)
        assert len(once.cascade_detect(image, tv.Cascade((6, 6), [ACCEPT_ALL, stage]), min_neighbors=0)[0]) == count


@needs_opencv4
def test_the_windows_that_opencv_tries(rng, saved):
    cascade = tv.Cascade((20, 14), [ACCEPT_ALL])
    for width, height in rng.integers(14, 130, (25, 2)).tolist():
        image, options = noise(rng, width, height), {"scale": rng.choice([1.1, 1.26, 2.0]), "min_neighbors": 0}
        assert_as_opencv(cascade.detect(image, **options), saved(cascade), image, **options)


@needs_opencv4
@pytest.mark.parametrize(
    "sizes",
    [
        {"min_size": (30, 20)},
        {"max_size": (26, 60)},
        {"min_size": (31, 31), "max_size": (31, 31)},
        {"min_size": (500, 500)},
        {"max_size": (0, 9)},
    ],
)
def test_sizes_choose_levels_as_in_opencv(rng, saved, sizes):
    cascade, image = random_cascade(rng, (16, 16), (1,)), textures(rng, 1, 70, 61)[0]
    for detect in (tv.cascade_detect, tv.reference.cascade_detect):
        found = detect(image, cascade, min_neighbors=0, **sizes)
        assert_as_opencv(found, saved(cascade), image, min_neighbors=0, **sizes)


def test_a_pyramid_in_several_atlases(monkeypatch, rng):
    cascade, image = random_cascade(rng, (11, 13), (3, 3)), textures(rng, 1, 83, 57)[0]
    monkeypatch.setitem(detector._ATLAS_PIXELS, "cpu", 5000)
    assert len(list(detector.scan_image(detector.place_of(image, "image"), cascade, image, 1.1))) > 3
    for options in ({"min_neighbors": 0}, {"min_neighbors": 1}):
        np.testing.assert_equal(
            cascade.detect(image, **options), tv.reference.cascade_detect(image, cascade, **options)
        )


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_color_is_converted_to_gray_as_in_opencv(once, rng, channels):
    cascade, image = random_cascade(rng, (8, 8), (5, 5)), noise(rng, 41, 30, channels)
    gray = image[..., 0] if channels == 1 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    expected = cascade.detect(gray, scale=3, min_neighbors=0)
    assert len(expected[0])
    np.testing.assert_equal(once.cascade_detect(image, cascade, scale=3, min_neighbors=0), expected)


@pytest.mark.parametrize("shape", [(23, 100), (0, 0), (0, 50, 3), (40, 40)])
def test_small_and_flat_images_give_nothing(once, shape):
    boxes, neighbors = once.cascade_detect(np.zeros(shape, "uint8"), tv.Cascade((24, 24), [ACCEPT_ALL]))
    assert (boxes.shape, boxes.dtype, neighbors.shape, neighbors.dtype) == ((0, 4), "int32", (0,), "int32")


@pytest.mark.parametrize("count", [0, 50])
def test_classifying_patches(once, rng, count):
    cascade, patches = random_cascade(rng, (12, 10), (3, 3), tilted=True), textures(rng, count, 12, 10)
    passed = stages_passed(patches.reshape(-1, 12), cascade, np.zeros(count, int), 10 * np.arange(count))
    found = to_numpy(cascade.classify(to_torch(patches))) if once.name == "gpu" else cascade.classify(patches)
    np.testing.assert_array_equal(found, passed == 2, strict=True)


def test_a_cascade_that_has_run_can_be_pickled(rng):
    cascade = random_cascade(rng, (8, 8), (2,))
    cascade.detect(noise(rng, 9, 9))
    assert pickle.loads(pickle.dumps(cascade)) == cascade


@pytest.mark.parametrize(
    ("image", "options", "error", "message"),
    [
        (np.zeros((30, 30), "float32"), {}, TypeError, "image: expected one of uint8, got float32"),
        (np.zeros((30, 30, 2), "uint8"), {}, ValueError, r"image: expected shape \[H, W\]"),
        (FACE, {"scale": 1}, ValueError, "scale: expected a number above 1, got 1"),
        (FACE, {"scale": float("nan")}, ValueError, "scale: expected a number"),
        (FACE, {"scale": 1 + 1e-15}, ValueError, "scale: expected one that gives at most 1,000 levels"),
        (FACE, {"min_neighbors": -1}, ValueError, "min_neighbors: expected an integer from 0"),
        (FACE, {"min_size": 30}, TypeError, r"min_size: expected \(width, height\)"),
    ],
)
def test_bad_input(image, options, error, message):
    with pytest.raises(error, match=message):
        tv.Cascade((24, 24), [ACCEPT_ALL]).detect(image, **options)
