"""A k-way merge by ranking, from each class's survivors to a table of detections, in one launch.

The blocks of an image each number its survivors, class after class, and then rank equal parts of them. Where that is
much work, they first drop those that cannot be among the best (`trim_survivors.py`). Every block repeats those first
steps, which takes no longer than waiting for one block to do them.

A survivor's rank is the sum of a search in each other class's sorted list, or where the lists are short, a count of the
survivors that precede it. The lists are staged in shared memory if they fit. A few survivors are simply rank-sorted by
the first block.
"""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, cast, clamp, select
from tvm_vision.ops.nms.detections import DetectionTable, MergeClasses
from tvm_vision.ops.nms.greedy import Survivors
from tvm_vision.ops.sort.keys import last_key, precedes

from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import count_leading
from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import atomic
from ..schedule import CudaSchedule
from .per_class import PerClassNmsConfig
from .trim_survivors import Cutoff

_FEW = 128
"""A heuristic: so many survivors are ranked sooner by a thread each than after numbering them."""
_STAGED_PER_THREAD = 4
_CHUNK = 16
"""How many comparisons are unrolled."""
_COMPARISONS_PER_SEARCH = 12
_COMPARISONS_PER_UNSTAGED_SEARCH = 48
_COMPARISONS_PER_QUICK_TRIM = 30_000
_COMPARISONS_PER_TRIM = 200_000
"""Heuristics: what a search in one list costs, and what trimming costs a block, in comparisons of two survivors."""


@CudaSchedule.program(MergeClasses)
def merge_classes(request: MergeClasses, schedule: CudaSchedule) -> Results:
    with ir.Program("merge_classes") as program:
        table = DetectionTable(program, request)
        merge_into(program, table, request.survivors, request.limit, schedule)
    return table.results()


