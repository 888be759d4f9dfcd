"""OpenCV 4's cascade files, and its detector."""

import os
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.images import in_order

FOLDER = Path(os.environ.get("HAARCASCADES") or cv2.data.haarcascades)
SHIPPED = sorted(path.stem.removeprefix("haarcascade_") for path in FOLDER.glob("haarcascade_*.xml"))


def shipped(name):
    if name not in SHIPPED:
        pytest.skip("needs OpenCV 4's cascade files: install it, or set HAARCASCADES")
    return FOLDER / f"haarcascade_{name}.xml"


def assert_as_opencv(found, path, image, scale=1.1, min_neighbors=3, min_size=(0, 0), max_size=(0, 0)):
    """Returns the number of boxes."""
    detector = cv2.CascadeClassifier(str(path))
    boxes, neighbors = detector.detectMultiScale2(image, scale, min_neighbors, 0, min_size, max_size)
    np.testing.assert_equal(in_order(*found), in_order(np.reshape(boxes, (-1, 4)), np.ravel(neighbors)))
    return len(boxes)
