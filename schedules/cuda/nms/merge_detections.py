"""A k-way merge by ranking, from each class's survivors to a table of detections, in one launch after `trimmed`.

An image's first block pads its table. If the survivors are few, it also rank-sorts them all. Otherwise each class's
blocks rank its survivors, by searching the other classes' sorted lists. A few further blocks join a class that has most
of the image's survivors.
"""

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.ops.nms.detections import DetectionTable, MergeClasses
from tvm_vision.ops.nms.greedy import Survivors
from tvm_vision.ops.sort.keys import precedes

from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import LaneSums, count_leading
from ..primitives.launch import WARP, Block, kernel
from ..primitives.warp import ballot
from ..schedule import CudaSchedule
from .per_class import PerClassNmsConfig
from .trim_survivors import has_many_lists, trimmed

_MAX_RANKED_IN_BLOCK = 512
"""A heuristic: searching many lists is slow, so one block then ranks this many survivors, not one per thread."""
_MAX_ROUNDS = 4
"""A heuristic: the majority class gets further blocks if its own might take more rounds than this."""


@CudaSchedule.program(MergeClasses)
def merge_classes(request: MergeClasses, schedule: CudaSchedule) -> Results:
    request = attrs.evolve(request, survivors=trimmed(request.survivors, request.limit))
    with ir.Program("merge_classes") as program:
        table = DetectionTable(program, request)
        merge_into(table, request.survivors, request.limit, schedule)
    return table.results()


