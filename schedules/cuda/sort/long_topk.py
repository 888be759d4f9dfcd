"""Top-k of long rows by threshold filtering, in three launches that use the whole GPU.

1. A row is interleaved among about 4k groups, and each finds its best item. The k-th of those bounds the row's top k.
2. Each block finds that bound by radix select, and lists the items of its part of the row that are within it: a little
   over k in all.
3. The listed items are rank-sorted.

The interleaving is pseudorandom, so that no period in the data crowds the best items into a few groups. If the list
overflows all the same, one block radix-selects from the whole row.
"""

from collections.abc import Callable
from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, product, select
from tvm_vision.ops.sort.keys import last_key, pack_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import LaneSums
from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import atomic
from ..schedule import CudaSchedule
from .segments import Segments

_MIN_LENGTH = 32768
"""The longest row that `block_topk` takes."""
_MAX_K = 2048
"""The list of 2k packed items then takes 32 KiB of shared memory, which every GPU has."""
_MAX_PAIRS = 1 << 26
"""A heuristic limit on k * k, summed over the rows: the number of comparisons in the rank sort."""
_CAPACITY = 2 * _MAX_K
_BOUND_THREADS = 1024
_RANK_THREADS = 512
_MAX_SHORTER_ROWS = 16
_VERY_LONG = 1 << 20
"""Heuristics for ragged rows: with more rows, all shorter, the rank sort costs what the fewer passes save."""
_HASH = 0x9E37_79B1
"""The multiplier of Fibonacci hashing. It gets the square of a step, since a linear hash has periods of its own."""


@attrs.frozen
class LongTopkConfig:
    group_threads: int = 256
    """The threads of a block that takes 32 groups."""
    blocks: int = 132
    """How many blocks the rows are spread over at least, before `Device.scaled`."""
    in_flight: int = 8

    search_space: ClassVar = {"group_threads": (128, 256, 512), "blocks": (66, 132), "in_flight": (4, 8)}


