"""Integral images."""

import cv2
import numpy as np
import pytest

import tvm_vision as tv
from tests.images import noise

SHAPES = [
    (1, 1),
    (24, 24),
    (64, 31),
    (5, 32),
    (1, 65),
    (65, 1),
    (255, 257),
    (9, 513),
    (17, 1025),
    (800, 170),
    (1160, 40),
    (7, 1537),
]


@pytest.mark.parametrize(("height", "width"), SHAPES)
def test_all_three_tables_equal_opencv(either, rng, height, width):
    image = noise(rng, width, height)
    plain, squared, tilted = cv2.integral3(image, sdepth=cv2.CV_32S, sqdepth=cv2.CV_64F)
    np.testing.assert_array_equal(either.integral_image(image), plain, strict=True)
    np.testing.assert_array_equal(either.integral_image(image, squared=True), squared)
    np.testing.assert_array_equal(either.integral_image(image, tilted=True), tilted, strict=True)


@pytest.mark.parametrize("tilted", [False, True])
@pytest.mark.parametrize("shape", [(9, 24, 24), (2, 3, 70, 33), (3, 19, 600), (2049, 1, 66), (2, 260, 520)])
def test_each_image_of_a_batch_is_as_it_is_alone(on, rng, shape, tilted):
    on.check("integral_image", rng.integers(256, size=shape, dtype="uint8"), tilted=tilted)


@pytest.mark.parametrize("tilted", [False, True])
@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 100), (100, 0), (0, 0)])
def test_empty_input(once, shape, tilted):
    assert not once.check("integral_image", np.zeros(shape, "uint8"), tilted=tilted).any()


@pytest.mark.parametrize(("side", "dtype"), [(181, "int32"), (182, "int64")])
def test_squares_widen_before_they_overflow(once, side, dtype):
    table = once.integral_image(np.full((side, side), 255, "uint8"), squared=True)
    assert (table.dtype, table[-1, -1]) == (dtype, (255 * side) ** 2)


@pytest.mark.parametrize(("side", "dtype"), [(2901, "int32"), (2902, "int64")])
def test_sums_widen_before_they_overflow(side, dtype):
    table = tv.integral_image(np.full((side, side), 255, "uint8"))
    assert (table.dtype, table[-1, -1]) == (dtype, 255 * side**2)


def test_a_chosen_type_wraps(once):
    table = once.check("integral_image", np.full((300, 300), 255, "uint8"), squared=True, dtype=np.int32)
    assert table[-1, -1] == (255 * 300) ** 2 - 2**32


@pytest.mark.parametrize("shape", [(2, 20, 45), (70, 90)])
def test_signed_input_and_a_narrow_table(once, rng, shape):
    once.check("integral_image", rng.integers(-(2**15), 2**15, shape, "int16"), dtype="int16")


def test_tilted_squares_of_floats(once, rng):
    once.check(
        "integral_image", rng.normal(size=(2, 21, 37)).astype("float16"), squared=True, tilted=True, tolerance=1e-13
    )


def test_masks_are_counted(rng):
    mask = rng.random((30, 41)) < 0.3
    np.testing.assert_array_equal(tv.integral_image(mask), cv2.integral(mask.astype("uint8")), strict=True)


@pytest.mark.parametrize("shape", [(20, 45), (270, 530)])
def test_floats_equal_opencv_and_a_nan_spoils_only_its_sums(once, rng, shape):
    x = rng.normal(size=shape).astype("float32")
    x[13, 35] = np.nan
    found = once.integral_image(x)
    np.testing.assert_allclose(found, cv2.integral(x, sdepth=cv2.CV_64F), atol=1e-10, rtol=0, strict=True)
    assert np.isnan(found).sum() == (shape[0] - 13) * (shape[1] - 35)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.zeros(4, "uint8"), {}, ValueError, r"x: expected shape \[..., H, W\], got \[4\]"),
        (np.zeros((2, 2), "complex64"), {}, TypeError, "x: expected one of"),
        (np.zeros((2, 2), "float32"), {"dtype": "int32"}, ValueError, "dtype: expected one of 'float64', 'float32'"),
        (np.broadcast_to(np.uint8(0), (50_000, 50_000)), {}, ValueError, "x: expected at most 2,000,000,000"),
    ],
)
def test_bad_input(x, options, error, message):
    with pytest.raises(error, match=message):
        tv.integral_image(x, **options)
