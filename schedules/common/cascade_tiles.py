"""Evaluating a cascade tile by tile, each from a local copy of its part of the integral images.

Whether OpenCV's scan skips a window depends on the consecutive stage-0 failures before it. If those start at the tile's
left edge, they may continue from an earlier tile. Such a window is evaluated anyway, and `drop_skipped` corrects it at
the end.
"""

from collections.abc import Iterator

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.ops.cascade.hits import MAX_STEP, CascadeHits
from tvm_vision.tables import TILE, Tile

from ..base import TargetSchedule

_ONE, _EVEN, _ODD = (cast(bits, "uint32") for bits in (1, 0x5555_5555, 0xAAAA_AAAA))


class Layout:
    """The layout of the local copy. The tilted table follows the upright one.

    For a step of 2, the even columns of a row come before the odd ones, so that neighboring windows read neighboring
    addresses with either step.
    """

    def __init__(self, request: CascadeHits) -> None:
        extent_of_origins = (TILE - 1) * MAX_STEP + 1
        stages = request.stages
        self.tables: list[te.Tensor] = [table for table in (request.sums, request.tilted_sums) if table is not None]
        self._stages = stages
        self._half = tirx.ceildiv(extent_of_origins + stages.width, 2)
        self.pitch = 2 * self._half + 1
        self._table_cells = self.pitch * (extent_of_origins + stages.height)
        self.cells = self._table_cells * len(self.tables)

    def cell(self, step: Expr, tilted: Expr, x: Expr, y: Expr) -> Expr:
        return tilted * self._table_cells + y * self.pitch + select(step == 1, x, x % 2 * self._half + x // 2)

    def origin(self, tile: Tile, column: Expr, row: Expr) -> Expr:
        return row * tile.step * self.pitch + column

    def extent(self, tile: Tile) -> tuple[Expr, Expr]:
        """How many columns and rows of entries a tile's windows cover."""
        across, down = ((count - 1) * tile.step + 1 for count in (tile.columns, tile.rows))
        return across + self._stages.width, down + self._stages.height

    def each_node(self, schedule: TargetSchedule) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """A loop over each step and node, which yields both with the node's cells."""
        nodes = self._stages.nodes
        for task in schedule.each(MAX_STEP * nodes.count):
            step, number = ir.let(task // nodes.count + 1), ir.let(task % nodes.count)
            yield step, number, nodes.cells(number, lambda *point: self.cell(step, *point))


def skipped(failed: Expr) -> Expr:
    """The bit mask of the windows that follow an odd number of failures, unless those start at the tile's edge.

    Adding the lowest bit of a run of ones carries into the bit after the run. The two positions differ in parity if the
    run's length is odd.
    """
    firsts = failed & ~(failed << _ONE | _ONE)
    return ~failed & ((failed + (firsts & _EVEN)) & _ODD | (failed + (firsts & _ODD)) & _EVEN)


def drop_skipped(request: CascadeHits, schedule: TargetSchedule, hits: ir.Array, failed: ir.Array) -> None:
    """Decides the first window of each row that does not fail stage 0. `failed` is the bit mask of those that do."""
    for task in schedule.each(request.shape[0] * TILE):
        tile_index, row = ir.let(task // TILE), ir.let(task % TILE)
        with ir.when(hits[tile_index, row] != 0):
            first = ir.let(~failed[tile_index, row] & (failed[tile_index, row] + _ONE))
            number = ir.variable(tile_index)
            others = ir.variable(0, "uint32")
            # A whole tile of failures is an even number of them.
            with ir.repeat(others.value == 0, request.tile(number.value).continues != 0):
                number.value -= 1
                others.value = ~failed[number.value, row]
            is_odd_before = (others.value & _EVEN) > (others.value & _ODD)
            is_odd_here = (first & _ODD) != 0
            with ir.when(cast(is_odd_before, "int32") != cast(is_odd_here, "int32")):
                hits[tile_index, row] &= cast(~first, "int32")
