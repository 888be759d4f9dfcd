"""A cascade on the CPU. A job is a tile, which goes through the stages from a copy of its part of the tables.

A word for each row tells which windows have passed so far. A stage is tried on runs of neighbouring windows, in the
lanes of vectors. That costs no more than one window alone, so a run is tried as long as any of its windows is left.
"""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast
from tvm_vision.ops.cascade.hits import MAX_STEP, CascadeHits, entry_at
from tvm_vision.ops.cascade.trees import Node, Windows
from tvm_vision.ops.sliding_window.hit_groups import lowest_bit
from tvm_vision.schedules.common.cascade_tiles import Layout, drop_skipped, skipped
from tvm_vision.tables import TILE, Tile

from ..schedule import CpuSchedule
from ..vectors import lanes, lanes_with_let
from ..workers import Workers

_RUN = 8


@CpuSchedule.program(CascadeHits)
def cascade_hits(request: CascadeHits, schedule: CpuSchedule) -> te.Tensor:
    nodes, layout, workers = request.stages.nodes, Layout(request), Workers(request.shape[0])
    with ir.Program("cascade") as program:
        hits, failed = program.array("hits", request.shape, "int32"), program.array("failed", request.shape, "uint32")
        cells = program.array("node_cells", (MAX_STEP, nodes.count, nodes.cell_count), "int32")
        copies = program.array("copies", (workers.count, layout.cells), "int32")
        for step, number, own in layout.each_node(schedule):
            for k, cell in enumerate(own):
                cells[step - 1, number, k] = cell
        for worker, number in workers:
            _Job(request, layout, cells, copies, worker, number).run(hits, failed)
        drop_skipped(request, schedule, hits, failed)
    return hits.tensor


class _Job:
    def __init__(
        self, request: CascadeHits, layout: Layout, cells: ir.Array, copies: ir.Array, worker: Expr, number: Expr
    ) -> None:
        self._request, self._layout, self._cells, self._copies = request, layout, cells, copies
        self._worker, self._number, self._tile = worker, number, Tile(*map(ir.let, request.tile(number)))
        self._left, self._normalisers = (
            ir.local("left", TILE, "uint32"),
            ir.local("normalisers", (TILE, TILE), "float32"),
        )

    def run(self, hits: ir.Array, failed: ir.Array) -> None:
        self._copy()
        self._drop_flat()
        stage, is_any = ir.variable(0), ir.variable(1, "uint32")
        with ir.repeat(stage.value < self._request.stages.count, is_any.value != 0):
            is_any.value = 0
            for row in ir.loop(TILE):
                failures = self._failures(stage.value, row)
                self._left[row] &= ~failures
                with ir.when(stage.value == 0):
                    failed[self._number, row] = failures
                    self._left[row] &= ~skipped(failures)
                is_any.value |= self._left[row]
            stage.value += 1
        for row in ir.loop(TILE):
            hits[self._number, row] = self._left[row]

    def _copy(self) -> None:
        request, layout, tile = self._request, self._layout, self._tile
        across, down = map(ir.let, layout.extent(tile))
        for tilted, table in enumerate(layout.tables):
            for y in ir.loop(down):
                source = ir.let(request.origin(tile, 0, 0) + y * request.pitch)
                for step in range(1, MAX_STEP + 1):
                    with ir.when(tile.step == step):
                        for x in ir.loop(step):
                            target = ir.let(layout.cell(tile.step, tilted, x, y))
                            for i in ir.loop(tirx.ceildiv(across - x, step)):
                                self._copies[self._worker, target + i] = entry_at(table, source + x + i * step)

    def _drop_flat(self) -> None:
        request, tile = self._request, self._tile
        for row in ir.loop(TILE):
            self._left[row] = 0
            with ir.when(row < tile.rows):
                for first in ir.loop(0, tile.columns, _RUN):
                    for i, let in lanes_with_let(_RUN):
                        origin = let(request.origin(tile, tirx.min(first + i, tile.columns - 1), row))
                        self._normalisers[row, first + i] = request.normaliser(origin, let)
                for column in ir.loop(tile.columns):
                    self._left[row] |= cast(self._normalisers[row, column] > 0, "uint32") << cast(column, "uint32")
                for column in ir.loop(tile.columns, TILE):
                    self._normalisers[row, column] = 0

    def _failures(self, stage: Expr, row: Expr) -> Expr:
        """A bit for each window of a row that is left, and fails a stage."""
        stages, waiting, passed = self._request.stages, ir.variable(self._left[row]), ir.variable(0, "uint32")
        with ir.repeat(waiting.value != 0):
            first = ir.let(tirx.min(lowest_bit(waiting.value), TILE - _RUN))
            origin, totals = ir.let(self._layout.origin(self._tile, first, row)), ir.local("totals", _RUN, "float64")
            windows = Windows(
                _RUN,
                lambda: lanes(_RUN),
                lambda i, cell: self._copies[self._worker, origin + cell + i],
                lambda i: self._normalisers[row, first + i],
            )
            for i in lanes(_RUN):
                totals[i] = 0
            for tree in ir.loop(stages.starts[stage], stages.starts[stage + 1]):
                stages.nodes.add_leaves(tree, self._node, windows, totals)
            bits = sum(cast(stages.passes(stage, totals[i]), "uint32") << cast(i, "uint32") for i in range(_RUN))
            passed.value |= bits << cast(first, "uint32")
            waiting.value &= ~(cast(2**_RUN - 1, "uint32") << cast(first, "uint32"))
        return ir.let(self._left[row] & ~passed.value)

    def _node(self, number: Expr) -> Node:
        nodes = self._request.stages.nodes
        return nodes.node(number, [self._cells[self._tile.step - 1, number, k] for k in range(nodes.cell_count)])
