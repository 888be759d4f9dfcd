"""HOG descriptors, scores and detection. Each geometry has to be compiled, so each covers several things."""

import json

import attrs
import cv2
import numpy as np
import pytest

import tvm_vision as tv
from tests.backends import map_arrays, to_torch
from tests.images import in_order, load, needs_opencv4
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import linear_svm, random_image

STREETS = ["street600_bgr", "street100_gray"]

# name: params, window stride, channels
GEOMETRIES = {
    "small cells, window stride 4": (tv.HogParams((24, 32), (8, 8), (8, 8), (4, 4), 6, False), (4, 4), 4),
    "large cells, signed": (
        tv.HogParams((48, 64), (32, 32), (16, 16), (16, 16), 18, signed_gradient=True),
        (32, 16),
        1,
    ),
    "odd and oblong": (tv.HogParams((21, 22), (9, 10), (6, 4), (3, 5), 7, win_sigma=3), (3, 1), 3),
    "gaps between blocks": (tv.HogParams((30, 29), (6, 5), (12, 12), (6, 5), 5), (12, 24), 1),
    "too large for one kernel": (tv.HogParams((20, 40), (10, 36), (5, 4), (5, 6), 20), (5, 6), 3),
}


def opencv(params):
    """OpenCV keeps the first `l2hys_threshold` that a process uses, so only the default can be compared."""
    sizes = params.win_size, params.block_size, params.block_stride, params.cell_size
    options = params.win_sigma or -1, 0, params.l2hys_threshold, params.gamma, params.nlevels, params.signed_gradient
    return cv2.HOGDescriptor(*sizes, params.nbins, 1, *options)


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def assert_same_detections(found, expected):
    (boxes, scores), (expected_boxes, expected_scores) = in_order(*found), in_order(*expected)
    np.testing.assert_array_equal(boxes, expected_boxes)
    assert_close(scores, expected_scores, 1e-4)


