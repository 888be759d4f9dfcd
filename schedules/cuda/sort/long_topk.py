"""Top-k of long rows by threshold filtering, in three launches that use the whole GPU.

1. A row is interleaved among about 4k groups, and each finds its best item. The k-th of those bounds the row's top k.
2. Each block finds that bound by radix select, and lists the items of its part of the row that are within it: a little
   over k in all.
3. The listed items are rank-sorted.

The interleaving is pseudorandom, so that no period in the data crowds the best items into a few groups. If the list
overflows all the same, one block radix-selects from the whole row.
"""

from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, product, select
from tvm_vision.ops.sort.keys import last_key, pack_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import LaneSums
from ..primitives.launch import WARP, kernel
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
        blocks = schedule.device.scaled(self._config.blocks)
        k = tirx.min(rows.k, _MAX_K)
        is_few = tirx.all(rows.k <= _MAX_K, product(rows.count, tirx.max(k * k, 1 << 16)) <= _MAX_PAIRS)
        self.fits = tirx.all(rows.length > _MIN_LENGTH, rows.count > 0, rows.k > 0, is_few)
        count = select(self.fits, rows.count, 0)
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

    def _find_best_of_groups(self) -> None:
        """A block takes a group in each lane, and its warps split the row."""
        rows = self._rows
        groups = self._groups
        config = self._config
        with kernel(rows.count * (groups // WARP), config.group_threads, 1024 // config.group_threads) as block:
            of_warps = block.shared("best", (block.warps, WARP), "uint64")
            best = ir.variable(last_key("uint64"))
            row, first = ir.let(block.index // (groups // WARP)), ir.let(block.index % (groups // WARP) * WARP)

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
        rows = self._rows
        parts = self._parts
        with kernel(rows.count * parts, _BOUND_THREADS) as block:
            items = block.shared("items", _CAPACITY, "uint64")
            counts = block.shared("counts", 2, "int32")
            row, part = ir.let(block.index // parts), ir.let(block.index % parts)
            with ir.when(block.thread == 0):
                counts[0] = 0
            among_groups = RadixSelect(block, BlockScan(block), "uint64")
            bound = among_groups.bound(self._groups, rows.k, lambda i: self._best[row, i], rows.k // 16)
            bounds = part * block.threads + block.thread, rows.length, parts * block.threads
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
            for first in ir.loop(part * WARP, count.value, step.value):
                own = ir.let(items[first + block.lane])
                before = ir.variable(0)
                for base in ir.loop(block.warp * WARP, count.value, block.threads):
                    for i in ir.unroll(WARP):
                        before.value += cast(items[base + i] < own, "int32")
                rank = lane_sums(before.value)
                with ir.when(block.warp == 0):
                    rows.emit_if_in_top_k(row, rank, ir.let(cast(cast(own, "uint32"), "int32")))
                block.sync()


def _rotated(first: Expr, lane: Expr, groups: Expr, step: Expr) -> Expr:
    """A permutation of the groups for each step, which rotates the runs of 32 and shuffles the lanes within them."""
    step, count = cast(step, "uint32"), cast(groups, "uint32")
    hashed = ir.let(step * ir.let(step * cast(_HASH, "uint32")))
    offset = cast(cast(hashed, "uint64") * cast(count, "uint64") >> cast(32, "uint64"), "int32")
    column = ir.let(cast(first + (offset ^ lane), "uint32"))
    return cast(tirx.min(column, ir.let(column - count)), "int32")  # The difference wraps around if it is negative.
