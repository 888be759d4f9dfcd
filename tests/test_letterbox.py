import cv2
import numpy as np
import pytest
import torch

import tvm_vision as tv
from tests.images import noise
from tvm_vision.selfcheck.samples import random_image

SIZES = [(333, 150), (160, 96), (320, 192), (480, 270), (37, 91), (1, 1), (700, 2), (3, 500), (161, 97)]

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def test_sizes_and_run_time_options(once, rng):
    for size, input_wh in zip(SIZES, [(160, 96), (131, 67), (1, 1)] * 3, strict=True):
        batch = np.stack([noise(rng, *size, 3), random_image(rng, *size, 3)])
        once.check("letterbox", batch, input_wh)
        once.check("letterbox", batch, input_wh, pad=127.5, swap_rb=False, scale=1)
    assert once.letterbox(batch[:0], (8, 6)).shape == (0, 3, 6, 8)


def test_within_a_level_of_opencv(either, rng):
    for width, height in SIZES:
        image, gain = noise(rng, width, height, 3), min(160 / width, 96 / height)
        w, h = max(round(width * gain), 1), max(round(height * gain), 1)
        expected, left, top = np.full((96, 160, 3), 114), (160 - w) // 2, (96 - h) // 2
        expected[top : top + h, left : left + w] = cv2.resize(image, (w, h))
        found = either.letterbox(image[None], (160, 96), scale=1)[0, ::-1].transpose(1, 2, 0)
        assert np.abs(found - expected).max() <= 1


@pytest.mark.parametrize(("convention", "dtype"), [("darknet", "float16"), ("top_left", "float64")])
def test_a_list_of_different_sizes(once, rng, convention, dtype):
    images = [noise(rng, *size, 3) for size in SIZES]
    for some in (images[:4], images[4:6], images[6:]):
        once.check("letterbox", some, (150, 99), letterbox=convention, dtype=dtype)


def test_antialiasing_is_pytorchs(either, rng):
    options = {"letterbox": "stretch", "mean": MEAN, "std": STD, "antialias": True}
    for size in SIZES:
        image = noise(rng, *size, 3)
        rgb = torch.from_numpy(image).permute(2, 0, 1).flip(0)[None].double() / 255
        resized = torch.nn.functional.interpolate(rgb, (67, 131), mode="bilinear", antialias=True)
        expected = (resized.numpy() - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
        np.testing.assert_allclose(either.letterbox(image, (131, 67), **options), expected, atol=1e-5)


def test_a_gray_image_fills_three_normalized_planes(once, rng):
    images = [noise(rng, 333, 150, 3)[..., 0], noise(rng, 37, 91, 3)[..., :1]]
    found = once.check("letterbox", images, (64, 48), scale=1, mean=(1, 2, 3), std=2)
    assert found[0, :, 0, 0].tolist() == [56.5, 56, 55.5]
    once.check("letterbox", images, (64, 48), std=np.float32(STD), swap_rb=False)


def test_bgra_loses_its_alpha(once, rng):
    image = rng.integers(256, size=(40, 50, 4), dtype="uint8")
    found = once.check("letterbox", image, (75, 70), mean=MEAN, std=STD)
    np.testing.assert_array_equal(found, tv.reference.letterbox(image[..., :3], (75, 70), mean=MEAN, std=STD))


def test_bgra_to_gray_is_opencvs(once, rng):
    image = rng.integers(256, size=(40, 50, 4), dtype="uint8")
    for swap_rb, code in ((True, cv2.COLOR_BGRA2GRAY), (False, cv2.COLOR_RGBA2GRAY)):
        found = once.check("letterbox", image, (50, 40), channels=1, scale=1, swap_rb=swap_rb)
        np.testing.assert_array_equal(found, cv2.cvtColor(image, code)[None, None])
    once.check("letterbox", image, (33, 33), channels=1)


def test_one_image_stretched(once, rng):
    assert once.check("letterbox", noise(rng, 50, 20, 3), (31, 64), letterbox="stretch").shape == (1, 3, 64, 31)


@pytest.mark.parametrize("convention", ["darknet", "ultralytics", "top_left", "stretch"])
def test_unletterbox_is_the_inverse(convention):
    image = np.zeros((301, 500, 3), "uint8")
    image[60:240, 100:350] = 255
    y, x = np.nonzero(tv.reference.letterbox(image, (256, 256), letterbox=convention, pad=0)[0, 0] > 0.5)
    box = np.float32([[[x.min(), y.min(), x.max() + 1, y.max() + 1]]])
    found = tv.reference.unletterbox(box, (256, 256), (500, 301), letterbox=convention)
    np.testing.assert_allclose(found[0, 0], [100, 60, 350, 240], atol=2)


def test_a_list_in_a_pytorch_graph(rng):
    images = [torch.from_numpy(noise(rng, *size, 3)) for size in SIZES[:3]]

    def fit(images):
        return tv.letterbox(images, (150, 99), letterbox="darknet", dtype=torch.float16)

    assert torch.equal(torch.compile(fit, backend="eager", fullgraph=True)(images), fit(images))


def test_normalizing_and_channels_in_a_pytorch_graph(rng):
    def preprocess(color, bgra):
        options = {"letterbox": "stretch", "mean": MEAN, "std": STD, "antialias": True}
        return tv.letterbox(color, (31, 20), **options), tv.letterbox(bgra, (31, 20), channels=1)

    images = [torch.from_numpy(random_image(rng, 50, 40, channels)) for channels in (3, 4)]
    compiled = torch.compile(preprocess, backend="eager", fullgraph=True, dynamic=True)
    assert all(map(torch.equal, compiled(*images), preprocess(*images)))


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.zeros((1, 4, 4, 3), "float32"), {}, "images: expected one of uint8, got float32"),
        (np.zeros((1, 3, 8, 8), "uint8"), {}, r"images: expected 1, 3 or 4 channels .* \[1, 3, 8, 8\]"),
        (np.zeros((2, 8, 8), "uint8"), {}, "images: expected 1, 3 or 4 channels"),
        (np.zeros((1, 1, 4, 4, 3), "uint8"), {}, r"images: expected shape \[B, H, W, 3\]"),
        (np.zeros((4, 4, 3), "uint8"), {"mean": (1, 2)}, "mean: expected one number, or one for each of 3 channels"),
        (np.zeros((4, 4, 3), "uint8"), {"std": (1, 0, 1)}, "std: expected numbers other than 0"),
        (np.zeros((4, 4, 3), "uint8"), {"channels": 2}, "channels: expected one of 1, 3"),
        (np.zeros((1, 0, 4, 3), "uint8"), {}, "images: expected at least one pixel, got 4 x 0"),
        ([np.zeros((4, 4, 3), "uint8"), np.zeros((4, 4), "uint8")], {}, r"images\[1\]: expected shape"),
        ([], {}, "images: expected a list of 1 to 64 images, got 0"),
        ([np.zeros((1, 1, 3), "uint8")] * 65, {}, "images: expected a list of 1 to 64 images, got 65"),
        (np.zeros((1, 4, 4, 3), "uint8"), {"dtype": "uint8"}, "dtype: expected one of"),
        (np.zeros((1, 4, 4, 3), "uint8"), {"letterbox": "center"}, "letterbox: expected one of"),
    ],
)
def test_wrong_arguments(images, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tv.letterbox(images, (8, 8), **options)
