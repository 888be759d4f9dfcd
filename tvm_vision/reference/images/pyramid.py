"""OpenCV's exact bilinear resizing."""

import numpy as np


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A uint8 [H, W] or [H, W, C] image at another (width, height), as by INTER_LINEAR_EXACT."""
    values = image.astype("int64")
    for axis, length in ((1, size[0]), (0, size[1])):
        last = image.shape[axis] - 1
        position = np.clip(1 / (length / image.shape[axis]) * (np.arange(length) + 0.5) - 0.5, 0, last)
        before = np.floor(position).astype(int)
        weight = np.rint((position - before) * 256).astype(int).reshape(-1, *[1] * (image.ndim - 1 - axis))
        values = values.take(before, axis) * (256 - weight) + values.take(np.minimum(before + 1, last), axis) * weight
    return ((values + 32768) // 65536).astype("uint8")
