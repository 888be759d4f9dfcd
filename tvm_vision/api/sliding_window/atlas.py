"""Packing the levels of an image pyramid into one image, the atlas, by first-fit shelf packing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_vision.runtime.signature import check_size
from tvm_vision.tables import Level

Size = tuple[int, int]

_WIDTHS_TRIED = 24
"""How many atlas widths are tried, from the widest level's to four times that. The smallest area wins."""


class Atlas(NamedTuple):
    levels: np.ndarray
    """int32 [L, 8]: a `Level` for each size, in the order of the sizes. Their regions cover the atlas."""
    width: int
    height: int


NO_ATLAS = Atlas(np.empty((0, len(Level._fields)), "int32"), 0, 0)


def pack(sizes: Sequence[Size], border: Size = (0, 0), align: Size = (1, 1)) -> Atlas:
    """Lays out one or more sizes, largest first.

    Each region starts at a multiple of `align`, and has at least `border` pixels on each side of its image.
    """
    regions = [(_round_up(w + 2 * border[0], align[0]), _round_up(h + 2 * border[1], align[1])) for w, h in sizes]
    widest = max(width for width, _ in regions)
    layouts = [_shelve(regions, widest + 3 * widest * i // _WIDTHS_TRIED) for i in range(_WIDTHS_TRIED)]
    shelves = min(layouts, key=lambda shelves: _width(regions, shelves) * _height(regions, shelves))
    width, height = _width(regions, shelves), _height(regions, shelves)
    check_size("the pyramid", (height, width))
    levels = np.empty((len(sizes), len(Level._fields)), "int32")
    top = 0
    for shelf in shelves:
        left, bottom = 0, top + _height(regions, [shelf])
        for i in shelf:
            right = width if i == shelf[-1] else left + regions[i][0]
            levels[i] = Level(left, top, right, bottom, left + border[0], top + border[1], *sizes[i])
            left = right
        top = bottom
    return Atlas(levels, width, height)


def _shelve(regions: list[Size], width: int) -> list[list[int]]:
    """Puts each region on the first shelf that it fits."""
    shelves: list[list[int]] = []
    free_widths: list[int] = []
    for i, (needed, _) in enumerate(regions):
        shelf = next((shelf for shelf, free in enumerate(free_widths) if free >= needed), len(free_widths))
        if shelf == len(free_widths):
            shelves.append([])
            free_widths.append(width)
        shelves[shelf].append(i)
        free_widths[shelf] -= needed
    return shelves


def _width(regions: list[Size], shelves: list[list[int]]) -> int:
    return max(sum(regions[i][0] for i in shelf) for shelf in shelves)


def _height(regions: list[Size], shelves: list[list[int]]) -> int:
    return sum(max(regions[i][1] for i in shelf) for shelf in shelves)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
