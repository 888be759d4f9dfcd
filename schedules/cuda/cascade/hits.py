"""A cascade with a block for each tile of windows, which copies its part of the tables to shared memory if that fits.

Each window belongs to the lane whose bank of shared memory holds its origin, and a word for each lane tells in which
rows its windows have passed so far. A warp that tries one tree on a window of each lane then meets no bank conflict.
A thread has slots for several windows, which share the reading of a node, and spare warps share a stage's trees.
Once few windows are left, a warp takes each through all the later stages, with a tree to a lane and no barrier.

A launch before that packs the nodes for the copy's layout, and one after it settles the skipping between tiles.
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
from ..primitives.memory import atomic, load_at_byte, load_together
from ..primitives.warp import ballot, shuffle, warp_reduce, warp_scan
from ..schedule import CudaSchedule

_OTHER_SHARED_BYTES = 13 * TILE * TILE
_LOAD_WORDS = 4
_CELL_BYTES = 4


@attrs.frozen
class CascadeTileConfig:
    warps: int = 8
    """It divides `TILE`. The fewer warps, the more slots each thread has."""
    resident_warps: int = 32
    few: int = 32
    """Up to this many windows, a warp takes each."""
    rooms: tuple[int, ...] = (7800, 22000)
    """The sizes to choose from for the shared copy, in cells. The first holds a tile of upright 24 x 24 windows."""

    search_space: ClassVar = {"warps": (8, 16), "resident_warps": (32, 40), "few": (12, 20, 32, 48)}


@CudaSchedule.program(CascadeHits)
def cascade_hits(request: CascadeHits, schedule: CudaSchedule) -> te.Tensor:
    config, layout = schedule.config(CascadeTileConfig), Layout(request)
    with ir.Program("cascade") as program:
        hits, failed = program.array("hits", request.shape, "int32"), program.array("failed", request.shape, "uint32")
        records = _Records(program, request, layout, schedule)
        with ir.cases() as case:
            for room in (*config.rooms, 0):
                room = min(room, (schedule.shared_bytes - _OTHER_SHARED_BYTES) // _CELL_BYTES)
                launch = kernel(request.shape[0], config.warps * WARP, config.resident_warps // config.warps)
                with case(layout.cells <= room if room else None), launch as block:
                    # From a pyramid's smallest level to its largest, which is slightly quicker on photographs.
                    number = ir.let(request.shape[0] - 1 - block.index)
                    tile = Tile(*map(ir.let, request.tile(number)))
                    tables = _Copy(request, tile, block, records, room) if room else _Tables(request, tile)
                    _Job(request, block, tile, tables, config.few).run(number, hits, failed)
        drop_skipped(request, schedule, hits, failed)
    return hits.tensor


class _Records:
    """Each node, for each step, in three wide loads: cells of 16 bits, then terms and leaves.

    A cell of the copy needs 15 bits, so the sign of the first word is free to mark a node with children.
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
        """Each of its cells is a word that holds two, with the factors that turn the right one into bytes."""
        nodes, firsts = self._nodes, (self._words[step - 1, load, number, 0] for load in range(self._loads))
        words, pairs = [word for first in firsts for word in load_together(first, _LOAD_WORDS)], nodes.cell_count // 2
        packed = ir.let(words[0] & 2**31 - 1), *words[1:pairs]
        cells = [(word, _CELL_BYTES << shift) for word in packed for shift in (0, 8)]
        reals = [tirx.reinterpret("float32", word) for word in words[pairs : pairs + nodes.term_count + 2]]
        return Node(number, cells, reals[:-2], reals[-2:], words[0] >= 0)


class _Tables:
    """A tile's part of the tables, read where it is."""

    def __init__(self, request: CascadeHits, tile: Tile) -> None:
        self._request, self._tile = request, tile

    def origin(self, column: Expr, row: Expr) -> Expr:
        """It can be read from, even if the tile has no such window."""
        tile = self._tile
        return self._request.origin(tile, tirx.min(column, tile.columns - 1), tirx.min(row, tile.rows - 1))

    def node(self, number: Expr) -> Node:
        return self._request.node(number)

    def entry(self, origin: Expr, cell: Expr) -> Expr:
        return self._request.entry(origin, cell)