def merge_into(table: DetectionTable, survivors: Survivors, limit: Expr, schedule: CudaSchedule) -> None:
    """The launch that fills a table of `limit` rows."""
    config = schedule.config(PerClassNmsConfig)
    batch, classes, capacity = survivors.keys.shape
    spare = schedule.device.multiprocessors // tirx.max(batch, 1)
    longest = ir.host_let(tirx.ceildiv(capacity, WARP))
    parts = ir.host_let(tirx.max(tirx.min(spare // tirx.max(classes, 1), longest), config.merge_blocks))
    extra = ir.host_let(select(longest > _MAX_ROUNDS * parts, tirx.min(spare, longest - parts), 0))
    tasks = classes * parts + extra + 1
    with kernel(batch * tasks, config.merge_threads, resident=1536 // config.merge_threads) as block:
        image = _Image(block, survivors, limit, table, ir.let(block.index % batch))
        task = ir.let(block.index // batch)
        with ir.cases() as case:
            with case(task == 0):
                image.pad_and_rank_few()
            with case():
                c, part = image.share_of(task - 1, parts, extra)
                with ir.when(c >= 0):
                    image.rank_class(c, part, (parts, extra), config.merge_ways)


class _Image:
    def __init__(self, block: Block, survivors: Survivors, limit: Expr, table: DetectionTable, b: Expr) -> None:
        self._block = block
        self._table = table
        self._b = b
        self._scan = BlockScan(block)
        self._survivors = survivors
        self._limit = limit
        self._classes = survivors.counts.shape[1]
        self._capacity = max(block.threads, _MAX_RANKED_IN_BLOCK)
        self._max_ranked = ir.let(select(has_many_lists(survivors), self._capacity, block.threads))

    def pad_and_rank_few(self) -> None:
        block = self._block
        table = self._table
        b = self._b
        keys, indices, _ = self._survivors
        total, listed = self._list_survivors()
        with ir.when(total <= self._max_ranked):
            all_keys = block.shared("keys", self._capacity, str(keys.dtype))
            all_indices = block.shared("indices", self._capacity, "int32")
            for item in block.strided(total):
                c = ir.let(listed[item, 0])
                slot = ir.let(listed[item, 1])
                all_keys[item], all_indices[item] = keys[b, c, slot], indices[b, c, slot]
            block.sync()
            for item in block.strided(total):
                key, index = ir.let(all_keys[item]), ir.let(all_indices[item])
                rank = ir.variable(0)
                for other in ir.loop(total):
                    tie_index = _tie_index(index, other < item)
                    rank.value += cast(precedes(all_keys[other], all_indices[other], key, tie_index), "int32")
                with ir.when(rank.value < self._limit):
                    table.write(b, rank.value, index, ir.let(listed[item, 0]))
        for row in block.strided(total, self._limit):
            table.pad(b, row)
        with ir.when(block.thread == 0):
            table.count[b] = tirx.min(total, self._limit)

    def share_of(self, number: Expr, parts: Expr, extra: Expr) -> tuple[Expr, Expr]:
        """A block's class and part. The first `extra` blocks get the majority class, or -1 if there is none."""
        block = self._block
        c, part = ir.variable(-1), ir.variable(parts + number)
        with ir.cases() as case:
            with case(number >= extra):
                c.value, part.value = (number - extra) % self._classes, (number - extra) // self._classes
            with case():
                total = ir.let(self._total())
                for other in block.strided(self._classes):
                    c.value = select(self._survivors.counts[self._b, other] > total // 2, other, c.value)
                c.value = self._scan(c.value + 1)[1] - 1
        return c.value, part.value

    def rank_class(self, c: Expr, part: Expr, blocks: tuple[Expr, Expr], ways: int) -> None:
        """Ranks and writes a class's survivors, 32 at a time. The warps split the searches in the other classes.

        `blocks` is how many every class has, and how many more the majority class has.
        """
        block = self._block
        b = self._b
        keys, indices, counts = self._survivors
        lane_sums = LaneSums(block)
        count = ir.let(counts[b, c])
        base = ir.variable(part * WARP)
        parts = ir.variable(blocks[0])
        with ir.when(base.value < count):
            total = ir.let(self._total())
            base.value = select(total <= self._max_ranked, count, base.value)
            parts.value += select(count > total // 2, blocks[1], 0)
        with ir.repeat(base.value < count):
            slot = ir.let(tirx.min(base.value + block.lane, count - 1))
            key, index = ir.let(keys[b, c, slot]), ir.let(indices[b, c, slot])
            before = ir.variable(0)
            for other in ir.loop(block.warp, self._classes, block.warps):
                tie_index = _tie_index(index, other < c)
                before.value += count_leading(
                    select(other == c, 0, counts[b, other]),
                    lambda i: precedes(keys[b, other, i], indices[b, other, i], key, tie_index),
                    ways,
                )
            rank = lane_sums(before.value, everywhere=True) + slot
            with ir.when(block.warp == 0, base.value + block.lane < count, rank < self._limit):
                self._table.write(b, rank, index, c)
            is_past_limit = ballot(rank >= self._limit) != 0
            base.value = select(is_past_limit, count, base.value + parts.value * WARP)

    def _total(self) -> Expr:
        part = ir.variable(0)
        for c in self._block.strided(self._classes):
            part.value += self._survivors.counts[self._b, c]
        return self._scan(part.value)[1]

    def _list_survivors(self) -> tuple[Expr, ir.Array]:
        """The number of survivors, and if they are few, the class and the slot of each."""
        block = self._block
        total = ir.variable(0)
        listed = block.shared("listed", (self._capacity, 2), "int32")
        for base in ir.loop(0, self._classes, block.threads):
            c = base + block.thread
            count = ir.let(tirx.if_then_else(c < self._classes, self._survivors.counts[self._b, c], 0))
            before, added = self._scan(count)
            with ir.when(total.value + added <= self._max_ranked):
                for slot in ir.loop(count):
                    listed[total.value + before + slot, 0], listed[total.value + before + slot, 1] = c, slot
            total.value += added
        block.sync()
        return ir.let(total.value), listed


def _tie_index(index: Expr, is_lower_class: Expr) -> Expr:
    """The index to compare with another class's. The same box with the same score comes first in the lower class."""
    return ir.let(index + cast(is_lower_class, "int32"))
