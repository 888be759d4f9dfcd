"""Cascades of local binary patterns."""

import re
from pathlib import Path

import numpy as np
import pytest
import skimage.data

import tvm_vision as tv
from tests.cascades import assert_as_opencv
from tests.images import needs_opencv4, noise
from tvm_vision.detect.cascade.model import ACCEPT_ALL, Block, LbpNode, Stage
from tvm_vision.reference.cascade.detect import stages_passed
from tvm_vision.selfcheck.samples.cascades import random_lbp_cascade, textures

FACES = Path(skimage.data.lbp_frontal_face_cascade_filename())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cascade.xml"


@needs_opencv4
@pytest.mark.parametrize("min_neighbors", [0, 3])
def test_opencvs_cascade_finds_its_faces(either, path, min_neighbors):
    """OpenCV reads the file with a tag mended that scikit-image's copy misspells."""
    path.write_text(FACES.read_text().replace("featuhreParams", "featureParams"))
    image, options = skimage.data.astronaut()[50:200, 150:300, ::-1], {"scale": 1.2, "min_neighbors": min_neighbors}
    assert assert_as_opencv(either.cascade_detect(image, tv.Cascade.load(FACES), **options), path, image, **options)


@needs_opencv4
@pytest.mark.parametrize("depth", [1, 3])
def test_a_saved_cascade_gives_the_same_boxes_in_opencv(rng, path, depth):
    cascade, image = random_lbp_cascade(rng, (15, 21), (3, 9, 13), depth=depth), textures(rng, 1, 170, 120)[0]
    image[:50, :90] = 77
    cascade.save(path)
    assert tv.Cascade.load(path) == cascade
    for options in ({"min_neighbors": 0}, {"min_neighbors": 2, "scale": 1.4}):
        assert assert_as_opencv(cascade.detect(image, **options), path, image, **options)


@needs_opencv4
@pytest.mark.parametrize(("leaves", "count"), [((2.0**30, 1, -(2.0**30)), 1), ((1e30, 1, -1e30), 0)])
def test_leaves_add_up_in_float64_as_in_opencv(rng, path, leaves, count):
    trees = tuple(LbpNode(Block(0, 0, 1, 1), frozenset(), leaf, leaf) for leaf in leaves)
    cascade, image = tv.Cascade((6, 6), [Stage(trees, 0.5)]), noise(rng, 6, 6)
    cascade.save(path)
    assert assert_as_opencv(cascade.detect(image, min_neighbors=0), path, image, min_neighbors=0) == count


@pytest.mark.parametrize(("window", "size"), [((24, 24), (151, 89)), ((50, 30), (130, 50)), ((120, 90), (190, 99))])
def test_any_cascade_equals_the_reference(on, rng, window, size):
    cascade, image = random_lbp_cascade(rng, window, (3, 1, 5, 40, 7), depth=2), textures(rng, 1, *size)[0]
    image[:30, :45] //= 64
    assert len(on.check("cascade_detect", image, cascade, scale=1.5, min_neighbors=0)[0])


def test_a_flat_window_is_tried(once):
    all_equal = LbpNode(Block(0, 0, 2, 2), frozenset([255]), 1.0, -1.0)
    cascade = tv.Cascade((6, 6), [Stage((all_equal,), 0.0)])
    assert once.cascade_detect(np.zeros((6, 6), "uint8"), cascade, min_neighbors=0)[0].tolist() == [[0, 0, 6, 6]]


def test_classifying_patches(rng):
    cascade, patches = random_lbp_cascade(rng, (12, 10), (3, 3)), textures(rng, 50, 12, 10)
    passed = stages_passed(patches.reshape(-1, 12), cascade, np.zeros(50, int), 10 * np.arange(50))
    np.testing.assert_array_equal(cascade.classify(patches), passed == 2, strict=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("18 0 2 2<", "19 0 2 2<", "the 3 x 3 blocks from 19 0 2 2 are out of range of the 24 x 24 window"),
        ("18 0 2 2<", "18 0 2<", "expected x, y, width and height for a block, got 3 values"),
        ("-67130709 ", "", "stage 0: expected 11 numbers a node"),
        ("-67130709", "many", "stage 0: expected an integer, got 'many'"),
    ],
)
def test_a_bad_file_gets_its_cause_named(path, old, new, message):
    path.write_text(FACES.read_text().replace(old, new))
    with pytest.raises(ValueError, match=re.escape(message)):
        tv.Cascade.load(path)


def test_bad_nodes_are_refused():
    node = LbpNode(Block(0, 0, 1, 1), frozenset([3]), 1.0, -1.0)
    with pytest.raises(ValueError, match="only Haar features or only local binary patterns, got both"):
        tv.Cascade((6, 6), [ACCEPT_ALL, Stage((node,), 0.0)])
    with pytest.raises(ValueError, match="stage 0: expected codes from 0 to 255, got 256"):
        tv.Cascade((6, 6), [Stage((node._replace(codes=frozenset([256])),), 0.0)])
