"""Haar features and decision stumps."""

import numpy as np
import pytest
from skimage import feature as skimage

import tvm_vision as tv
from tests.backends import map_arrays, to_numpy, to_torch
from tvm_vision.api.call import call
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.samples.cascades import stump_inputs, textures


def unchecked(backend, operator, *arguments):
    """An operator without the checks that only the CPU can afford."""
    is_gpu = backend.name == "gpu"
    arguments = map_arrays(to_torch, arguments) if is_gpu else arguments
    results = call(place_of(arguments[0], "x"), operator, *arguments)
    return map_arrays(to_numpy, results) if is_gpu else results


@pytest.mark.parametrize(
    ("size", "count"), [((19, 19), 63_960), ((24, 24), 162_336), ((2, 1), 1), ((1, 1), 0), ((0, 5), 0)]
)
def test_the_number_of_features(size, count):
    assert tv.haar_feature_set(*size).shape == (count, 2, 2, 4)


def test_the_feature_set_equals_the_reference():
    np.testing.assert_array_equal(tv.haar_feature_set(7, 10), tv.reference.haar_feature_set(7, 10), strict=True)


def test_every_feature_equals_scikit_image_in_its_order(either, rng):
    patches = rng.integers(256, size=(3, 7, 9), dtype="uint8")
    expected = [skimage.haar_like_feature(patch.cumsum(0, int).cumsum(1), 0, 0, 9, 7) for patch in patches]
    found = either.haar_features(either.integral_image(patches), tv.haar_feature_set(9, 7))
    np.testing.assert_array_equal(found, np.transpose(expected))


def test_features_of_real_faces(either, outside_data):
    case = np.load(outside_data / "haar_skimage.npz")
    found = either.haar_features(either.integral_image(case["patches"]), case["feats"].astype("int32"))
    np.testing.assert_array_equal(found, case["values"], strict=True)


def any_rectangles(rng, count, width, height):
    """Features whose corners coincide in every way, and in none."""
    edges = np.sort(rng.integers((width + 1, height + 1), size=(count, 2, 2, 2, 2)), 3)
    features = np.concatenate([edges[..., 0, :], edges[..., 1, :] - edges[..., 0, :]], -1).astype("int32")
    features[::3, 0, 1] = features[::3, 0, 0]
    return features


@pytest.mark.parametrize(
    ("samples", "width", "height"), [(1, 2, 2), (129, 19, 19), (257, 3, 5), (122, 24, 24), (33, 40, 30), (35, 90, 41)]
)
def test_any_rectangles_on_any_window(on, rng, samples, width, height):
    integral = rng.integers(-(2**31), 2**31, (samples, height + 1, width + 1), "int32")
    on.check("haar_features", integral, any_rectangles(rng, 70, width, height))


@pytest.mark.parametrize(("features", "samples"), [(140_000, 1), (1, 66_000), (0, 4), (4, 0)])
def test_counts_beyond_16_bits_and_of_none(once, rng, features, samples):
    integral = tv.reference.integral_image(textures(rng, samples, 4, 3), channels_last=False)
    once.check("haar_features", integral, any_rectangles(rng, features, 4, 3))


def test_features_may_be_a_list():
    integral = tv.integral_image(np.uint8([[[3, 10]]]))
    assert tv.haar_features(integral, tv.haar_feature_set(2, 1).tolist()).tolist() == [[7]]


@pytest.mark.parametrize("side", [4, 50])
def test_wild_rectangles_stay_within_the_table(once, rng, side):
    features = rng.choice(np.int32([-(2**31), -1, 0, 3, 255, 2**31 - 1]), (200, 2, 2, 4))
    (values,) = unchecked(once, "haar_features", np.full((5, side, side), 7, "int32"), features)
    assert not values.any()


@pytest.mark.parametrize("rectangle", [(3, 0, 2, 1), (0, 1, 1, 3), (-1, 0, 2, 1), (2, 2, -1, 1), (2**32, 0, 1, 1)])
def test_a_rectangle_out_of_range_is_refused(rectangle):
    features = np.zeros((3, 2, 2, 4), "int64")
    features[2, 1, 0] = rectangle
    with pytest.raises(ValueError, match=r"features: expected rectangles within 4 x 3 pixels, .* in feature 2"):
        tv.haar_features(np.zeros((1, 4, 5), "int32"), features)


def test_a_value_past_int32_is_refused():
    integral = np.zeros((1, 201, 201), "int64")
    integral[0, 1:, 1:] = np.full((200, 200), 65535).cumsum(0).cumsum(1)
    features = np.zeros((1, 2, 2, 4), "int32")
    features[0, 0, 0] = 0, 0, 200, 200
    with pytest.raises(ValueError, match="integral: expected features whose values fit int32, got 2621400000"):
        tv.haar_features(integral, features)
    features[0, 1, 0] = 0, 0, 200, 199
    assert tv.haar_features(integral, features).tolist() == [[200 * 65535]]


def test_bad_feature_input():
    with pytest.raises(TypeError, match=r"features: expected one of .* got float64"):
        tv.haar_features(np.zeros((1, 4, 5), "int32"), np.zeros((1, 2, 2, 4)))
    with pytest.raises(ValueError, match="integral: expected at least one row"):
        tv.haar_features(np.zeros((1, 0, 5), "int32"), np.zeros((1, 2, 2, 4), "int32"))
    with pytest.raises(ValueError, match="the features of a 500 x 500 window: expected at most"):
        tv.haar_feature_set(500, 500)


