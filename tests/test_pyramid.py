"""Resizing and grouping, which both multi-scale detectors use."""

import cv2
import numpy as np
import pytest

from tests.backends import map_arrays, to_numpy, to_torch
from tests.images import needs_opencv4, noise
from tvm_vision.api.call import call
from tvm_vision.api.sliding_window import atlas
from tvm_vision.reference.images.pyramid import resize
from tvm_vision.reference.sliding_window.grouping import group_rectangles
from tvm_vision.runtime.places import place_of


def test_the_reference_resizes_as_opencv_does(rng):
    for width, height, *size in rng.integers(1, 90, (60, 4)).tolist():
        image = noise(rng, width, height, 3)
        np.testing.assert_array_equal(
            resize(image, size), cv2.resize(image, size, interpolation=cv2.INTER_LINEAR_EXACT)
        )


@pytest.mark.parametrize(("width", "height"), [(257, 70), (33, 129), (1, 1)])
def test_each_slot_holds_its_level_and_the_reflection(once, rng, width, height):
    image = noise(rng, width, height, 3)
    sizes = [(300, 140), (width, height), (256, 64), *rng.integers(1, 70, (12, 2)).tolist(), (1, 1)]
    layout = atlas.pack(sizes, border=(5, 2), align=(4, 3))
    arguments = map_arrays(to_torch if once.name == "gpu" else np.asarray, (image, *layout))
    (found,) = call(place_of(arguments[0], "image"), "pyramid", *arguments, channels=3)
    found, covered = to_numpy(found) if once.name == "gpu" else found, np.zeros(found.shape[:2], int)
    for size, (left, top, right, bottom, x, y, w, h) in zip(sizes, layout.levels, strict=True):
        assert (left % 4, top % 3, x - left, y - top, w, h) == (0, 0, 5, 2, *size)
        assert (right - x - w >= 5, bottom - y - h >= 2) == (True, True)
        margins = (y - top, bottom - y - h), (x - left, right - x - w), (0, 0)
        np.testing.assert_array_equal(found[top:bottom, left:right], np.pad(resize(image, size), margins, "reflect"))
        covered[top:bottom, left:right] += 1
    assert (covered == 1).all()


def test_an_atlas_wastes_little():
    sizes = [(round(1920 / 1.05**i), round(1080 / 1.05**i)) for i in range(44)]
    layout = atlas.pack(sizes)
    assert layout.width * layout.height < 1.15 * sum(w * h for w, h in sizes)


def _hits(rng, count):
    owner = rng.integers(count // 5 + 1, size=count)
    corner, size = rng.integers(40 * count**0.5 + 1, size=(count + 1, 2)), rng.integers(20, 150, (count + 1, 1))
    return (np.hstack([corner, size, size])[owner] + rng.integers(-6, 7, (count, 4))).astype("int32")


@needs_opencv4
@pytest.mark.parametrize("threshold", [1, 2, 5])
def test_the_reference_groups_as_opencv_does(rng, threshold):
    boxes = _hits(rng, 1000) + np.int32([6, 6, 0, 0])
    means, groups = group_rectangles(boxes, threshold, "float32", (9000, 9000))
    expected, members = cv2.groupRectangles(boxes.tolist(), threshold, 0.2)
    np.testing.assert_array_equal(means, expected)
    np.testing.assert_array_equal([len(group) for group in groups], members.ravel())
