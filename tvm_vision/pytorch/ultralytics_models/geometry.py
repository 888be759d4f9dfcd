"""Where Ultralytics puts an image in the network's input, and its way back to the image's pixels."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_vision.families import Layout

Size = tuple[int, int]

ROW_COLUMNS = 6
"""A row begins with four coordinates, a score and a class. A mask's weights, the keypoints or an angle follow."""


class Content(NamedTuple):
    """The part of an input that an image covers."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def of(cls, image_wh: Size, input_wh: Size) -> "Content":
        gain = min(input_wh[0] / image_wh[0], input_wh[1] / image_wh[1])
        width, height = (max(round(side * gain), 1) for side in image_wh)
        return cls((input_wh[0] - width) // 2, (input_wh[1] - height) // 2, width, height)


@functools.lru_cache(64)
def rectangular_input(image_wh: Size, largest_wh: Size, stride: int) -> tuple[Size, bool]:
    """The input of `rect=True`, which has less than a stride of padding, and whether the image fills all of it."""
    content = Content.of(image_wh, largest_wh)[2:]
    width, height = (side + (largest - side) % stride for side, largest in zip(content, largest_wh, strict=True))
    return (width, height), (width, height) == content


def way_back(layout: Layout, columns: int, input_wh: Size, image_sizes: Sequence[Size]) -> np.ndarray:
    """[4, B, 1, columns]: what to subtract from a row, what to divide it by, and the bounds to clip it to."""
    table = np.empty((4, len(image_sizes), 1, columns), "float32")
    table.T[:] = 0, 1, -math.inf, math.inf
    x_columns = [0, 2]
    if layout.task == "pose":
        x_columns += range(ROW_COLUMNS, columns, layout.keypoint_shape[1])
    for number, image_wh in enumerate(image_sizes):
        content = Content.of(image_wh, input_wh)
        terms = table[:, number, 0].T
        for axis, length in enumerate(image_wh):
            pad = content[axis]
            gain = content[2 + axis] / length
            if layout.task == "obb":
                terms[[axis, 2 + axis], :2] = (pad, gain), (0, gain)
            else:
                terms[np.add(x_columns, axis)] = pad, gain, 0, length
    return table
