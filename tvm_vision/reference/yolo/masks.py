"""Masks from prototypes. Sums are rounded in the kernels' order, so that pixels near the threshold agree."""

from collections.abc import Sequence

import numpy as np

from ..images.letterbox import covered
from ..precision import widened
from ..registry import register


@register
def prototype_masks(
    coefficients: np.ndarray, prototypes: np.ndarray, boxes: np.ndarray, input_wh: Sequence[int]
) -> np.ndarray:
    coefficients, prototypes, boxes = widened(coefficients, prototypes, boxes)
    cells = prototypes.shape[:0:-1]
    ratios = np.array(cells, boxes.dtype) / np.array(input_wh, boxes.dtype)
    logits = np.where(inside(boxes * np.tile(ratios, 2), cells), weighted_sums(coefficients, prototypes), 0)
    return upsampled(logits, input_wh, input_wh, "stretch") > 0


def weighted_sums(coefficients: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(coefficients), *prototypes.shape[1:]), prototypes.dtype)
    for weights, plane in zip(coefficients.T, prototypes, strict=True):
        sums += weights[:, None, None] * plane
    return sums


def inside(boxes: np.ndarray, size: Sequence[int]) -> np.ndarray:
    x1, y1, x2, y2 = boxes.T[:, :, None, None]
    x, y = np.arange(size[0]), np.arange(size[1])[:, None]
    return ((x1 <= x) & (x < x2)) & ((y1 <= y) & (y < y2))


def upsampled(logits: np.ndarray, input_wh: Sequence[int], image_wh: Sequence[int], letterbox: str) -> np.ndarray:
    """[K, h, w], which cover the input, at the centers of the image's pixels."""
    number = logits.dtype.type
    for input_length, length, (start, size) in zip(
        input_wh, image_wh, covered(letterbox, input_wh, image_wh), strict=True
    ):
        cells = logits.shape[2]
        ratio = number(cells) / number(input_length)
        centers = np.arange(length, dtype=number) + 0.5
        positions = ratio * (number(size) / number(length)) * centers + (number(start) * ratio - 0.5)
        weights, low = np.modf(positions.clip(0, cells - 1))
        first, second = (logits[..., np.minimum(low.astype(int) + i, cells - 1)] for i in (0, 1))
        logits = ((1 - weights) * first + weights * second).swapaxes(1, 2)
    return logits