def merge_into(
    program: ir.Program, table: DetectionTable, survivors: Survivors, limit: Expr, schedule: CudaSchedule
) -> None:
    """The launch that fills a table of `limit` rows."""
    config = schedule.config(PerClassNmsConfig)
    batch, classes, longest = survivors.keys.shape
    starts = program.array("list_starts", (batch, classes + 1), "int32")
    available = schedule.device.multiprocessors * config.merge_blocks // tirx.max(batch, 1)
    parts = ir.host_let(tirx.max(tirx.min(available, tirx.ceildiv(classes * longest, WARP)), 1))
    with kernel(batch * parts, config.merge_threads, resident=1024 // config.merge_threads) as block:
        b, part, limit = map(ir.let, (block.index % batch, block.index // batch, limit))
        lists = _Lists(block, survivors, starts, b, config.merge_ways)
        share, total = lists.count()
        with ir.when(part * WARP < total, limit > 0), ir.cases() as case:
            with case(total > _FEW):
                lists.number(total, limit, parts)
                with ir.when(part * WARP < lists.numbered):
                    with ir.when(lists.is_staged):
                        lists.stage()
                    _write_ranked(block, lists, table, limit, part, parts)
            with case(part == 0):
                lists.write_few(share, total, table, limit)
        for row in ir.loop(total + part * block.threads + block.thread, limit, parts * block.threads):
            table.pad(b, row)
        with ir.when(part == 0, block.thread == 0):
            table.count[b] = tirx.min(total, limit)


class _Survivor(NamedTuple):
    number: Expr
    key: Expr
    index: Expr


class _Lists:
    """The sorted lists of one image's classes. `count`, `write_few`, `number` and `stage` contain barriers."""

    numbered: Expr
    """How many survivors have a number."""

    def __init__(self, block: Block, survivors: Survivors, starts: ir.Array, b: Expr, ways: int) -> None:
        self.b = b
        self._block = block
        self._survivors = survivors
        self._classes = ir.let(survivors.counts.shape[1])
        self._starts = starts
        """The number of each class's first survivor. All blocks of an image write the same values."""
        self._ways = ways
        self._capacity = block.threads * _STAGED_PER_THREAD
        self._keys = block.shared("staged_keys", self._capacity, str(survivors.keys.dtype))
        self._indices = block.shared("staged_indices", self._capacity, "int32")

    @property
    def is_staged(self) -> Expr:
        return self.numbered <= self._capacity

    def __getitem__(self, number: Expr) -> _Survivor:
        key, index = ir.variable(0, self._keys.dtype), ir.variable(0)
        with ir.cases() as case:
            with case(self.is_staged):
                key.value, index.value = self._staged(number)
            with case():
                c = self.class_of(number)
                key.value, index.value = self._read(c, number - self._starts[self.b, c])
        return _Survivor(number, key.value, index.value)

    def class_of(self, number: Expr) -> Expr:
        return count_leading(self._classes - 1, lambda c: self._starts[self.b, c + 1] <= number, ways=4)

    def count(self) -> tuple[Expr, Expr]:
        """Where this thread's classes start in a list of all survivors in any order, and the length of that list."""
        block = self._block
        total = block.shared("total", 1, "int32")
        subtotal = ir.variable(0)
        for c in block.strided(self._classes):
            subtotal.value += self._survivors.counts[self.b, c]
        with ir.when(block.thread == 0):
            total[0] = 0
        block.sync()
        share = ir.variable(0)
        with ir.when(subtotal.value > 0):
            share.value = atomic("Add", total[0], subtotal.value)
        block.sync()
        return share.value, ir.let(total[0])

    def write_few(self, share: Expr, total: Expr, table: DetectionTable, limit: Expr) -> None:
        """A rank sort with a thread for each survivor, given what `count` returned."""
        block = self._block
        classes = block.shared("classes", _FEW, "int32")
        item = ir.variable(share)
        for c in block.strided(self._classes):
            for slot in ir.loop(self._survivors.counts[self.b, c]):
                classes[item.value], self._indices[item.value] = c, slot
                item.value += 1
        block.sync()
        with ir.when(block.thread < total):
            read = self._read(classes[block.thread], self._indices[block.thread])
            self._keys[block.thread], self._indices[block.thread] = read
        block.sync()
        with ir.when(block.thread < total):
            own, c = _Survivor(block.thread, *self._staged(block.thread)), ir.let(classes[block.thread])
            rank = ir.variable(0)
            for other in ir.loop(total):
                rank.value += cast(_precedes(*self._staged(other), classes[other] < c, own), "int32")
            with ir.when(rank.value < limit):
                table.write(self.b, rank.value, own.index, c)

    def number(self, total: Expr, limit: Expr, parts: Expr) -> None:
        """Numbers the `total` survivors, or at least the best `limit`, for `parts` blocks to rank."""
        block = self._block
        scan = BlockScan(block)
        cutoff = Cutoff(block, scan, self._survivors, self.b)
        comparisons = select(
            total <= self._capacity,
            tirx.min(total, self._classes * _COMPARISONS_PER_SEARCH),
            tirx.min(self._classes, _COMPARISONS_PER_TRIM) * _COMPARISONS_PER_UNSTAGED_SEARCH,
        )
        per_trim = select(cutoff.is_quick(limit), _COMPARISONS_PER_QUICK_TRIM, _COMPARISONS_PER_TRIM)
        with ir.when(total // 2 > limit, total // parts >= per_trim // comparisons):
            cutoff.tighten(limit)
        numbered = ir.variable(0)
        for base in ir.loop(0, self._classes + 1, block.threads):
            c = ir.let(base + block.thread)
            length = ir.variable(0)
            with ir.when(c < self._classes):
                length.value = cutoff.length(c)
            before, added = scan(length.value)
            with ir.when(c <= self._classes):
                self._starts[self.b, c] = numbered.value + before
            numbered.value += added
        block.sync()
        self.numbered = ir.let(numbered.value)

    def stage(self) -> None:
        """The last chunk is padded with keys that precede none."""
        for number in self._block.strided(tirx.ceildiv(self.numbered, _CHUNK) * _CHUNK):
            with ir.cases() as case:
                with case(number < self.numbered):
                    c = self.class_of(number)
                    self._keys[number], self._indices[number] = self._read(c, number - self._starts[self.b, c])
                with case():
                    self._keys[number], self._indices[number] = last_key(self._keys.dtype), 2**31 - 1
        self._block.sync()

    def count_before(self, own: _Survivor, split: Expr, splits: Expr) -> Expr:
        """One of `splits` terms whose sum is a survivor's rank."""
        before = ir.variable(0)
        with ir.cases() as case:
            with case(tirx.Not(self.is_staged)):
                before.value = self._search(own, split, splits, lambda c, _, slot: self._read(c, slot))
            with case(self.numbered > self._classes * _COMPARISONS_PER_SEARCH):
                before.value = self._search(own, split, splits, lambda _, start, slot: self._staged(start + slot))
            with case():
                before.value = self._compare_with_all(own, split, splits)
        return ir.let(before.value)

    def _compare_with_all(self, own: _Survivor, split: Expr, splits: Expr) -> Expr:
        """Only in its own chunk does the rule for ties differ among a survivor's comparisons."""
        before = ir.variable(0)

        def compare(chunk: Expr, is_lower_class: Callable[[Expr], Expr]) -> None:
            for i in ir.unroll(_CHUNK):
                other = chunk * _CHUNK + i
                before.value += cast(_precedes(*self._staged(other), is_lower_class(other), own), "int32")

        for chunk in ir.loop(split, tirx.ceildiv(self.numbered, _CHUNK), splits):
            with ir.cases() as case:
                with case(chunk == own.number // _CHUNK):
                    compare(chunk, lambda other: other < own.number)
                with case():
                    compare(chunk, lambda _: chunk * _CHUNK < own.number)
        return before.value

    def _search(self, own: _Survivor, split: Expr, splits: Expr, read: Callable[..., tuple[Expr, Expr]]) -> Expr:
        """`read(class, its start, slot)` gives a key and an index."""
        before = ir.variable(0)
        for c in ir.loop(split, self._classes, splits):
            start, stop = ir.let(self._starts[self.b, c]), ir.let(self._starts[self.b, c + 1])
            is_own = tirx.all(start <= own.number, own.number < stop)
            found = count_leading(
                select(is_own, 0, stop - start),
                lambda slot: _precedes(*read(c, start, slot), start < own.number, own),
                self._ways,
            )
            before.value += select(is_own, own.number - start, found)
        return before.value

    def _read(self, c: Expr, slot: Expr) -> tuple[Expr, Expr]:
        at = self.b, ir.let(c), ir.let(slot)
        return ir.let(self._survivors.keys[at]), ir.let(self._survivors.indices[at])

    def _staged(self, number: Expr) -> tuple[Expr, Expr]:
        return ir.let(self._keys[number]), ir.let(self._indices[number])


def _write_ranked(block: Block, lists: _Lists, table: DetectionTable, limit: Expr, part: Expr, parts: Expr) -> None:
    """A warp has 32 consecutive survivors. If that leaves warps to spare, several split the work of ranking them."""
    ranks = block.shared("ranks", block.threads, "int32")
    groups = ir.let(clamp(tirx.ceildiv(lists.numbered, parts * WARP), 1, block.warps))
    splits = ir.let(block.warps // groups)
    split, slot = ir.let(block.warp // groups), ir.let(block.thread % (groups * WARP))
    for first in ir.loop(part * groups * WARP, lists.numbered, parts * groups * WARP):
        ranks[block.thread] = 0
        block.sync()
        own = lists[ir.let(tirx.min(first + slot, lists.numbered - 1))]
        exists = first + slot < lists.numbered
        with ir.when(exists, split < splits):
            atomic("Add", ranks[slot], lists.count_before(own, split, splits))
        block.sync()
        with ir.when(exists, split == 0), ir.when(ranks[slot] < limit):
            table.write(lists.b, ir.let(ranks[slot]), own.index, lists.class_of(own.number))


def _precedes(key: Expr, index: Expr, is_lower_class: Expr, own: _Survivor) -> Expr:
    """The same box with the same score comes first in the lower class."""
    return precedes(key, index, own.key, own.index + cast(is_lower_class, "int32"))
