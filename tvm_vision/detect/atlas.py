"""Where each level of a pyramid lies in the one picture that holds them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_vision.runtime.signature import check_size

Size = tuple[int, int]

_WIDTHS_TRIED = 24


class Level(NamedTuple):
    """A row of the table of levels, in atlas pixels.

    The slots, [left, right) x [top, bottom), cover the atlas and do not overlap. Each holds a resized picture at
    (x, y), and that picture's reflection everywhere else.
    """

    left: int
    top: int
    right: int
    bottom: int
    x: int
    y: int
    width: int
    height: int


class Atlas(NamedTuple):
    levels: np.ndarray
    """int32 [L, 8]: a `Level` for each size, in the order of the sizes."""
    width: int
    height: int


def pack(sizes: Sequence[Size], border: Size = (0, 0), align: Size = (1, 1)) -> Atlas:
    """Lays out one or more falling sizes. Each slot starts at a multiple of `align`, `border` before its picture."""
    slots = [(_round_up(w + 2 * border[0], align[0]), _round_up(h + 2 * border[1], align[1])) for w, h in sizes]
    widest = max(width for width, _ in slots)
    layouts = [_shelve(slots, widest + 3 * widest * i // _WIDTHS_TRIED) for i in range(_WIDTHS_TRIED)]
    shelves = min(layouts, key=lambda shelves: _width(slots, shelves) * _height(slots, shelves))
    width, height = _width(slots, shelves), _height(slots, shelves)
    check_size("the pyramid", (height, width))
    levels, top = np.empty((len(sizes), len(Level._fields)), "int32"), 0
    for shelf in shelves:
        left, bottom = 0, top + _height(slots, [shelf])
        for i in shelf:
            right = width if i == shelf[-1] else left + slots[i][0]
            levels[i] = Level(left, top, right, bottom, left + border[0], top + border[1], *sizes[i])
            left = right
        top = bottom
    return Atlas(levels, width, height)


def _shelve(slots: list[Size], width: int) -> list[list[int]]:
    """Puts each slot on the first shelf that has room for it."""
    shelves: list[list[int]] = []
    room: list[int] = []
    for i, (needed, _) in enumerate(slots):
        shelf = next((shelf for shelf, free in enumerate(room) if free >= needed), len(room))
        if shelf == len(room):
            shelves.append([])
            room.append(width)
        shelves[shelf].append(i)
        room[shelf] -= needed
    return shelves


def _width(slots: list[Size], shelves: list[list[int]]) -> int:
    return max(sum(slots[i][0] for i in shelf) for shelf in shelves)


def _height(slots: list[Size], shelves: list[list[int]]) -> int:
    return sum(max(slots[i][1] for i in shelf) for shelf in shelves)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
