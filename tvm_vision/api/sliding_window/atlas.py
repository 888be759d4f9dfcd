"""Where each level of a pyramid lies in the one image that holds them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_vision.runtime.signature import check_size
from tvm_vision.tables import Level

Size = tuple[int, int]

_WIDTHS_TRIED = 24


class Atlas(NamedTuple):
    levels: np.ndarray
    """int32 [L, 8]: a `Level` for each size, in the order of the sizes. Their frames cover the atlas."""
    width: int
    height: int


NO_ATLAS = Atlas(np.empty((0, len(Level._fields)), "int32"), 0, 0)


def pack(sizes: Sequence[Size], border: Size = (0, 0), align: Size = (1, 1)) -> Atlas:
    """Lays out one or more sizes, largest first.

    Each frame starts at a multiple of `align`, and has at least `border` pixels on each side of its image.
    """
    frames = [(_round_up(w + 2 * border[0], align[0]), _round_up(h + 2 * border[1], align[1])) for w, h in sizes]
    widest = max(width for width, _ in frames)
    layouts = [_shelve(frames, widest + 3 * widest * i // _WIDTHS_TRIED) for i in range(_WIDTHS_TRIED)]
    shelves = min(layouts, key=lambda shelves: _width(frames, shelves) * _height(frames, shelves))
    width, height = _width(frames, shelves), _height(frames, shelves)
    check_size("the pyramid", (height, width))
    levels, top = np.empty((len(sizes), len(Level._fields)), "int32"), 0
    for shelf in shelves:
        left, bottom = 0, top + _height(frames, [shelf])
        for i in shelf:
            right = width if i == shelf[-1] else left + frames[i][0]
            levels[i] = Level(left, top, right, bottom, left + border[0], top + border[1], *sizes[i])
            left = right
        top = bottom
    return Atlas(levels, width, height)


def _shelve(frames: list[Size], width: int) -> list[list[int]]:
    """Puts each frame on the first shelf that has room for it."""
    shelves: list[list[int]] = []
    room: list[int] = []
    for i, (needed, _) in enumerate(frames):
        shelf = next((shelf for shelf, free in enumerate(room) if free >= needed), len(room))
        if shelf == len(room):
            shelves.append([])
            room.append(width)
        shelves[shelf].append(i)
        room[shelf] -= needed
    return shelves


def _width(frames: list[Size], shelves: list[list[int]]) -> int:
    return max(sum(frames[i][0] for i in shelf) for shelf in shelves)


def _height(frames: list[Size], shelves: list[list[int]]) -> int:
    return sum(max(frames[i][1] for i in shelf) for shelf in shelves)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
