"""What a detector returns."""

from typing import NamedTuple

import numpy as np


class _Fields(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


class Found(_Fields):
    """One image's detections, best first. It unpacks as its first three fields, and the others are read by name."""

    boxes: np.ndarray
    """float32 [K, 4] as x1, y1, x2, y2, in the image's pixels. For a rotated box, its upright bounds."""
    scores: np.ndarray
    """float32 [K]"""
    labels: np.ndarray
    """Strings [K]: the name of each one's class, or its number if the model has no names."""
    classes: np.ndarray | None = None
    """int32 [K]"""
    masks: np.ndarray | None = None
    """bool [K, H, W], of the image's size. None unless the task is "segment"."""
    keypoints: np.ndarray | None = None
    """float32 [K, P, 2 or 3] as x, y and perhaps a confidence. None unless the task is "pose"."""
    rotated_boxes: np.ndarray | None = None
    """float32 [K, 5] in the format "cxcywhr", not clipped. None unless the task is "obb"."""


def corners(rotated_boxes: np.ndarray) -> np.ndarray:
    """[K, 4, 2], in order round each box."""
    x, y, width, height, degrees = rotated_boxes.T[..., None]
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    signs = np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]], "float32")
    along, across = width / 2 * signs[0], height / 2 * signs[1]
    return np.stack([x + along * cos + across * sin, y - along * sin + across * cos], axis=-1)
