"""What lets any target take a cascade's tiles one by one, each from a copy of its part of the integral images.

Whether a window is skipped depends on the run of failures before it. If that run begins at the tile's edge, it may
begin in an earlier tile. Such a window is tried anyway, and `drop_skipped` settles it at the end.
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
    """Where the copy holds each entry. The tilted table follows the upright one.

    For a step of 2, the even columns of a row come before the odd ones. So whatever the step, neighbouring windows
    read neighbouring cells.
    """

    def __init__(self, request: CascadeHits) -> None:
        reach, stages = (TILE - 1) * MAX_STEP + 1, request.stages
        self.tables: list[te.Tensor] = [table for table in (request.sums, request.tilted_sums) if table is not None]
        self._stages, self._half = stages, tirx.ceildiv(reach + stages.width, 2)
        self.pitch = 2 * self._half + 1
        self._table_cells = self.pitch * (reach + stages.height)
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
        for job in schedule.each(MAX_STEP * nodes.count):
            step, number = ir.let(job // nodes.count + 1), ir.let(job % nodes.count)
            yield step, number, nodes.cells(number, lambda *point: self.cell(step, *point))


def skipped(failed: Expr) -> Expr:
    """Of a row's windows, those after an odd number of failures that do not begin at the tile's edge.

    Adding the first bit of a run carries to the bit after it, and the two differ in parity if the run's length is odd.
    """
    firsts = failed & ~(failed << _ONE | _ONE)
    return ~failed & ((failed + (firsts & _EVEN)) & _ODD | (failed + (firsts & _ODD)) & _EVEN)


def drop_skipped(request: CascadeHits, schedule: TargetSchedule, hits: ir.Array, failed: ir.Array) -> None:
    """Settles the first window of each row that does not fail stage 0. `failed` has a bit for each that does."""
    for job in schedule.each(request.shape[0] * TILE):
        own, row = ir.let(job // TILE), ir.let(job % TILE)
        with ir.when(hits[own, row] != 0):
            first = ir.let(~failed[own, row] & (failed[own, row] + _ONE))
            number, others = ir.variable(own), ir.variable(0, "uint32")
            # A whole tile of failures is an even number of them.
            with ir.repeat(others.value == 0, request.tile(number.value).continues != 0):
                number.value -= 1
                others.value = ~failed[number.value, row]
            is_odd_before, is_odd_here = (others.value & _EVEN) > (others.value & _ODD), (first & _ODD) != 0
            with ir.when(cast(is_odd_before, "int32") != cast(is_odd_here, "int32")):
                hits[own, row] &= cast(~first, "int32")
