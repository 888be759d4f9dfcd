"""Merging the classes' survivors into one table of detections for each image, in one launch after `trimmed`.

An image's first block pads its table. If the survivors are few, it also ranks them all. Otherwise each
class's own blocks rank its survivors, by searching the other classes' sorted lists.
"""

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, cast, dtype_of, select
from tvm_vision.ops.nms.detections import DetectionTable, MergeClasses
from tvm_vision.ops.sort.keys import precedes

from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import LaneSums, count_leading
from ..primitives.launch import WARP, Block, kernel
from ..primitives.warp import ballot
from ..schedule import CudaSchedule
from .per_class import ClassesConfig
from .trim_survivors import has_many_lists, trimmed

_FEW_AMONG_MANY = 512
"""Searching many lists is slow, so one block then ranks up to so many survivors. Otherwise it takes one a thread."""


@CudaSchedule.program(MergeClasses)
def merge_classes(request: MergeClasses, schedule: CudaSchedule) -> Results:
    config, (batch, _, classes) = schedule.config(ClassesConfig), request.scores.shape
    request = attrs.evolve(request, survivors=trimmed(request.survivors, request.limit))
    with ir.Program("merge_classes") as program:
        table = DetectionTable(program, request)
        spare = schedule.device.multiprocessors // tirx.max(batch * classes, 1)
        longest = tirx.ceildiv(request.survivors.keys.shape[2], WARP)
        parts = ir.host_let(tirx.max(tirx.min(spare, longest), config.merge_blocks))
        jobs = classes * parts + 1
        with kernel(batch * jobs, config.merge_threads, resident=1536 // config.merge_threads) as block:
            image, job = _Image(block, request, table, ir.let(block.index % batch)), ir.let(block.index // batch)
            with ir.cases() as case:
                with case(job == 0):
                    image.pad_and_rank_few()
                with case():
                    image.rank_class(ir.let((job - 1) % classes), (job - 1) // classes, parts, config.merge_ways)
    return table.results()


class _Image:
    def __init__(self, block: Block, request: MergeClasses, table: DetectionTable, b: Expr) -> None:
        self._block, self._table, self._b, self._scan = block, table, b, BlockScan(block)
        self._survivors, self._limit, self._classes = request.survivors, request.limit, request.scores.shape[2]
        self._room = max(block.threads, _FEW_AMONG_MANY)
        self._few = ir.let(select(has_many_lists(request.survivors), self._room, block.threads))

    def pad_and_rank_few(self) -> None:
        block, table, b, (keys, indices, _) = self._block, self._table, self._b, self._survivors
        total, listed = self._list_survivors()
        with ir.when(total <= self._few):
            all_keys = block.shared("keys", self._room, dtype_of(keys))
            all_indices = block.shared("indices", self._room, "int32")
            for own in block.share(total):
                c, slot = ir.let(listed[own, 0]), ir.let(listed[own, 1])
                all_keys[own], all_indices[own] = keys[b, c, slot], indices[b, c, slot]
            block.sync()
            for own in block.share(total):
                key, index, rank = ir.let(all_keys[own]), ir.let(all_indices[own]), ir.variable(0)
                for other in ir.loop(total):
                    tie_index = _tie_index(index, other < own)
                    rank.value += cast(precedes(all_keys[other], all_indices[other], key, tie_index), "int32")
                with ir.when(rank.value < self._limit):
                    table.write(b, rank.value, index, ir.let(listed[own, 0]))
        for row in block.share(total, self._limit):
            table.pad(b, row)
        with ir.when(block.thread == 0):
            table.count[b] = tirx.min(total, self._limit)

    def rank_class(self, c: Expr, part: Expr, parts: Expr, ways: int) -> None:
        """Ranks and writes a class's survivors, 32 at a time. The warps share the searches in the other classes."""
        block, b, (keys, indices, counts) = self._block, self._b, self._survivors
        add_up, count, base = LaneSums(block), ir.let(counts[b, c]), ir.variable(part * WARP)
        with ir.when(base.value < count):
            base.value = select(self._total() <= self._few, count, base.value)
        with ir.repeat(base.value < count):
            slot = ir.let(tirx.min(base.value + block.lane, count - 1))
            key, index, before = ir.let(keys[b, c, slot]), ir.let(indices[b, c, slot]), ir.variable(0)
            for other in ir.loop(block.warp, self._classes, block.warps):
                tie_index = _tie_index(index, other < c)
                before.value += count_leading(
                    counts[b, other],
                    lambda i: precedes(keys[b, other, i], indices[b, other, i], key, tie_index),
                    ways,
                )
            rank = add_up(before.value, everywhere=True)
            with ir.when(block.warp == 0, base.value + block.lane < count, rank < self._limit):
                self._table.write(b, rank, index, c)
            is_past_limit = ballot(rank >= self._limit) != 0
            base.value = select(is_past_limit, count, base.value + parts * WARP)

    def _total(self) -> Expr:
        part = ir.variable(0)
        for c in self._block.share(self._classes):
            part.value += self._survivors.counts[self._b, c]
        return self._scan(part.value)[1]

    def _list_survivors(self) -> tuple[Expr, ir.Array]:
        """The number of survivors, and if they are few, the class and the slot of each."""
        block, total = self._block, ir.variable(0)
        listed = block.shared("listed", (self._room, 2), "int32")
        for base in ir.loop(0, self._classes, block.threads):
            c = base + block.thread
            count = ir.let(tirx.if_then_else(c < self._classes, self._survivors.counts[self._b, c], 0))
            before, added = self._scan(count)
            with ir.when(total.value + added <= self._few):
                for slot in ir.loop(count):
                    listed[total.value + before + slot, 0], listed[total.value + before + slot, 1] = c, slot
            total.value += added
        block.sync()
        return ir.let(total.value), listed


def _tie_index(index: Expr, is_lower_class: Expr) -> Expr:
    """The index to compare with another class's. The same box with the same score comes first in the lower class."""
    return ir.let(index + cast(is_lower_class, "int32"))
