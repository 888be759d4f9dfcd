"""The scales that a HOG detector scans, as in OpenCV's detectMultiScale."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tvm_vision.tables import HOG_MARGIN, Level

from ..sliding_window.atlas import NO_ATLAS, Atlas, Size, pack
from ..sliding_window.grids import Grids, grids_of


def _pyramid(
    size: Size, window: Size, win_stride: Size, pad_x: int, pad_y: int, scale: float, nlevels: int
) -> tuple[Atlas, np.ndarray]:
    """The levels to scan, and each one's scale factor. There are none if even the padded image holds no window."""
    if 0 in size or size[0] + 2 * pad_x < window[0] or size[1] + 2 * pad_y < window[1]:
        return NO_ATLAS, np.empty(0)
    scales, sizes = [1.0], [size]
    while scale > 1 and len(scales) < nlevels:
        factor = scales[-1] * scale
        width, height = round(size[0] / factor), round(size[1] / factor)
        if width < window[0] or height < window[1]:
            break
        scales.append(factor)
        sizes.append((width, height))
    return pack(sizes, (pad_x + HOG_MARGIN, pad_y + HOG_MARGIN), win_stride), np.array(scales)


class Plan(NamedTuple):
    atlas: Atlas
    grids: Grids
    windows: int


@functools.lru_cache(maxsize=64)
def plan_windows(
    size: Size, window: Size, win_stride: Size, block_stride: Size, padding: Size, scale: float, nlevels: int
) -> Plan:
    """The atlas of an image's pyramid, and where each level's windows are among the atlas's scores."""
    pad_x, pad_y = _padding(padding, win_stride, block_stride)
    atlas, scales = _pyramid(size, window, win_stride, pad_x, pad_y, scale, nlevels)
    levels = [Level(*level) for level in atlas.levels.tolist()]

    def windows_in(pixels: int, axis: int) -> int:
        return (pixels - window[axis]) // win_stride[axis] + 1

    counts = [(windows_in(level.width + 2 * pad_x, 0), windows_in(level.height + 2 * pad_y, 1)) for level in levels]
    across = windows_in(atlas.width - 2 * HOG_MARGIN, 0)
    starts = [level.top // win_stride[1] * across + level.left // win_stride[0] for level in levels]
    return Plan(atlas, *grids_of(counts, (-pad_x, -pad_y), [win_stride] * len(levels), window, scales, starts))


def _padding(requested: Size, win_stride: Size, block_stride: Size) -> list[int]:
    steps = map(math.gcd, win_stride, block_stride)
    return [-(-pad // step) * step for pad, step in zip(requested, steps, strict=True)]
