"""A cascade on CUDA: a block takes one tile of windows through all stages, from shared memory if the tile fits.

Each window belongs to the lane whose shared-memory bank holds its origin, and a bit mask for each lane holds the rows
in which its windows are still alive. A warp that evaluates one tree on a window of each lane then has no bank
conflicts. A thread has slots for several windows, which share the loads of a node, and idle warps split a stage's
trees. Once few windows are alive, a warp takes each through all later stages, with a tree for each lane and no barrier.

A launch before this one packs the nodes for the shared layout, and one after it applies OpenCV's skipping across tiles.
"""

import operator
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, as_expr, cast, select
from tvm_vision.ops.cascade.hits import MAX_STEP, CascadeHits, entry_at
from tvm_vision.ops.cascade.trees import Node, Windows
from tvm_vision.schedules.common.cascade_tiles import Layout, drop_skipped, skipped
from tvm_vision.tables import TILE, Tile

from ..primitives.bits import bit, bit_length, count_bits, has_bit, pop_bit
from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import atomic, load_at_byte, load_vector
from ..primitives.warp import ballot, shuffle, warp_reduce, warp_scan
from ..schedule import CudaSchedule

_OTHER_SHARED_BYTES = 13 * TILE * TILE
"""For each window, a float32 norm factor and a float64 subtotal, and a byte to spare for the bit masks."""
_LOAD_WORDS = 4
_CELL_BYTES = 4


@attrs.frozen
class CascadeTileConfig:
    warps: int = 8
    """It divides `TILE`. The fewer warps, the more slots each thread has."""
    resident_warps: int = 32
    warp_finish_windows: int = 32
    """With at most this many windows alive, each gets a whole warp."""
    capacities: tuple[int, ...] = (7800, 22000)
    """The capacities compiled for the shared copy, in cells. The first holds a tile of upright 24 x 24 windows."""

    search_space: ClassVar = {"warps": (8, 16), "resident_warps": (32, 40), "warp_finish_windows": (12, 20, 32, 48)}


