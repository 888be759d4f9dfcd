"""A range-encoded bitmap index of a `BoxTile`, which rules out 32 of its boxes in four lookups.

Two shrunk boxes touch if each of four edges of one is at most the opposite edge of the other, once the right and bottom
edges are negated. For each edge, a sorted sample of the tile's values splits the axis into 32 bins, and a bin has the
bit mask of the boxes whose edge is in it or below it. Only comparisons are involved, so any coordinates will do.
"""

import math

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, pick, select
from tvm_vision.ops.boxes.boxes import Box

from ..boxes.tile import BoxTile
from ..primitives.bits import bit
from ..primitives.launch import WARP, Block
from ..primitives.warp import shuffle

_EDGES = 4


class TileIndex:
    """Of a tile with a box for each thread. Building it takes the whole block, and ends with a barrier."""

    def __init__(self, block: Block, tile: BoxTile, dtype: str) -> None:
        self._splitters = block.shared("splitters", (_EDGES, WARP), dtype)
        """The upper end of each bin."""
        self._masks = block.shared("bin_masks", (block.warps, _EDGES, WARP), "uint32")
        with ir.when(block.warp < _EDGES):
            self._sort_sample(block, pick(block.warp, _edges(tile.shrunk(block.lane * block.warps))))
        block.sync()
        splitters = [ir.let(self._splitters[edge, block.lane]) for edge in range(_EDGES)]
        masks = [ir.variable(0, "uint32") for _ in splitters]
        for i in ir.unroll(WARP):
            for mask, value, splitter in zip(masks, _edges(tile.shrunk(block.warp * WARP + i)), splitters, strict=True):
                mask.value |= select(value <= splitter, bit(i), 0)
        for edge, mask in enumerate(masks):
            self._masks[block.warp, edge, block.lane] = mask.value
        block.sync()

    def bins(self, shrunk: Box) -> list[Expr]:
        """A query for `near`, by four binary searches in lockstep."""
        opposite = shrunk.x2, shrunk.y2, -shrunk.x1, -shrunk.y1
        bins = [cast(0, "int32")] * _EDGES
        for step in (16, 8, 4, 2, 1):
            for edge, value in enumerate(opposite):
                bins[edge] = ir.let(bins[edge] + select(self._splitters[edge, bins[edge] + step - 1] < value, step, 0))
        return bins

    def near(self, bins: list[Expr], word: Expr) -> Expr:
        """A bit mask of the 32 boxes from slot `32 * word`, which has all that touch the query, and few others."""
        left, top, right, bottom = (self._masks[word, edge, number] for edge, number in enumerate(bins))
        return left & top & right & bottom

    def _sort_sample(self, block: Block, value: Expr) -> None:
        """A rank sort in each warp. NaN counts as infinity, and so does the greatest value."""
        infinity = cast(math.inf, self._splitters.dtype)
        value = ir.let(value)
        value = ir.let(select(value < infinity, value, infinity))
        rank = ir.variable(0)
        for lane in ir.unroll(WARP):
            other = shuffle(value, lane)
            rank.value += cast(select(lane < block.lane, other <= value, other < value), "int32")
        self._splitters[block.warp, rank.value] = select(rank.value == WARP - 1, infinity, value)


def _edges(shrunk: Box) -> tuple[Expr, ...]:
    return shrunk.x1, shrunk.y1, -shrunk.x2, -shrunk.y2
