"""A cascade on the CPU, vectorized across windows. Each task takes one tile through all stages, from a local copy.

A bit mask for each row holds the windows that have passed so far. A stage is evaluated on `_LANES` neighboring windows
at once, which costs no more than one window, for as long as any of them is alive.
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

_LANES = 8


@CpuSchedule.program(CascadeHits)
def cascade_hits(request: CascadeHits, schedule: CpuSchedule) -> te.Tensor:
    nodes = request.stages.nodes
    layout = Layout(request)
    workers = Workers(request.shape[0])
    with ir.Program("cascade") as program:
        hits = program.array("hits", request.shape, "int32")
        failed = program.array("failed", request.shape, "uint32")
        cells = program.array("node_cells", (MAX_STEP, nodes.count, nodes.cell_count), "int32")
        copies = program.array("copies", (workers.count, layout.cells), "int32")
        for step, number, node_cells in layout.each_node(schedule):
            for k, cell in enumerate(node_cells):
                cells[step - 1, number, k] = cell
        for worker, number in workers:
            _TileScan(request, layout, cells, copies, worker, number).run(hits, failed)
        drop_skipped(request, schedule, hits, failed)
    return hits.tensor


class _TileScan:
    def __init__(
        self, request: CascadeHits, layout: Layout, cells: ir.Array, copies: ir.Array, worker: Expr, number: Expr
    ) -> None:
        self._request = request
        self._layout = layout
        self._cells = cells
        self._copies = copies
        self._worker = worker
        self._number = number
        self._tile = Tile(*map(ir.let, request.tile(number)))
        self._alive = ir.local("alive", TILE, "uint32")
        self._norm_factors = ir.local("normalisers", (TILE, TILE), "float32")

    def run(self, hits: ir.Array, failed: ir.Array) -> None:
        self._copy()
        self._drop_low_contrast()
        stage = ir.variable(0)
        is_any_alive = ir.variable(1, "uint32")
        with ir.repeat(stage.value < self._request.stages.count, is_any_alive.value != 0):
            is_any_alive.value = 0
            for row in ir.loop(TILE):
                failures = self._failures(stage.value, row)
                self._alive[row] &= ~failures
                with ir.when(stage.value == 0):
                    failed[self._number, row] = failures
                    self._alive[row] &= ~skipped(failures)
                is_any_alive.value |= self._alive[row]
            stage.value += 1
        for row in ir.loop(TILE):
            hits[self._number, row] = self._alive[row]

    def _copy(self) -> None:
        request = self._request
        layout = self._layout
        tile = self._tile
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

    def _drop_low_contrast(self) -> None:
        request = self._request
        tile = self._tile
        for row in ir.loop(TILE):
            self._alive[row] = 0
            with ir.when(row < tile.rows):
                for first in ir.loop(0, tile.columns, _LANES):
                    for i, let in lanes_with_let(_LANES):
                        origin = let(request.origin(tile, tirx.min(first + i, tile.columns - 1), row))
                        self._norm_factors[row, first + i] = request.norm_factor(origin, let)
                for column in ir.loop(tile.columns):
                    self._alive[row] |= cast(self._norm_factors[row, column] > 0, "uint32") << cast(column, "uint32")
                for column in ir.loop(tile.columns, TILE):
                    self._norm_factors[row, column] = 0

    def _failures(self, stage: Expr, row: Expr) -> Expr:
        """A bit for each window of a row that is left, and fails a stage."""
        stages = self._request.stages
        pending = ir.variable(self._alive[row])
        passed = ir.variable(0, "uint32")
        with ir.repeat(pending.value != 0):
            first = ir.let(tirx.min(lowest_bit(pending.value), TILE - _LANES))
            origin = ir.let(self._layout.origin(self._tile, first, row))
            totals = ir.local("totals", _LANES, "float64")
            windows = Windows(
                _LANES,
                lambda: lanes(_LANES),
                lambda i, cell: self._copies[self._worker, origin + cell + i],
                lambda i: self._norm_factors[row, first + i],
            )
            for i in lanes(_LANES):
                totals[i] = 0
            for tree in ir.loop(stages.starts[stage], stages.starts[stage + 1]):
                stages.nodes.add_leaves(tree, self._node, windows, totals)
            bits = sum(cast(stages.passes(stage, totals[i]), "uint32") << cast(i, "uint32") for i in range(_LANES))
            passed.value |= bits << cast(first, "uint32")
            pending.value &= ~(cast(2**_LANES - 1, "uint32") << cast(first, "uint32"))
        return ir.let(self._alive[row] & ~passed.value)

    def _node(self, number: Expr) -> Node:
        nodes = self._request.stages.nodes
        return nodes.node(number, [self._cells[self._tile.step - 1, number, k] for k in range(nodes.cell_count)])
