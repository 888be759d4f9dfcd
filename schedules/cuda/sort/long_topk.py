"""Top-k of long rows by threshold filtering, in three launches that use the whole GPU.

1. A row is interleaved among about 4k groups, and each finds its best item. The k-th of those bounds the row's top k.
2. Each block finds that bound by radix select, and lists the items of its part of the row that are within it: a little
   over k in all.
3. The listed items are rank-sorted.

A very long row is read only once. A strand is the part of a group that one thread reads, and step 1 also records each
strand's runner-up: its best item other than the group's best. Step 2 then lists the groups' best items, and reads only
the few strands whose runner-up is within the bound.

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
from ..primitives.warp import shuffle
from ..schedule import CudaSchedule
from .segments import Segments

_MIN_LENGTH = 32768
"""The longest row that `block_topk` takes."""
_MAX_LENGTH = 2**31 - 2**26
"""Leaves room for the indices past the end of a row that the last round of a loop computes."""
_MAX_K = 2048
"""The list of 2k packed items then takes 32 KiB of shared memory, which every GPU has."""
_MAX_PAIRS = 1 << 26
"""A heuristic limit on k * k, summed over the rows: the number of comparisons in the rank sort."""
_CAPACITY = 2 * _MAX_K
_BOUND_THREADS = 1024
_RANK_THREADS = 512
_KEYS_IN_FLIGHT = 8
_STRANDS_IN_FLIGHT = 4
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
    min_strand: int = 8
    """A row whose strands have fewer items is read twice, which costs no more than recording them."""

    search_space: ClassVar = {
        "group_threads": (128, 256, 512),
        "blocks": (66, 132),
        "in_flight": (4, 8, 16),
        "min_strand": (2, 8, 32, 1000),
    }


class LongTopk:
    _THREAD_FACTOR = 1
    _RANK_RESIDENT = 3

    def __init__(self, program: ir.Program, rows: Segments, schedule: CudaSchedule) -> None:
        self._config = schedule.config(LongTopkConfig)
        self._rows = rows.evaluated()
        self._blocks = blocks = schedule.device.scaled(self._config.blocks)
        self._group_threads = self._THREAD_FACTOR * self._config.group_threads
        k = tirx.min(rows.k, _MAX_K)
        self.fits = self._fits(self._rows)
        count = self._scratch_rows(rows)
        parts = blocks // tirx.max(rows.count, 1)
        groups = tirx.max(tirx.ceildiv(4 * k, WARP), parts) * WARP
        self._best = program.array("group_best", (count, groups), "uint64")
        strands = tirx.min(groups * (self._group_threads // WARP), self._max_strands(rows))
        self._runners_up = program.array("runners_up", (count, strands), "uint64")
        self._listed = program.array("listed", (count, _CAPACITY), "uint64")
        self._within = program.array("within", (count,), "int32")
        self._groups = ir.host_let(groups)
        self._strands = self._groups * (self._group_threads // WARP)
        self._parts = ir.host_let(tirx.max(parts, 1))

    def run(self) -> None:
        self._find_best_of_groups()
        self._list_within_bound()
        self._rank()

    def _fits(self, rows: Segments) -> Expr:
        k = tirx.min(rows.k, _MAX_K)
        is_few = tirx.all(rows.k <= _MAX_K, product(rows.count, tirx.max(k * k, 1 << 16)) <= _MAX_PAIRS)
        return tirx.all(rows.length > _MIN_LENGTH, rows.length <= _MAX_LENGTH, rows.count > 0, rows.k > 0, is_few)

    def _scratch_rows(self, rows: Segments) -> Expr:
        return select(self._fits(rows), rows.count, 0)

    def _row(self, row: Expr) -> Segments:
        """The rows, with the length of this one."""
        return self._rows

    def _max_strands(self, rows: Segments) -> Expr:
        return rows.length // self._config.min_strand

    def _is_read_once(self, rows: Segments) -> Expr:
        return self._strands <= self._max_strands(rows)

    def _emitted_index(self, item: Expr) -> Expr:
        return _index_of(item)

    def _find_best_of_groups(self) -> None:
        """A block takes a group in each lane, and its warps split the row."""
        runs = self._groups // WARP
        with kernel(self._rows.count * runs, self._group_threads, 1024 // self._group_threads) as block:
            of_warps = block.shared("best", (block.warps, WARP), "uint64")
            row, run = ir.let(block.index // runs), ir.let(block.index % runs)
            rows = self._row(row)
            own, second = self._best_of_strand(block, rows, row, run)
            of_warps[block.warp, block.lane] = own
            block.sync()
            with ir.when(tirx.any(block.warp == 0, self._is_read_once(rows))):
                best = ir.variable(own)
                for warp in ir.unroll(block.warps):
                    best.value = tirx.min(best.value, of_warps[warp, block.lane])
                with ir.when(block.warp == 0):
                    self._best[row, run * WARP + block.lane] = best.value
                with ir.when(self._is_read_once(rows)):
                    self._runners_up[row, run * block.threads + block.thread] = select(own == best.value, second, own)
            with ir.when(run + block.thread == 0):
                self._within[row] = 0

    def _best_of_strand(self, block: Block, rows: Segments, row: Expr, run: Expr) -> tuple[Expr, Expr]:
        """The best item of the thread's strand, and a lower bound on its second best that has that one's key."""
        groups = self._groups
        in_flight = self._config.in_flight
        last = last_key(rows.key_type)
        best, second = ir.variable(last), ir.variable(last)
        best_index = ir.variable(_index_in_group(run, groups, block.warp) ^ block.lane)
        keys = ir.local("keys", in_flight, rows.key_type)
        indices = ir.local("indices", in_flight, "int32")

        def read(key_at: Callable[[Expr], Expr]) -> None:
            for i in ir.unroll(in_flight):
                keys[i] = key_at(indices[i])

        def padded_key(index: Expr) -> Expr:
            return select(index < rows.length, ir.let(rows.key(row, tirx.min(index, rows.length - 1))), last)

        whole_steps = ir.let(rows.length // groups)
        for step in ir.loop(block.warp, tirx.ceildiv(rows.length, groups), block.warps * in_flight):
            # Arithmetic would limit the speed, so the lanes share the hashing, and only the last round tests bounds.
            of_lane = _index_in_group(run, groups, ir.let(step + block.lane % in_flight * block.warps))
            for i in ir.unroll(in_flight):
                indices[i] = shuffle(of_lane, i) ^ block.lane
            with ir.cases() as case:
                with case(step + (in_flight - 1) * block.warps < whole_steps):
                    read(lambda index: rows.key(row, index))
                with case():
                    read(padded_key)
            for i in ir.unroll(in_flight):
                second.value = tirx.min(second.value, tirx.max(best.value, keys[i]))
                best_index.value = select(keys[i] < best.value, indices[i], best_index.value)
                best.value = tirx.min(best.value, keys[i])
        earliest = select(second.value == best.value, best_index.value + groups, 0)
        return ir.let(pack_key(best.value, best_index.value)), ir.let(pack_key(second.value, earliest))

    def _list_within_bound(self) -> None:
        """A block lists its items in shared memory first, because atomics on a row's one counter serialize."""
        with kernel(self._rows.count * self._parts, _BOUND_THREADS) as block:
            items = block.shared("items", _CAPACITY, "uint64")
            counts = block.shared("counts", 2, "int32")
            row, part = ir.let(block.index // self._parts), ir.let(block.index % self._parts)
            rows = self._row(row)
            with ir.when(block.thread == 0):
                counts[0] = 0
            block.sync()
            among_groups = RadixSelect(block, BlockScan(block), "uint64")
            # A row of at most k items needs no bound, and its empty groups would tie through every digit of the key.
            slack = ir.let(select(rows.length <= rows.k, self._groups, rows.k // 16))
            bound = among_groups.bound(self._groups, rows.k, lambda i: self._best[row, i], slack)

            def offer(item: Expr) -> None:
                with ir.when(item <= bound, _index_of(item) < rows.length):
                    slot = atomic("Add", counts[0], 1)
                    with ir.when(slot < _CAPACITY):
                        items[slot] = item

            with ir.cases() as case:
                with case(self._is_read_once(rows)):
                    for group in ir.loop(block.thread * self._parts + part, self._groups, block.threads * self._parts):
                        offer(ir.let(self._best[row, group]))
                    self._offer_from_strands(block, rows, row, part, bound, offer)
                with case():
                    bounds = part * block.threads + block.thread, rows.length, self._parts * block.threads
                    for key, index in rows.items(row, *bounds, _KEYS_IN_FLIGHT):
                        offer(pack_key(key, index))
            block.sync()
            with ir.when(block.thread == 0):
                counts[1] = atomic("Add", self._within[row], counts[0])
            block.sync()
            own = ir.let(counts[0])
            first = ir.let(counts[1])
            for slot in block.strided(tirx.min(own, _CAPACITY - first)):
                self._listed[row, first + slot] = items[slot]

    def _offer_from_strands(
        self, block: Block, rows: Segments, row: Expr, part: Expr, bound: Expr, offer: Callable[[Expr], None]
    ) -> None:
        """Queues the strands whose runner-up is within the bound, and has a warp read each."""
        queue = block.shared("queue", _STRANDS_IN_FLIGHT * block.threads, "int32")
        queued = block.shared("queued", 1, "int32")
        runners_up = ir.local("runners_up", _STRANDS_IN_FLIGHT, "uint64")
        stride = ir.let(self._parts * block.threads)
        for first in ir.loop(part * block.threads, self._strands, stride * _STRANDS_IN_FLIGHT):
            for i in ir.unroll(_STRANDS_IN_FLIGHT):
                runners_up[i] = self._runners_up[row, tirx.min(first + i * stride + block.thread, self._strands - 1)]
            with ir.when(block.thread == 0):
                queued[0] = 0
            block.sync()
            for i in ir.unroll(_STRANDS_IN_FLIGHT):
                strand = first + i * stride + block.thread
                with ir.when(runners_up[i] <= bound, strand < self._strands):
                    is_tie = _key_of(runners_up[i]) == _key_of(bound)
                    queue[atomic("Add", queued[0], 1)] = strand * 2 + cast(is_tie, "int32")
            block.sync()
            for slot in ir.loop(block.warp, queued[0], block.warps):
                # If the runner-up ties with the bound, so does all that is wanted, and none of it comes later.
                last_index = tirx.min(cast(bound, "uint32"), cast(rows.length, "uint32"))
                stop = select(queue[slot] % 2 == 1, cast(last_index, "int32") + 1, rows.length)
                self._offer_strand(block, rows, row, ir.let(queue[slot] // 2), ir.let(stop), offer)
            block.sync()

    def _offer_strand(
        self, block: Block, rows: Segments, row: Expr, strand: Expr, stop: Expr, offer: Callable[[Expr], None]
    ) -> None:
        """Offers a strand's items before the index `stop`, except the best of its group."""
        groups = self._groups
        warps = self._group_threads // WARP
        run, warp, lane = strand // self._group_threads, strand // WARP % warps, strand % WARP
        best = ir.let(self._best[row, run * WARP + lane])

        def index_at(step: Expr) -> Expr:
            return ir.let(_index_in_group(run, groups, ir.let(step)) ^ lane)

        steps = warp + block.lane * warps, tirx.ceildiv(stop, groups), WARP * warps
        for key, index in rows.items(row, *steps, _STRANDS_IN_FLIGHT, index_at):
            with ir.when(index != _index_of(best)):
                offer(pack_key(key, index))

    def _rank(self) -> None:
        """A block ranks 32 listed items at a time, one in each lane, and its warps split the comparisons."""
        rows = self._rows
        parts = ir.host_let(tirx.ceildiv(rows.k * 11, 8 * WARP))
        with kernel(rows.count * parts, _RANK_THREADS, self._RANK_RESIDENT) as block:
            items = block.shared("items", _CAPACITY, "uint64")
            lane_sums = LaneSums(block)
            row = ir.let(block.index % rows.count)
            part = ir.let(block.index // rows.count)
            count = ir.variable(self._within[row])
            stop = ir.variable(tirx.max(count.value, rows.k))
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
                    count.value = stop.value = rows.k
                    step.value = WARP
                with case():
                    count.value = stop.value = 0
            for slot in block.strided(count.value, tirx.ceildiv(count.value, WARP) * WARP):
                items[slot] = last_key("uint64")
            block.sync()
            for first in ir.loop(part * WARP, stop.value, step.value):
                slot = first + block.lane
                own = ir.let(select(slot < count.value, items[slot], last_key("uint64")))
                before = ir.variable(0)
                for base in ir.loop(block.warp * WARP, count.value, block.threads):
                    for i in ir.unroll(WARP):
                        before.value += cast(items[base + i] < own, "int32")
                rank = ir.let(select(slot < count.value, lane_sums(before.value), slot))
                with ir.when(block.warp == 0):
                    rows.emit_if_in_top_k(row, rank, ir.let(self._emitted_index(own)))
                block.sync()


class RaggedLongTopk(LongTopk):
    """For rows of up to `rows.length` items. The index -1 is emitted for the last key, and where a row runs out."""

    _THREAD_FACTOR = 2
    """The longest rows have most of the items, and no more groups than the others."""
    _RANK_RESIDENT = 2
    """Leaves registers for `emit` to decode a box."""

    def __init__(
        self, program: ir.Program, rows: Segments, schedule: CudaSchedule, length_of: Callable[[Expr], Expr]
    ) -> None:
        super().__init__(program, rows, schedule)
        self._length_of = length_of

    def _fits(self, rows: Segments) -> Expr:
        is_worthwhile = tirx.any(rows.count <= _MAX_SHORTER_ROWS, rows.length >= _VERY_LONG)
        return tirx.all(super()._fits(rows), rows.count <= self._blocks // 2, is_worthwhile)

    def _scratch_rows(self, rows: Segments) -> Expr:
        """An upper bound, because TVM takes seconds to simplify a formula with the greatest of several lengths."""
        return tirx.min(rows.count, self._blocks // 2)

    def _row(self, row: Expr) -> Segments:
        return attrs.evolve(self._rows, length=self._length_of(row))

    def _emitted_index(self, item: Expr) -> Expr:
        return select(_key_of(item) < last_key("uint32"), _index_of(item), -1)


def _index_in_group(run: Expr, groups: Expr, step: Expr) -> Expr:
    """The item that the first of a run of 32 groups gets in a step. For the others, XOR it with their lane.

    So each step rotates the runs, and shuffles the lanes within them.
    """
    number, count = cast(step, "uint32"), cast(groups, "uint32")
    hashed = ir.let(number * ir.let(number * cast(_HASH, "uint32")))
    offset = cast(cast(hashed, "uint64") * cast(count, "uint64") >> cast(32, "uint64"), "int32")
    column = ir.let(cast(run * WARP + offset, "uint32"))
    wrapped = tirx.min(column, ir.let(column - count))  # The difference wraps around if it is negative.
    return ir.let(step * groups + cast(wrapped, "int32"))


def _key_of(item: Expr) -> Expr:
    return cast(item >> cast(32, "uint64"), "uint32")


def _index_of(item: Expr) -> Expr:
    return cast(cast(item, "uint32"), "int32")
