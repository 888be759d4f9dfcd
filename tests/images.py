"""Images for the detectors' tests, and the OpenCV that they are compared with."""

import cv2
import pytest
import skimage.data
from PIL import Image

PORTRAIT = Image.fromarray(skimage.data.astronaut()[20:220, 120:360])

needs_opencv4 = pytest.mark.skipif(
    not hasattr(cv2, "HOGDescriptor"), reason="OpenCV 5 has no HOG, cascades or grouping"
)


def load(outside_data, name):
    """One of the real images: uint8 [H, W], or [H, W, 3] in BGR order."""
    return cv2.imread(str(outside_data / "images" / f"{name}.png"), cv2.IMREAD_UNCHANGED)


def noise(rng, width, height, *channels):
    return rng.integers(256, size=(height, width, *channels), dtype="uint8")


def in_order(boxes, *columns):
    """Boxes, and values that go with them, sorted by box: OpenCV's order depends on its threads."""
    order = sorted(range(len(boxes)), key=lambda i: (*boxes[i], *(column[i] for column in columns)))
    return boxes[order], *(column[order] for column in columns)
