"""The constants and tables that detectors use on the host and kernels read. A field is a number or a TIR expression.

They are defined outside `ops`, so that a detector whose modules are cached runs without importing TVM.
"""

from typing import Any, NamedTuple

TILE = 32
"""The number of windows along each side of a cascade's tile. One row's hits are the bits of a 32-bit word."""

HOG_MARGIN = 1
"""A level's border in HOG's atlas is this much wider than its padding, for the gradients at the edge."""

YOLO_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)
"""The strides of the grids of the usual models, of P6 and P2 models, and of tiny ones."""


class Level(NamedTuple):
    """One level of an image pyramid, in the atlas's pixels.

    Its region is [left, right) x [top, bottom), which holds the resized image at (x, y) and a reflected border around
    it. Regions do not overlap.
    """

    left: Any
    top: Any
    right: Any
    bottom: Any
    x: Any
    y: Any
    width: Any
    height: Any


class Tile(NamedTuple):
    """Up to `TILE` x `TILE` windows of a cascade, `step` pixels apart, of which the first is at (x, y)."""

    x: Any
    y: Any
    step: Any
    columns: Any
    rows: Any
    continues: Any
    """1 if it is the right-hand neighbor of the tile before it, which then has `TILE` columns."""


class Grid(NamedTuple):
    """The sliding windows of one level. The first is at (x, y) in the level's own pixels."""

    first_row: Any
    """The index of its first row of windows, counting through the rows of all levels."""
    rows: Any
    columns: Any
    x: Any
    y: Any
    step_x: Any
    step_y: Any
    width: Any
    """The size of a window's box in the original image. Neither side is less than on an earlier level."""
    height: Any
    start: Any
    """The index of the level's first cascade tile, or of its first HOG score."""
