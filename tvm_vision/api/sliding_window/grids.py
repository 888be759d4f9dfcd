"""The windows of a whole pyramid: a grid on each level."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_vision.tables import Grid

from .atlas import Size


class Grids(NamedTuple):
    table: np.ndarray
    """int32 [L, 10]: a `Grid` for each level."""
    scales: np.ndarray
    """[L]: how many of the image's pixels one of each level's stands for."""
    lines: int


def grids_of(
    counts: Sequence[Size], origin: Size, steps: Sequence[Size], window: Size, scales: np.ndarray, starts: Sequence[int]
) -> tuple[Grids, int]:
    """From each level's columns and rows of windows. Also returns the number of all windows."""
    table, line = np.empty((len(scales), len(Grid._fields)), "int32"), 0
    boxes = np.rint(np.array(window, scales.dtype) * scales[:, None])
    for level, (columns, rows) in enumerate(counts):
        table[level] = Grid._make((line, rows, columns, *origin, *steps[level], *boxes[level], starts[level]))
        line += rows
    return Grids(table, scales, line), sum(columns * rows for columns, rows in counts)