def tied_colors(rng, width, height, channels):
    """So few levels that channels often tie, with gradients in different directions."""
    return (random_image(rng, width, height, channels) // 3 % 4 * 60).astype("uint8")


@pytest.fixture(scope="module")
def recorded(outside_data):
    return dict(np.load(outside_data / "hog_cv2.npz"))


@pytest.fixture
def one_opencv_thread():
    """With more, OpenCV can pair a box with another's score."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    yield
    cv2.setNumThreads(threads)


@pytest.mark.parametrize("name", STREETS)
def test_descriptors_of_real_images(either, outside_data, recorded, name):
    gamma = name.endswith("gray")
    found = either.hog(load(outside_data, name)[40:176, 100:180], tv.HogParams(gamma=gamma))
    assert_close(found, recorded[f"{name}/descriptors_gamma{gamma:d}"], 1e-5)


def test_scores_of_a_real_image(either, outside_data, recorded):
    found = either.hog_scores(load(outside_data, "street100_gray"), recorded["people_svm"])
    assert_close(found, recorded["street100_gray/window_scores"], 1e-4)


@pytest.mark.parametrize("name", STREETS)
def test_people_box_for_box(either, outside_data, recorded, name):
    image, svm = load(outside_data, name), recorded["people_svm"]
    settings = json.loads(str(recorded[f"{name}/params"]))
    options = {key: settings[key] for key in ("win_stride", "padding", "scale", "hit_threshold")}
    for prefix, threshold in (("raw_", 0), ("", 2)):
        found = either.hog_detect(image, svm, group_threshold=threshold, **options)
        assert_same_detections(found, (recorded[f"{name}/{prefix}boxes"], recorded[f"{name}/{prefix}scores"]))


@needs_opencv4
@pytest.mark.parametrize("name", GEOMETRIES)
def test_the_reference_describes_as_opencv_does(rng, name):
    params, stride, channels = GEOMETRIES[name]
    for image in (random_image(rng, 87, 70, channels), tied_colors(rng, 75, 66, channels)):
        expected = opencv(params).compute(np.ascontiguousarray(image[..., :3]), stride)
        assert_close(tv.reference.hog(image, params, win_stride=stride).ravel(), expected.ravel(), 1e-5)


@needs_opencv4
@pytest.mark.usefixtures("one_opencv_thread")
@pytest.mark.parametrize("name", GEOMETRIES)
def test_the_reference_detects_as_opencv_does(rng, name):
    params, stride, channels = GEOMETRIES[name]
    image, svm = tied_colors(rng, 113, 90, channels), linear_svm(rng, params.descriptor_size)
    detector = opencv(params)
    detector.setSVMDetector(svm)
    # OpenCV can round a padding up only to a power of two.
    padding = tuple(5 if step & step - 1 == 0 else 0 for step in np.gcd(stride, params.block_stride))
    for group in (0, 1):
        expected = detector.detectMultiScale(np.ascontiguousarray(image[..., :3]), -0.3, stride, padding, 1.1, group)
        options = {
            "scale": 1.1,
            "win_stride": stride,
            "padding": padding,
            "hit_threshold": -0.3,
            "group_threshold": group,
        }
        assert_same_detections(tv.reference.hog_detect(image, svm, params, **options), expected)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_other_geometries(on, rng, name):
    params, stride, channels = GEOMETRIES[name]
    batch = np.stack([random_image(rng, 303, 67, channels), tied_colors(rng, 303, 67, channels)])
    if name.startswith(("odd", "gaps", "too")):
        on.check("hog", batch, params, win_stride=stride, order="rows", tolerance=1e-5)
    else:
        on.check(
            "hog_scores", batch, linear_svm(rng, params.descriptor_size), params, win_stride=stride, tolerance=1e-5
        )


@pytest.mark.parametrize("name", ["odd and oblong", "too large for one kernel"])
def test_every_window_of_a_padded_pyramid(once, rng, name):
    params, stride, channels = GEOMETRIES[name]
    options = {"scale": 1.3, "win_stride": stride, "padding": (7, 2), "hit_threshold": -np.inf, "group_threshold": 0}
    image, svm = tied_colors(rng, 93, 70, channels), linear_svm(rng, params.descriptor_size)
    assert len(once.check("hog_detect", image, svm, params, tolerance=1e-5, **options)[0]) > 100


def test_a_pyramid_of_many_windows(once, rng):
    params, stride, channels = GEOMETRIES["odd and oblong"]
    options = {"scale": 1.3, "win_stride": stride, "hit_threshold": 0.25, "group_threshold": 0}
    image, svm = random_image(rng, 200, 700, channels), linear_svm(rng, params.descriptor_size)
    assert len(once.check("hog_detect", image, svm, params, tolerance=1e-5, **options)[0]) > 1024


@pytest.mark.parametrize("offset", [0, 1])
def test_alpha_is_ignored_wherever_the_image_starts(once, rng, offset):
    image, svm = random_image(rng, 90, 150, 4), linear_svm(rng)
    memory = np.concatenate([np.zeros(offset, "uint8"), image.ravel()])
    moved = (to_torch(memory) if once.name == "gpu" else memory)[offset:].reshape(image.shape)
    found = map_arrays(
        place_of(moved, "image").to_numpy, tv.hog_detect(moved, svm, hit_threshold=-9, group_threshold=0)
    )
    assert_same(found, tv.reference.hog_detect(image[..., :3], svm, hit_threshold=-9, group_threshold=0), 1e-5)


@pytest.mark.parametrize(
    ("width", "height"), [(64, 128), (255, 129), (256, 135), (257, 136), (329, 137), (513, 184), (71, 1025)]
)
def test_sizes_beside_a_tile(on, rng, width, height):
    image = random_image(rng, width, height)
    on.check("hog", image, tolerance=1e-5)
    on.check("hog_scores", image, linear_svm(rng), tolerance=1e-5)


def test_a_batch_of_crops_long_enough_for_strips_of_many_rows(once, rng):
    crops, svm = np.stack([random_image(rng, 64, 128, 1) for _ in range(60)]), linear_svm(rng)
    descriptors = once.check("hog", crops, tolerance=1e-5)
    assert descriptors.shape == (60, 1, tv.HogParams().descriptor_size)
    assert_close(once.hog_scores(crops, svm)[:, 0], descriptors @ svm[:-1] + svm[-1], 1e-5)
    np.testing.assert_array_equal(once.hog(crops[59]), descriptors[59])


def test_a_flat_image_scores_the_bias_and_a_score_at_the_threshold_is_a_hit(once, rng):
    flat, svm = np.full((128, 72), 200, "uint8"), linear_svm(rng)
    assert not once.hog(flat).any()
    boxes, scores = once.hog_detect(flat, svm, hit_threshold=svm[-1], group_threshold=0)
    assert (boxes.tolist(), scores.tolist()) == ([[0, 0, 64, 128], [8, 0, 64, 128]], [svm[-1]] * 2)
    assert not len(once.hog_detect(flat, svm, hit_threshold=np.nextafter(svm[-1], 1), group_threshold=0)[0])


@pytest.mark.parametrize(("width", "height"), [(63, 200), (200, 127), (1, 1), (0, 300)])
def test_an_image_smaller_than_the_window(once, rng, width, height):
    image, svm = random_image(rng, width, height), linear_svm(rng)
    assert once.check("hog", image).shape == (0, 3780)
    assert once.check("hog_scores", image, svm).size == 0
    assert [part.shape for part in once.check("hog_detect", image, svm, hit_threshold=-9)] == [(0, 4), (0,)]


def test_an_empty_batch(once, rng):
    batch = np.zeros((0, 136, 80, 1), "uint8")
    assert once.check("hog", batch).shape == (0, 6, 3780)
    assert once.check("hog_scores", batch, linear_svm(rng)).shape == (0, 2, 3)


def test_padding_lets_a_small_image_hold_a_window(once, rng):
    options = {"padding": (30, 64), "hit_threshold": -9, "group_threshold": 0}
    assert len(once.check("hog_detect", random_image(rng, 9, 20), linear_svm(rng), tolerance=1e-5, **options)[0]) == 6


def test_thresholds_scales_and_sizes_compile_nothing(once, rng, monkeypatch):
    svm = linear_svm(rng)
    once.hog_detect(random_image(rng, 64, 128), svm)
    monkeypatch.setattr("tvm_vision.api.call.load_or_build", lambda *_: pytest.fail("another module was needed"))
    params = tv.HogParams(l2hys_threshold=0.1, nlevels=3)
    for options in (
        {"scale": 1, "hit_threshold": -0.3},
        {"scale": 1.1, "padding": (8, 8), "hit_threshold": -0.2, "group_threshold": 1},
    ):
        assert len(once.check("hog_detect", random_image(rng, 170, 200), svm, params, tolerance=1e-5, **options)[0])


def test_an_svm_as_a_list_or_a_column(once, rng):
    image, svm = random_image(rng, 80, 130), linear_svm(rng)
    for other in (svm.tolist(), svm[:, None]):
        np.testing.assert_array_equal(once.hog_scores(image, other), once.hog_scores(image, svm))


def test_params_are_values():
    params = tv.HogParams(win_size=[48, np.int64(96)], win_sigma=-1)
    assert {params} == {attrs.evolve(tv.HogParams(), win_size=(48, 96))}
    assert params.descriptor_size == 5 * 11 * 36
    with pytest.raises(AttributeError):
        params.nbins = 6


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"win_size": (60, 128)}, "win_size: expected a width of the block's 16 plus .* 8, such as 56 or 64, got 60"),
        ({"win_size": (64, 8)}, "win_size: expected a height .* such as 16 or 24, got 8"),
        ({"cell_size": (8, 6)}, "block_size: expected a height that is a multiple of the cell's 6, got 16"),
        ({"block_stride": (0, 8)}, "block_stride: expected an integer from 1"),
        ({"win_size": (64, 8192)}, "win_size: expected at most 4096"),
        ({"cell_size": 8}, r"cell_size: expected \(width, height\), got 8"),
        ({"win_size": (4096, 4096), "block_stride": (1, 1), "cell_size": (1, 1)}, "a descriptor: expected at most"),
        ({"nbins": 0}, "nbins: expected an integer from 1 to 256, got 0"),
        ({"win_sigma": 0}, "win_sigma: expected a positive number"),
        ({"l2hys_threshold": np.nan}, "l2hys_threshold: expected a number"),
    ],
    ids=str,
)
def test_geometry_that_does_not_fit(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tv.HogParams(**fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"svm": np.zeros(3780)}, r"svm: expected 3781 values, 3780 weights and the bias, got shape \[3780\]"),
        ({"image": np.zeros((128, 64), "float32")}, "image: expected one of uint8, got float32"),
        ({"image": np.zeros((3, 128, 64), "uint8")}, "image: expected 1, 3 or 4 channels last, got 64"),
        ({"image": np.zeros((2, 128, 64, 1), "uint8")}, "image: expected one image"),
        ({"params": (64, 128)}, "params: expected HogParams, got tuple"),
        ({"win_stride": (8, 0)}, "win_stride: expected an integer from 1"),
        ({"padding": (-1, 0)}, "padding: expected an integer from 0"),
        ({"scale": 0.9}, "scale: expected a number of at least 1, got 0.9"),
        ({"hit_threshold": np.nan}, "hit_threshold: expected a number"),
        ({"group_threshold": 1.5}, "group_threshold: expected an integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tv.hog_detect(**{"image": np.zeros((128, 64), "uint8"), "svm": np.zeros(3781)} | change)
