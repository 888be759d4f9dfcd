"""The sliding windows of an image pyramid: a grid on each level."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_vision.tables import Grid

from .atlas import Size


class Grids(NamedTuple):
    table: np.ndarray
    """int32 [L, 10]: a `Grid` for each level."""
    scales: np.ndarray
    """[L]: each level's scale factor, in image pixels per level pixel."""
    lines: int
    """The number of rows of windows, over all levels."""


def grids_of(
    counts: Sequence[Size], origin: Size, steps: Sequence[Size], window: Size, scales: np.ndarray, starts: Sequence[int]
) -> tuple[Grids, int]:
    """Builds the grids from each level's columns and rows of windows. Also returns the total number of windows."""
    table = np.empty((len(scales), len(Grid._fields)), "int32")
    first_row = 0
    boxes = np.rint(np.array(window, scales.dtype) * scales[:, None])
    for level, (columns, rows) in enumerate(counts):
        table[level] = Grid._make((first_row, rows, columns, *origin, *steps[level], *boxes[level], starts[level]))
        first_row += rows
    return Grids(table, scales, first_row), sum(columns * rows for columns, rows in counts)