def errors_of(values, labels, weights, threshold, polarity):
    return ((polarity * values < polarity * threshold) != labels) @ weights


@pytest.mark.parametrize(
    ("values", "labels", "weights", "expected"),
    [
        ([1, 2, 3, 4], [0, 0, 1, 0], [0.05, 0.05, 0.45, 0.45], (3.5, 1, 0.1)),
        ([1, 2, 2, 3], [1, 1, 0, 0], [0.25] * 4, (1.5, 1, 0.25)),
        ([4, 3, 2, 1], [1, 1, 0, 0], [1, 2, 3, 4], (2.5, -1, 0)),
        ([5, 5, 5], [1, 0, 1], [1, 1, 1], (0, -1, 1)),
        ([-7, 0], [0, 0], [0, 0], (-14, 1, 0)),
        ([], [], [], (0, 1, 0)),
    ],
)
def test_known_stumps(either, values, labels, weights, expected):
    values = np.int32([values])
    stumps = either.best_stumps(values, values.argsort(stable=True), labels, weights)
    assert np.concatenate(stumps).tolist() == pytest.approx(expected, abs=1e-15)


@pytest.mark.parametrize(("samples", "spread"), [(1, 5), (31, 2), (150, 30)])
def test_no_stump_does_better(either, rng, samples, spread):
    values, order, labels, weights = stump_inputs(rng, 20, samples, spread)
    for row, *stump, error in zip(values, *either.best_stumps(values, order, labels, weights), strict=True):
        assert errors_of(row, labels, weights, *stump) == pytest.approx(error, abs=1e-14)
        thresholds = np.concatenate([row - 0.5, row + 0.5])[:, None]
        assert error <= min(errors_of(row, labels, weights, thresholds, sign).min() for sign in (1, -1)) + 1e-14


@pytest.mark.parametrize("equal_weights", [False, True])
@pytest.mark.parametrize(
    ("features", "samples", "spread"),
    [(0, 5, 1), (140, 33, 9), (4300, 2, 1), (5, 1024, 0.6), (5, 1025, 300), (4, 7000, 30), (3, 66_000, 30)],
)
def test_stumps_equal_the_reference(on, rng, features, samples, spread, equal_weights):
    values, order, labels, weights = stump_inputs(rng, features, samples, spread)
    on.check("best_stumps", values, order, labels, np.ones(samples) if equal_weights else weights)


def test_more_features_than_16_bits_count(rng):
    inputs = stump_inputs(rng, 66_000, 4)
    stumps = tv.best_stumps(*inputs)
    expected = tv.reference.best_stumps(inputs[0][-600:], inputs[1][-600:], *inputs[2:])
    np.testing.assert_array_equal(np.array(stumps)[:, -600:], expected)


def test_floats_with_nothing_between_them_and_other_types(once):
    values = np.array([[1, np.nextafter(1, 2)], [np.nextafter(1, 2), 1], [-1.7e308, 1.7e308]])
    labels, weights = np.array([True, False]), np.float32([1e-30, 3e-30])
    stumps = once.check("best_stumps", values, values.argsort().astype("int16"), labels, weights)
    assert not errors_of(values, labels, weights, stumps.threshold[:, None], stumps.polarity[:, None]).any()


@pytest.mark.parametrize("samples", [100, 21_000])
def test_a_wild_order_and_wild_weights_stay_within_bounds(once, rng, samples):
    values, _, labels, _ = stump_inputs(rng, 3, samples)
    order = rng.choice([-(2**63), -1, 5, samples, 2**31, 2**63 - 1], values.shape)
    # A module refuses weights on the host that are not finite. Those on a GPU it cannot look at.
    wild = [-1, 0.5, 1e300, -1e308, 5e-324] + [np.nan, np.inf] * (once.name == "gpu")
    for weights in (rng.choice(wild, samples), np.ones(samples)):
        threshold, polarity, _ = unchecked(once, "best_stumps", values, order, labels, weights)
        assert set(polarity) <= {1, -1}
        assert (np.abs(threshold) <= 2 * np.abs(values).max()).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"order": np.array([[0, 3, 1]])}, ValueError, "order: expected indices from 0 to 2, got 3"),
        ({"order": np.array([[0, -1, 1]])}, ValueError, "order: expected indices from 0 to 2, got -1"),
        ({"order": np.array([[0, 1]])}, ValueError, r"order: expected shape \[1, 3\]"),
        ({"order": np.zeros((1, 3))}, TypeError, "order: expected one of"),
        ({"labels": [1, -1, 1]}, ValueError, "labels: expected 0 or 1, got -1"),
        ({"weights": [1, -2, 1]}, ValueError, "weights: expected finite numbers of at least 0, got -2"),
        ({"weights": [1, np.nan, 1]}, ValueError, "weights: expected finite numbers"),
        ({"weights": [1, 1]}, ValueError, r"weights: expected shape \[3\]"),
        ({"values": np.array([[1, 2, np.nan]])}, ValueError, "values: expected finite numbers, got nan"),
    ],
)
def test_bad_stump_input(changes, error, message):
    good = {"values": np.int32([[1, 2, 3]]), "order": np.array([[0, 1, 2]]), "labels": [0, 1, 1], "weights": [1, 1, 1]}
    with pytest.raises(error, match=message):
        tv.best_stumps(**good | changes)
