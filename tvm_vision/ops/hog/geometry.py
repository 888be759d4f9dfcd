"""The structural options of the HOG operators, and the sizes that follow from them."""

import math
from typing import NamedTuple

from tvm import tirx

from tvm_vision.language.expr import Expr, cast

Size = tuple[int, int]


class Axis(NamedTuple):
    """The geometry along x or y, in pixels."""

    window: int
    win_stride: int
    block: int
    block_stride: int
    cell: int
    sigma: float

    @property
    def cells(self) -> int:
        """How many cells a block has."""
        return self.block // self.cell

    @property
    def blocks(self) -> int:
        """How many blocks a window has."""
        return (self.window - self.block) // self.block_stride + 1

    @property
    def step(self) -> int:
        """The stride of the blocks that are computed, in pixels. Every block of every window is one of those."""
        return math.gcd(self.win_stride, self.block_stride)

    def windows_in(self, pixels: Expr) -> Expr:
        return tirx.max(pixels - self.window + self.win_stride, 0) // self.win_stride

    def steps_in(self, pixels: Expr) -> Expr:
        """How many computed blocks cover all the windows that fit this many pixels."""
        windows = self.windows_in(pixels)
        return tirx.min(windows, 1) * (self.block_index(tirx.max(windows - 1, 0), self.blocks - 1) + 1)

    def block_index(self, window: Expr, block: Expr) -> Expr:
        """The index of a window's block among the computed ones."""
        return window * (self.win_stride // self.step) + block * (self.block_stride // self.step)

    def weight(self, cell: Expr, pixel: Expr) -> Expr:
        """A pixel's weight in one cell of its block: a Gaussian over the block, times a triangle around the cell.

        Python numbers give a Python number.
        """
        if isinstance(cell, int) and isinstance(pixel, int):
            exp = math.exp
            greater = max
        else:
            exp = tirx.exp
            greater = tirx.max
            cell = cast(cell, "float32")
            pixel = cast(pixel, "float32")
        spread = (pixel - self.block / 2) / self.sigma
        distance = (pixel + 0.5) / self.cell - (cell + 0.5)
        return exp(-0.5 * spread * spread) * greater(1 - greater(distance, -distance), 0.0)


class Geometry(NamedTuple):
    """The fields mean what those of `HogParams` do. A `win_sigma` of 0 stands for OpenCV's default."""

    win_size: Size = (64, 128)
    block_size: Size = (16, 16)
    block_stride: Size = (8, 8)
    cell_size: Size = (8, 8)
    nbins: int = 9
    gamma: bool = True
    signed_gradient: bool = False
    win_sigma: float = 0.0
    win_stride: Size = (8, 8)

    @property
    def x(self) -> Axis:
        return self._axis(0)

    @property
    def y(self) -> Axis:
        return self._axis(1)

    @property
    def column_length(self) -> int:
        """The number of histogram values in one column of a block's cells, indexed as [cell y][bin]."""
        return self.y.cells * self.nbins

    @property
    def block_length(self) -> int:
        return self.x.cells * self.column_length

    @property
    def descriptor_length(self) -> int:
        return self.x.blocks * self.y.blocks * self.block_length

    def _axis(self, axis: int) -> Axis:
        sizes = self.win_size, self.win_stride, self.block_size, self.block_stride, self.cell_size
        window, win_stride, block, block_stride, cell = (size[axis] for size in sizes)
        return Axis(window, win_stride, block, block_stride, cell, self.win_sigma or sum(self.block_size) / 8)