class _Copy(_Tables):
    """The same in shared memory, after the next barrier. Origins count in bytes."""

    def __init__(self, request: CascadeHits, tile: Tile, block: Block, records: _Records, room: int) -> None:
        super().__init__(request, tile)
        self._records, self._layout = records, (layout := Layout(request))
        self._cells, corner = block.shared("cells", room, "int32"), ir.let(request.origin(tile, 0, 0))
        across, down = map(ir.let, layout.extent(tile))
        for x in ir.loop(block.lane, across, WARP):
            for y in ir.loop(block.warp, down, block.warps):
                for tilted, table in enumerate(layout.tables):
                    self._cells[layout.cell(tile.step, tilted, x, y)] = entry_at(table, corner + y * request.pitch + x)

    def origin(self, column: Expr, row: Expr) -> Expr:
        return self._layout.origin(self._tile, column, row) * _CELL_BYTES

    def node(self, number: Expr) -> Node:
        return self._records.node(self._tile.step, number)

    def entry(self, origin: Expr, cell: Expr) -> Expr:
        """One instruction, a dot product of halves with bytes, unpacks the cell, scales it and adds the origin."""
        return load_at_byte(self._cells[0], tirx.call_pure_extern("int32", "__dp2a_lo", *cell, origin))


class _Share(NamedTuple):
    """A thread's part in a stage: one of `parts` equal parts of the trees, on the windows in its first `used` slots."""

    rows: ir.Array
    """-1 where a slot is empty."""
    used: Expr
    part: Expr
    parts: Expr

    def each(self) -> Iterator[Expr]:
        for slot in ir.unroll(self.rows.shape[0]):
            with ir.when(slot < self.used):
                yield slot