@CudaSchedule.program(CascadeHits)
def cascade_hits(request: CascadeHits, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(CascadeTileConfig)
    layout = Layout(request)
    with ir.Program("cascade") as program:
        hits = program.array("hits", request.shape, "int32")
        failed = program.array("failed", request.shape, "uint32")
        packed_nodes = _PackedNodes(program, request, layout, schedule)
        with ir.cases() as case:
            for capacity in (*config.capacities, 0):
                capacity = min(capacity, (schedule.shared_bytes - _OTHER_SHARED_BYTES) // _CELL_BYTES)
                launch = kernel(request.shape[0], config.warps * WARP, config.resident_warps // config.warps)
                with case(layout.cells <= capacity if capacity else None), launch as block:
                    # From a pyramid's smallest level to its largest, which is slightly faster on photographs.
                    number = ir.let(request.shape[0] - 1 - block.index)
                    tile = Tile(*map(ir.let, request.tile(number)))
                    tables = (
                        _SharedTables(request, tile, block, packed_nodes, capacity)
                        if capacity
                        else _GlobalTables(request, tile)
                    )
                    _TileScan(request, block, tile, tables, config.warp_finish_windows).run(number, hits, failed)
        drop_skipped(request, schedule, hits, failed)
    return hits.tensor


class _PackedNodes:
    """Each node, for each step, packed for three 128-bit loads: 16-bit cell offsets, then terms and leaves.

    An offset needs 15 bits, so the sign bit of the first word is free to mark a node with children.
    """

    def __init__(self, program: ir.Program, request: CascadeHits, layout: Layout, schedule: CudaSchedule) -> None:
        self._nodes = nodes = request.stages.nodes
        self._loads = -(-(nodes.cell_count // 2 + nodes.term_count + 2) // _LOAD_WORDS)
        self._words = program.array("records", (MAX_STEP, self._loads, nodes.count, _LOAD_WORDS), "int32")
        for step, number, cells in layout.each_node(schedule):
            node = nodes.node(number, cells)
            words = [low | high << 16 for low, high in zip(cells[::2], cells[1::2], strict=True)]
            words[0] |= select(node.is_stump, 0, cast(-(2**31), "int32"))
            words += [tirx.reinterpret("int32", as_expr(value)) for value in (*node.terms, *node.leaves)]
            for i in range(self._loads * _LOAD_WORDS):
                self._words[step - 1, i // _LOAD_WORDS, number, i % _LOAD_WORDS] = words[i] if i < len(words) else 0

    def node(self, step: Expr, number: Expr) -> Node:
        """Each cell is a pair for `__dp2a_lo`: a word of two offsets, and the factors that select one and scale it."""
        nodes = self._nodes
        firsts = (self._words[step - 1, load, number, 0] for load in range(self._loads))
        words = [word for first in firsts for word in load_vector(first, _LOAD_WORDS)]
        pairs = nodes.cell_count // 2
        packed = ir.let(words[0] & 2**31 - 1), *words[1:pairs]
        cells = [(word, _CELL_BYTES << shift) for word in packed for shift in (0, 8)]
        reals = [tirx.reinterpret("float32", word) for word in words[pairs : pairs + nodes.term_count + 2]]
        return Node(number, cells, reals[:-2], reals[-2:], words[0] >= 0)


class _GlobalTables:
    """A tile's part of the integral images, read from global memory."""

    def __init__(self, request: CascadeHits, tile: Tile) -> None:
        self._request = request
        self._tile = tile

    def origin(self, column: Expr, row: Expr) -> Expr:
        """Clamped to the tile, so that it is safe to read even where there is no such window."""
        tile = self._tile
        return self._request.origin(tile, tirx.min(column, tile.columns - 1), tirx.min(row, tile.rows - 1))

    def node(self, number: Expr) -> Node:
        return self._request.node(number)

    def entry(self, origin: Expr, cell: Expr) -> Expr:
        return self._request.entry(origin, cell)


class _SharedTables(_GlobalTables):
    """A copy in shared memory, which is valid after the next barrier. Origins are in bytes."""

    def __init__(
        self, request: CascadeHits, tile: Tile, block: Block, packed_nodes: _PackedNodes, capacity: int
    ) -> None:
        super().__init__(request, tile)
        self._packed_nodes = packed_nodes
        self._layout = layout = Layout(request)
        self._cells = block.shared("cells", capacity, "int32")
        corner = ir.let(request.origin(tile, 0, 0))
        across, down = map(ir.let, layout.extent(tile))
        for x in ir.loop(block.lane, across, WARP):
            for y in ir.loop(block.warp, down, block.warps):
                for tilted, table in enumerate(layout.tables):
                    self._cells[layout.cell(tile.step, tilted, x, y)] = entry_at(table, corner + y * request.pitch + x)

    def origin(self, column: Expr, row: Expr) -> Expr:
        return self._layout.origin(self._tile, column, row) * _CELL_BYTES

    def node(self, number: Expr) -> Node:
        return self._packed_nodes.node(self._tile.step, number)

    def entry(self, origin: Expr, cell: Expr) -> Expr:
        """One instruction, a dot product of halves with bytes, unpacks the cell, scales it and adds the origin."""
        return load_at_byte(self._cells[0], tirx.call_pure_extern("int32", "__dp2a_lo", *cell, origin))


class _Assignment(NamedTuple):
    """A thread's work in a stage: one of `parts` equal parts of the trees, on the windows in its first `used` slots."""

    rows: ir.Array
    """-1 where a slot is empty."""
    used: Expr
    part: Expr
    parts: Expr

    def each(self) -> Iterator[Expr]:
        for slot in ir.unroll(self.rows.shape[0]):
            with ir.when(slot < self.used):
                yield slot


class _TileScan:
    """A tile, as one thread of its block sees it."""

    def __init__(
        self, request: CascadeHits, block: Block, tile: Tile, tables: _GlobalTables, warp_finish_windows: int
    ) -> None:
        self._request = request
        self._block = block
        self._tile = tile
        self._tables = tables
        self._warp_finish_windows = warp_finish_windows
        self._slots = TILE // block.warps
        self._skew = ir.let(Layout(request).origin(tile, 0, 1) % WARP)
        self._alive = block.shared("alive", WARP, "uint32")
        self._norm_factors = block.shared("normalisers", (TILE, WARP), "float32")
        self._subtotals = block.shared("subtotals", (block.warps, self._slots, WARP), "float64")

    def run(self, number: Expr, hits: ir.Array, failed: ir.Array) -> None:
        block = self._block
        stage = ir.variable(0)
        self._drop_low_contrast()
        alive = ir.variable(self._alive[block.lane])
        count = ir.variable(TILE * TILE)
        with ir.repeat(stage.value < self._request.stages.count, count.value > self._warp_finish_windows):
            self._run_stage(stage.value, alive.value)
            with ir.when(stage.value == 0):
                self._skip(alive.value, number, failed)
            alive.value = self._alive[block.lane]
            count.value = warp_reduce(count_bits(alive.value), operator.add)
            stage.value += 1
        with ir.when(stage.value < self._request.stages.count, count.value > 0):
            self._finish_by_warps(stage.value, alive.value)
            alive.value = self._alive[block.lane]
        for row in self._rows():
            word = self._by_column(alive.value, row)
            with ir.when(block.lane == 0):
                hits[number, row] = word

    def _rows(self) -> Iterator[Expr]:
        """The rows that this warp handles."""
        for slot in ir.unroll(self._slots):
            yield self._block.warp * self._slots + slot

    def _owner(self, column: Expr, row: Expr) -> Expr:
        return (column + row * self._skew) % WARP

    def _column(self, owner: Expr, row: Expr) -> Expr:
        return (owner + row * (WARP - self._skew)) % WARP

    def _by_column(self, words: Expr, row: Expr) -> Expr:
        """Transposes bit masks: from each lane's mask of rows to one row's mask of columns."""
        return ballot(has_bit(shuffle(words, self._owner(self._block.lane, row)), row))

    def _drop_low_contrast(self) -> None:
        request = self._request
        block = self._block
        tile = self._tile
        partial = ir.variable(0, "uint32")
        with ir.when(block.warp == 0):
            self._alive[block.lane] = 0
        for row in self._rows():
            column = ir.let(self._column(block.lane, row))
            factor = ir.let(request.norm_factor(ir.let(_GlobalTables(request, tile).origin(column, row)), ir.let))
            self._norm_factors[row, block.lane] = factor
            partial.value |= select(tirx.all(column < tile.columns, row < tile.rows, factor > 0), bit(row), 0)
        block.sync()
        atomic("Or", self._alive[block.lane], partial.value)
        block.sync()

    def _skip(self, tried: Expr, number: Expr, failed: ir.Array) -> None:
        block = self._block
        failures = ir.let(tried & ~self._alive[self._block.lane])
        block.sync()  # Every warp has read `_alive`.
        for row in self._rows():
            word = self._by_column(failures, row)
            with ir.when(block.lane == 0):
                failed[number, row] = word
            with ir.when(has_bit(skipped(word), block.lane)):
                atomic("And", self._alive[self._owner(block.lane, row)], ~bit(row))
        block.sync()

    def _run_stage(self, stage: Expr, alive: Expr) -> None:
        """Drops the windows that fail a stage."""
        block = self._block
        stages = self._request.stages
        work = self._assign(alive, ir.let(stages.any_order[stage]) != 0)
        origins = ir.local("origins", self._slots, "int32")
        factors = ir.local("factors", self._slots, "float32")
        for slot in work.each():
            origins[slot], factors[slot] = self._window(block.lane, ir.let(tirx.max(work.rows[slot], 0)))
        entry = self._tables.entry
        windows = Windows(self._slots, work.each, lambda i, cell: entry(origins[i], cell), factors.__getitem__)
        totals = self._sum_trees(stage, windows, work.part, work.parts, work.used > 0)
        for slot in work.each():
            self._subtotals[block.warp, slot, block.lane] = totals[slot]
        block.sync()  # Every warp has also read `_alive`.
        for slot in work.each():
            with ir.when(work.part == 0, work.rows[slot] >= 0):
                for part in ir.loop(1, work.parts):
                    totals[slot] += self._subtotals[block.warp + part, slot, block.lane]
                with ir.when(tirx.Not(stages.passes(stage, totals[slot]))):
                    atomic("And", self._alive[block.lane], ~bit(work.rows[slot]))
        block.sync()

    def _assign(self, alive: Expr, any_order: Expr) -> _Assignment:
        """Splits each lane's windows into chunks that fill the slots. A few neighboring warps take each chunk."""
        block = self._block
        max_alive = warp_reduce(count_bits(alive), tirx.max)
        # The numbers of chunks and of parts are powers of two, which saves three divisions.
        chunk_bits = ir.let(bit_length(tirx.max(max_alive - 1, 0) // self._slots))
        part_bits = ir.let(select(any_order, block.warps.bit_length() - 1 - chunk_bits, 0))
        parts = ir.let(1 << part_bits)
        length = ir.let((max_alive + (1 << chunk_bits) - 1) >> chunk_bits)
        first = ir.let((block.warp >> part_bits) * length)
        rows = ir.local("rows", self._slots, "int32")
        rest = _without_first(alive, first)
        for slot in ir.unroll(self._slots):
            rows[slot] = pop_bit(rest)
        return _Assignment(rows, ir.let(tirx.min(max_alive - first, length)), ir.let(block.warp & (parts - 1)), parts)

    def _finish_by_warps(self, first_stage: Expr, alive: Expr) -> None:
        """Drops the windows that fail any stage from one on. The warps take them in turn."""
        block = self._block
        inclusive = warp_scan(self._block, count_bits(alive))
        block.sync()  # Every warp has read `_alive`.
        for rank in ir.loop(block.warp, shuffle(inclusive, WARP - 1), block.warps):
            owner = ir.let(count_bits(ballot(inclusive <= rank)))
            rest = _without_first(shuffle(alive, owner), rank - shuffle(inclusive - count_bits(alive), owner))
            row = ir.let(pop_bit(rest))
            passes = self._passes_from(first_stage, *map(ir.let, self._window(owner, row)))
            with ir.when(block.lane == 0, tirx.Not(passes)):
                atomic("And", self._alive[owner], ~bit(row))
        block.sync()

    def _passes_from(self, first_stage: Expr, origin: Expr, factor: Expr) -> Expr:
        """A warp's lanes split a stage's trees. If the order of the sum matters, every lane adds them all."""
        stages = self._request.stages
        stage = ir.variable(first_stage)
        passes = ir.variable(True)
        window = Windows(1, lambda: iter([0]), lambda _, cell: self._tables.entry(origin, cell), lambda _: factor)
        with ir.repeat(stage.value < stages.count, passes.value):
            any_order = ir.let(stages.any_order[stage.value]) != 0
            parts = ir.let(select(any_order, WARP, 1))
            partial = self._sum_trees(stage.value, window, self._block.lane & (parts - 1), parts)[0]
            passes.value = stages.passes(stage.value, select(any_order, warp_reduce(partial, operator.add), partial))
            stage.value += 1
        return passes.value

    def _window(self, owner: Expr, row: Expr) -> tuple[Expr, Expr]:
        """A window's origin and its variance normalization factor."""
        return self._tables.origin(self._column(owner, row), row), self._norm_factors[row, owner]

    def _sum_trees(self, stage: Expr, windows: Windows, part: Expr, parts: Expr, is_any: Expr = True) -> ir.Array:
        """Each slot's sum over one of some equal parts of a stage's trees."""
        stages = self._request.stages
        totals = ir.local("totals", windows.slots, "float64")
        for slot in windows.each():
            totals[slot] = 0
        tree = ir.variable(stages.starts[stage] + part)
        end = ir.let(select(is_any, stages.starts[stage + 1], 0))
        with ir.repeat(tree.value < end):
            stages.nodes.add_leaves(tree.value, self._tables.node, windows, totals)
            tree.value += parts
        return totals


def _without_first(bits: Expr, count: Expr) -> ir.Variable:
    """A bit mask with its lowest `count` set bits cleared."""
    rest = ir.variable(bits)
    for _ in ir.loop(count):
        rest.value &= rest.value - cast(1, "uint32")
    return rest