class LongTopk:
    def __init__(self, program: ir.Program, rows: Segments, schedule: CudaSchedule) -> None:
        self._config = schedule.config(LongTopkConfig)
        self._rows = rows.evaluated()
        self._blocks = blocks = schedule.device.scaled(self._config.blocks)
        self._group_threads = self._config.group_threads
        k = tirx.min(rows.k, _MAX_K)
        self.fits = self._fits(self._rows)
        count = self._scratch_rows(rows)
        parts = blocks // tirx.max(rows.count, 1)
        groups = tirx.max(tirx.ceildiv(4 * k, WARP), parts) * WARP
        self._best = program.array("group_best", (count, groups), "uint64")
        self._listed = program.array("listed", (count, _CAPACITY), "uint64")
        self._within = program.array("within", (count,), "int32")
        self._groups = ir.host_let(groups)
        self._parts = ir.host_let(tirx.max(parts, 1))

    def run(self) -> None:
        self._find_best_of_groups()
        self._list_within_bound()
        self._rank()

    def _fits(self, rows: Segments) -> Expr:
        k = tirx.min(rows.k, _MAX_K)
        is_few = tirx.all(rows.k <= _MAX_K, product(rows.count, tirx.max(k * k, 1 << 16)) <= _MAX_PAIRS)
        return tirx.all(rows.length > _MIN_LENGTH, rows.count > 0, rows.k > 0, is_few)

    def _scratch_rows(self, rows: Segments) -> Expr:
        return select(self._fits(rows), rows.count, 0)

    def _row(self, row: Expr) -> Segments:
        """The rows, with the length of this one."""
        return self._rows

    def _listing_blocks(self) -> Expr:
        return self._rows.count * self._parts

    def _listing_part(self, block: Block) -> tuple[Expr, Expr, Expr]:
        """A block's row, its part, and the row's number of parts. It is idle unless its part is below that."""
        return ir.let(block.index // self._parts), ir.let(block.index % self._parts), self._parts

    def _pad(self, block: Block, row: Expr, count: Expr) -> None:
        """Emits the ranks that a row with only `count` items lacks."""

    def _find_best_of_groups(self) -> None:
        """A block takes a group in each lane, and its warps split the row."""
        groups = self._groups
        config = self._config
        with kernel(self._rows.count * (groups // WARP), self._group_threads, 1024 // self._group_threads) as block:
            of_warps = block.shared("best", (block.warps, WARP), "uint64")
            best = ir.variable(last_key("uint64"))
            row, first = ir.let(block.index // (groups // WARP)), ir.let(block.index % (groups // WARP) * WARP)
            rows = self._row(row)

            def interleaved(step: Expr) -> Expr:
                step = ir.let(step)
                return step * groups + _rotated(first, block.lane, groups, step)

            steps = block.warp, tirx.ceildiv(rows.length, groups), block.warps
            for key, index in rows.items(row, *steps, config.in_flight, interleaved):
                best.value = tirx.min(best.value, pack_key(key, index))
            of_warps[block.warp, block.lane] = best.value
            block.sync()
            with ir.when(block.warp == 0):
                for warp in ir.unroll(block.warps):
                    best.value = tirx.min(best.value, of_warps[warp, block.lane])
                self._best[row, first + block.lane] = best.value
            with ir.when(first + block.thread == 0):
                self._within[row] = 0

    def _list_within_bound(self) -> None:
        """A block lists its items in shared memory first, because atomics on a row's one counter serialize."""
        with kernel(self._listing_blocks(), _BOUND_THREADS) as block:
            items = block.shared("items", _CAPACITY, "uint64")
            counts = block.shared("counts", 2, "int32")
            row, part, parts = self._listing_part(block)
            rows = self._row(row)
            with ir.when(block.thread == 0):
                counts[0] = 0
            among_groups = RadixSelect(block, BlockScan(block), "uint64")
            bound = among_groups.bound(self._groups, rows.k, lambda i: self._best[row, i], rows.k // 16)
            stop = select(part < parts, rows.length, 0)
            bounds = part * block.threads + block.thread, stop, tirx.max(parts, 1) * block.threads
            for key, index in rows.items(row, *bounds, self._config.in_flight):
                with ir.when(pack_key(key, index) <= bound, index < rows.length):
                    slot = atomic("Add", counts[0], 1)
                    with ir.when(slot < _CAPACITY):
                        items[slot] = pack_key(key, index)
            block.sync()
            with ir.when(block.thread == 0):
                counts[1] = atomic("Add", self._within[row], counts[0])
            block.sync()
            own = ir.let(counts[0])
            first = ir.let(counts[1])
            for slot in block.strided(tirx.min(own, _CAPACITY - first)):
                self._listed[row, first + slot] = items[slot]

    def _rank(self) -> None:
        """A block ranks 32 listed items at a time, one in each lane, and its warps split the comparisons."""
        rows = self._rows
        parts = ir.host_let(tirx.ceildiv(rows.k * 11, 8 * WARP))
        with kernel(rows.count * parts, _RANK_THREADS, resident=3) as block:
            items = block.shared("items", _CAPACITY, "uint64")
            lane_sums = LaneSums(block)
            row = ir.let(block.index % rows.count)
            part = ir.let(block.index // rows.count)
            count = ir.variable(self._within[row])
            step = ir.variable(parts * WARP)
            rows = self._row(row)

            def put(slot: Expr, key: Expr, index: Expr) -> None:
                items[slot] = pack_key(key, index)

            with ir.cases() as case:
                with case(count.value <= _CAPACITY):
                    for slot in block.strided(count.value):
                        items[slot] = self._listed[row, slot]
                with case(part == 0):
                    select_from_row = RadixSelect(block, BlockScan(block), rows.key_type)
                    select_from_row(rows.length, rows.k, lambda index: rows.key(row, index), put)
                    count.value = rows.k
                    step.value = WARP
                with case():
                    count.value = 0
            for slot in block.strided(count.value, tirx.ceildiv(count.value, WARP) * WARP):
                items[slot] = last_key("uint64")
            block.sync()
            self._pad(block, row, select(part == 0, count.value, rows.k))
            for first in ir.loop(part * WARP, count.value, step.value):
                own = ir.let(items[first + block.lane])
                before = ir.variable(0)
                for base in ir.loop(block.warp * WARP, count.value, block.threads):
                    for i in ir.unroll(WARP):
                        before.value += cast(items[base + i] < own, "int32")
                rank = lane_sums(before.value)
                with ir.when(block.warp == 0, first + block.lane < count.value):
                    rows.emit_if_in_top_k(row, rank, ir.let(cast(cast(own, "uint32"), "int32")))
                block.sync()


class RaggedLongTopk(LongTopk):
    """For rows of up to `rows.length` items, `total` in all. Where a row has fewer than k, the index -1 is emitted."""

    def __init__(
        self,
        program: ir.Program,
        rows: Segments,
        schedule: CudaSchedule,
        length_of: Callable[[Expr], Expr],
        total: Expr,
    ) -> None:
        super().__init__(program, rows, schedule)
        self._length_of = length_of
        self._items_per_part = ir.host_let(ir.host_let(total) // tirx.max(self._blocks - self._rows.count, 1) + 1)
        # The longest rows have most of the items, and no more groups than the others.
        self._group_threads = min(2 * self._config.group_threads, 1024)

    def _fits(self, rows: Segments) -> Expr:
        is_worthwhile = tirx.any(rows.count <= _MAX_SHORTER_ROWS, rows.length >= _VERY_LONG)
        return tirx.all(super()._fits(rows), rows.count <= self._blocks // 2, is_worthwhile)

    def _scratch_rows(self, rows: Segments) -> Expr:
        """An upper bound, because TVM takes seconds to simplify a formula with the greatest of several lengths."""
        return tirx.min(rows.count, self._blocks // 2)

    def _row(self, row: Expr) -> Segments:
        return attrs.evolve(self._rows, length=self._length_of(row))

    def _listing_blocks(self) -> Expr:
        return self._blocks

    def _listing_part(self, block: Block) -> tuple[Expr, Expr, Expr]:
        """Each row gets parts in proportion to its length."""
        row, part, parts = ir.variable(-1), ir.variable(block.index), ir.variable(0)
        with ir.repeat(part.value >= parts.value, row.value < self._rows.count - 1):
            part.value -= parts.value
            row.value += 1
            parts.value = tirx.ceildiv(self._length_of(row.value), self._items_per_part)
        return row.value, part.value, parts.value

    def _pad(self, block: Block, row: Expr, count: Expr) -> None:
        for rank in block.strided(count, self._rows.k):
            self._rows.emit(row, rank, tirx.const(-1))


def _rotated(first: Expr, lane: Expr, groups: Expr, step: Expr) -> Expr:
    """A permutation of the groups for each step, which rotates the runs of 32 and shuffles the lanes within them."""
    step, count = cast(step, "uint32"), cast(groups, "uint32")
    hashed = ir.let(step * ir.let(step * cast(_HASH, "uint32")))
    offset = cast(cast(hashed, "uint64") * cast(count, "uint64") >> cast(32, "uint64"), "int32")
    column = ir.let(cast(first + (offset ^ lane), "uint32"))
    return cast(tirx.min(column, ir.let(column - count)), "int32")  # The difference wraps around if it is negative.