class _Job:
    """A tile, as one thread of its block sees it."""

    def __init__(self, request: CascadeHits, block: Block, tile: Tile, tables: _Tables, few: int) -> None:
        self._request, self._block, self._tile, self._tables, self._few = request, block, tile, tables, few
        self._slots, self._skew = TILE // block.warps, ir.let(Layout(request).origin(tile, 0, 1) % WARP)
        self._left = block.shared("left", WARP, "uint32")
        self._normalisers = block.shared("normalisers", (TILE, WARP), "float32")
        self._subtotals = block.shared("subtotals", (block.warps, self._slots, WARP), "float64")

    def run(self, number: Expr, hits: ir.Array, failed: ir.Array) -> None:
        block, stage = self._block, ir.variable(0)
        self._drop_flat()
        left, count = ir.variable(self._left[block.lane]), ir.variable(TILE * TILE)
        with ir.repeat(stage.value < self._request.stages.count, count.value > self._few):
            self._try(stage.value, left.value)
            with ir.when(stage.value == 0):
                self._skip(left.value, number, failed)
            left.value = self._left[block.lane]
            count.value = warp_reduce(count_bits(left.value), operator.add)
            stage.value += 1
        with ir.when(stage.value < self._request.stages.count, count.value > 0):
            self._finish(stage.value, left.value)
            left.value = self._left[block.lane]
        for row in self._rows():
            word = self._by_column(left.value, row)
            with ir.when(block.lane == 0):
                hits[number, row] = word

    def _rows(self) -> Iterator[Expr]:
        """This warp's share."""
        for slot in ir.unroll(self._slots):
            yield self._block.warp * self._slots + slot

    def _owner(self, column: Expr, row: Expr) -> Expr:
        return (column + row * self._skew) % WARP

    def _column(self, owner: Expr, row: Expr) -> Expr:
        return (owner + row * (WARP - self._skew)) % WARP

    def _by_column(self, words: Expr, row: Expr) -> Expr:
        """From each lane's word of rows, one row's word of columns."""
        return ballot(has_bit(shuffle(words, self._owner(self._block.lane, row)), row))

    def _drop_flat(self) -> None:
        request, block, tile, own = self._request, self._block, self._tile, ir.variable(0, "uint32")
        with ir.when(block.warp == 0):
            self._left[block.lane] = 0
        for row in self._rows():
            column = ir.let(self._column(block.lane, row))
            factor = ir.let(request.normaliser(ir.let(_Tables(request, tile).origin(column, row)), ir.let))
            self._normalisers[row, block.lane] = factor
            own.value |= select(tirx.all(column < tile.columns, row < tile.rows, factor > 0), bit(row), 0)
        block.sync()
        atomic("Or", self._left[block.lane], own.value)
        block.sync()

    def _skip(self, tried: Expr, number: Expr, failed: ir.Array) -> None:
        block, failures = self._block, ir.let(tried & ~self._left[self._block.lane])
        block.sync()  # Every warp has read what is left.
        for row in self._rows():
            word = self._by_column(failures, row)
            with ir.when(block.lane == 0):
                failed[number, row] = word
            with ir.when(has_bit(skipped(word), block.lane)):
                atomic("And", self._left[self._owner(block.lane, row)], ~bit(row))
        block.sync()

    def _try(self, stage: Expr, left: Expr) -> None:
        """Drops the windows that fail a stage."""
        block, stages = self._block, self._request.stages
        share = self._share(left, ir.let(stages.any_order[stage]) != 0)
        origins, factors = ir.local("origins", self._slots, "int32"), ir.local("factors", self._slots, "float32")
        for slot in share.each():
            origins[slot], factors[slot] = self._window(block.lane, ir.let(tirx.max(share.rows[slot], 0)))
        entry = self._tables.entry
        windows = Windows(self._slots, share.each, lambda i, cell: entry(origins[i], cell), factors.__getitem__)
        totals = self._add_up(stage, windows, share.part, share.parts, share.used > 0)
        for slot in share.each():
            self._subtotals[block.warp, slot, block.lane] = totals[slot]
        block.sync()  # Every warp has also read what is left.
        for slot in share.each():
            with ir.when(share.part == 0, share.rows[slot] >= 0):
                for part in ir.loop(1, share.parts):
                    totals[slot] += self._subtotals[block.warp + part, slot, block.lane]
                with ir.when(tirx.Not(stages.passes(stage, totals[slot]))):
                    atomic("And", self._left[block.lane], ~bit(share.rows[slot]))
        block.sync()

    def _share(self, left: Expr, any_order: Expr) -> _Share:
        """A lane's windows are cut into runs that fill the slots, and some neighbouring warps take each run."""
        block, most = self._block, warp_reduce(count_bits(left), tirx.max)
        # The numbers of runs and of parts are powers of two, which saves three divisions.
        run_bits = ir.let(bit_length(tirx.max(most - 1, 0) // self._slots))
        part_bits = ir.let(select(any_order, block.warps.bit_length() - 1 - run_bits, 0))
        parts, length = ir.let(1 << part_bits), ir.let((most + (1 << run_bits) - 1) >> run_bits)
        first = ir.let((block.warp >> part_bits) * length)
        rows, rest = ir.local("rows", self._slots, "int32"), _without_first(left, first)
        for slot in ir.unroll(self._slots):
            rows[slot] = pop_bit(rest)
        return _Share(rows, ir.let(tirx.min(most - first, length)), ir.let(block.warp & (parts - 1)), parts)

    def _finish(self, first_stage: Expr, left: Expr) -> None:
        """Drops the windows that fail any stage from one on. The warps take them in turn."""
        block, through = self._block, warp_scan(self._block, count_bits(left))
        block.sync()  # Every warp has read what is left.
        for rank in ir.loop(block.warp, shuffle(through, WARP - 1), block.warps):
            owner = ir.let(count_bits(ballot(through <= rank)))
            rest = _without_first(shuffle(left, owner), rank - shuffle(through - count_bits(left), owner))
            row = ir.let(pop_bit(rest))
            passes = self._passes_from(first_stage, *map(ir.let, self._window(owner, row)))
            with ir.when(block.lane == 0, tirx.Not(passes)):
                atomic("And", self._left[owner], ~bit(row))
        block.sync()

    def _passes_from(self, first_stage: Expr, origin: Expr, factor: Expr) -> Expr:
        """A warp's lanes share a stage's trees. If the order of their sum matters, each lane adds up all."""
        stages, stage, passes = self._request.stages, ir.variable(first_stage), ir.variable(True)
        window = Windows(1, lambda: iter([0]), lambda _, cell: self._tables.entry(origin, cell), lambda _: factor)
        with ir.repeat(stage.value < stages.count, passes.value):
            any_order = ir.let(stages.any_order[stage.value]) != 0
            parts = ir.let(select(any_order, WARP, 1))
            own = self._add_up(stage.value, window, self._block.lane & (parts - 1), parts)[0]
            passes.value = stages.passes(stage.value, select(any_order, warp_reduce(own, operator.add), own))
            stage.value += 1
        return passes.value

    def _window(self, owner: Expr, row: Expr) -> tuple[Expr, Expr]:
        """Its origin and its normaliser."""
        return self._tables.origin(self._column(owner, row), row), self._normalisers[row, owner]

    def _add_up(self, stage: Expr, windows: Windows, part: Expr, parts: Expr, is_any: Expr = True) -> ir.Array:
        """Each slot's sum over one of some equal parts of a stage's trees."""
        stages, totals = self._request.stages, ir.local("totals", windows.slots, "float64")
        for slot in windows.each():
            totals[slot] = 0
        tree, end = ir.variable(stages.starts[stage] + part), ir.let(select(is_any, stages.starts[stage + 1], 0))
        with ir.repeat(tree.value < end):
            stages.nodes.add_leaves(tree.value, self._tables.node, windows, totals)
            tree.value += parts
        return totals


def _without_first(bits: Expr, count: Expr) -> ir.Variable:
    """A word, less so many of its lowest bits that are set."""
    rest = ir.variable(bits)
    for _ in ir.loop(count):
        rest.value &= rest.value - cast(1, "uint32")
    return rest
