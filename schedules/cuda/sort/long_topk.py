"""The first k items of long rows, in three launches that the whole GPU shares.

1. A row is dealt out to about 4k groups, and each finds its best item. The k-th of those bounds the row's first k.
2. Each block finds that bound, and lists the items of its part of the row that are within it: in all, a little over k.
3. The listed items are ranked by counting.

Only a row whose best items crowd into a few groups overflows its list. One block then selects from the whole row.
"""

from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, product, select
from tvm_vision.ops.sort.keys import joined, last_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import LaneSums
from ..primitives.launch import WARP, kernel
from ..primitives.memory import atomic
from ..schedule import CudaSchedule
from .segments import Segments

_LEAST_LENGTH = 32768
_MOST_WANTED = 2048
_MOST_PAIRS = 1 << 26
"""Of wanted items, in all rows. Beyond it, ranking by counting is too slow."""
_LISTED = 2 * _MOST_WANTED
_BOUND_THREADS, _RANK_THREADS = 1024, 512


@attrs.frozen
class LongTopkConfig:
    group_threads: int = 256
    """Those of a block that takes 32 groups."""
    blocks: int = 132
    """How many blocks the rows are spread over at least, before `Device.scaled`."""
    in_flight: int = 8

    search_space: ClassVar = {"group_threads": (128, 256, 512), "blocks": (66, 132), "in_flight": (4, 8)}


class LongTopk:
    def __init__(self, program: ir.Program, rows: Segments, schedule: CudaSchedule) -> None:
        self._config, self._rows = schedule.config(LongTopkConfig), rows.evaluated()
        blocks, k = schedule.device.scaled(self._config.blocks), tirx.min(rows.wanted, _MOST_WANTED)
        is_few = tirx.all(rows.wanted <= _MOST_WANTED, product(rows.count, tirx.max(k * k, 1 << 16)) <= _MOST_PAIRS)
        self.fits = tirx.all(rows.length > _LEAST_LENGTH, rows.count > 0, rows.wanted > 0, is_few)
        count, parts = select(self.fits, rows.count, 0), blocks // tirx.max(rows.count, 1)
        # An odd number of warps' worth, so that the columns of a flattened table are dealt to all groups.
        groups = (tirx.max(tirx.ceildiv(4 * k, WARP), parts) // 2 * 2 + 1) * WARP
        self._best = program.array("group_best", (count, groups), "uint64")
        self._listed = program.array("listed", (count, _LISTED), "uint64")
        self._within = program.array("within", (count,), "int32")
        self._groups, self._parts = ir.host_let(groups), ir.host_let(tirx.max(parts, 1))

    def run(self) -> None:
        self._find_best_of_groups()
        self._list_within_bound()
        self._rank()

    def _find_best_of_groups(self) -> None:
        """A block takes a group in each lane, and its warps take turns down the row."""
        rows, groups, config = self._rows, self._groups, self._config
        with kernel(rows.count * (groups // WARP), config.group_threads, 1024 // config.group_threads) as block:
            of_warps, best = block.shared("best", (block.warps, WARP), "uint64"), ir.variable(last_key("uint64"))
            row, first = ir.let(block.index // (groups // WARP)), ir.let(block.index % (groups // WARP) * WARP)

            def dealt(turn: Expr) -> Expr:
                return turn * groups + first + ((block.lane + turn) & WARP - 1)

            turns = block.warp, tirx.ceildiv(rows.length, groups), block.warps
            for key, index in rows.items(row, *turns, config.in_flight, dealt):
                best.value = tirx.min(best.value, joined(key, index))
            of_warps[block.warp, block.lane] = best.value
            block.sync()
            with ir.when(block.warp == 0):
                for warp in ir.unroll(block.warps):
                    best.value = tirx.min(best.value, of_warps[warp, block.lane])
                self._best[row, first + block.lane] = best.value
            with ir.when(first + block.thread == 0):
                self._within[row] = 0

    def _list_within_bound(self) -> None:
        """A block lists its items in shared memory first, since atomic updates of the rows' counts form one queue."""
        rows, parts = self._rows, self._parts
        with kernel(rows.count * parts, _BOUND_THREADS) as block:
            items, counts = block.shared("items", _LISTED, "uint64"), block.shared("counts", 2, "int32")
            row, part = ir.let(block.index // parts), ir.let(block.index % parts)
            with ir.when(block.thread == 0):
                counts[0] = 0
            among_groups = RadixSelect(block, BlockScan(block), "uint64")
            bound = among_groups.bound(self._groups, rows.wanted, lambda i: self._best[row, i], rows.wanted // 16)
            share = part * block.threads + block.thread, rows.length, parts * block.threads
            for key, index in rows.items(row, *share, self._config.in_flight):
                with ir.when(joined(key, index) <= bound, index < rows.length):
                    slot = atomic("Add", counts[0], 1)
                    with ir.when(slot < _LISTED):
                        items[slot] = joined(key, index)
            block.sync()
            with ir.when(block.thread == 0):
                counts[1] = atomic("Add", self._within[row], counts[0])
            block.sync()
            own, first = ir.let(counts[0]), ir.let(counts[1])
            for slot in block.share(tirx.min(own, _LISTED - first)):
                self._listed[row, first + slot] = items[slot]

    def _rank(self) -> None:
        """A block ranks 32 listed items at a time, one in each lane, and its warps share the counting."""
        rows = self._rows
        parts = ir.host_let(tirx.ceildiv(rows.wanted * 11, 8 * WARP))
        with kernel(rows.count * parts, _RANK_THREADS, resident=3) as block:
            items, add_up = block.shared("items", _LISTED, "uint64"), LaneSums(block)
            row, part = ir.let(block.index % rows.count), ir.let(block.index // rows.count)
            count, step = ir.variable(self._within[row]), ir.variable(parts * WARP)

            def put(slot: Expr, key: Expr, index: Expr) -> None:
                items[slot] = joined(key, index)

            with ir.cases() as case:
                with case(count.value <= _LISTED):
                    for slot in block.share(count.value):
                        items[slot] = self._listed[row, slot]
                with case(part == 0):
                    select_from_row = RadixSelect(block, BlockScan(block), rows.key_type)
                    select_from_row(rows.length, rows.wanted, lambda index: rows.key(row, index), put)
                    count.value, step.value = rows.wanted, WARP
                with case():
                    count.value = 0
            for slot in block.share(count.value, tirx.ceildiv(count.value, WARP) * WARP):
                items[slot] = last_key("uint64")
            block.sync()
            for first in ir.loop(part * WARP, count.value, step.value):
                own, before = ir.let(items[first + block.lane]), ir.variable(0)
                for base in ir.loop(block.warp * WARP, count.value, block.threads):
                    for i in ir.unroll(WARP):
                        before.value += cast(items[base + i] < own, "int32")
                rank = add_up(before.value)
                with ir.when(block.warp == 0):
                    rows.emit_if_wanted(row, rank, ir.let(cast(cast(own, "uint32"), "int32")))
                block.sync()
