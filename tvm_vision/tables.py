"""The tables that detectors make on the host and kernels read. A field is a number, or a kernel's expression.

They stand apart from `ops`, so that a detector whose modules are cached runs without importing TVM.
"""

from typing import Any, NamedTuple

TILE = 32
"""The windows along each side of a cascade's tile. The hits of one row fit a word."""

HOG_MARGIN = 1
"""A level's border in HOG's atlas is this much wider than its padding, for the gradients at the edge."""


class Level(NamedTuple):
    """One size of a pyramid, in the atlas's pixels.

    Its frame is [left, right) x [top, bottom). That holds the resized image at (x, y), and the image's reflection
    everywhere else. Frames do not overlap.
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
    """1 if it is the right-hand neighbour of the tile before it, which then has `TILE` columns."""


class Grid(NamedTuple):
    """The windows of one level. The first is at (x, y) in the level's own pixels. Each row of windows is a line."""

    line: Any
    """The number of its first line, among those of all levels."""
    rows: Any
    columns: Any
    x: Any
    y: Any
    step_x: Any
    step_y: Any
    width: Any
    """Of a window's box, in the image's pixels. Neither side is less than that of an earlier level."""
    height: Any
    start: Any
    """Where the detector's verdicts on it begin: the number of a cascade's tile, or of a HOG score."""
