"""Greedy NMS on the CPU, with a list for each thread. Each candidate is tested against the kept boxes with SIMD.

A low limit is usually reached among the best few candidates, so only those are sorted at first. If they run out, the
list starts again with more of them.

Boxes with labels are kept in buckets, by a Fibonacci hash of the label, so each is tested against few boxes of other
labels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, product, select
from tvm_vision.ops.boxes.boxes import Box
from tvm_vision.ops.nms.greedy import Suppress, SuppressClasses, Survivors
from tvm_vision.ops.sort.keys import ascending_key, last_key, passes, score_key

from ..boxes.box_list import CHUNK, BoxLists
from ..schedule import CpuSchedule
from ..sort.sorting import SortedList
from ..workers import Workers
from .shortlist import Shortlist

_BUCKET_BITS = 10
_GOLDEN_RATIO = 0x9E37_79B9
_GROWTH = 8
"""Each attempt sorts so many times more candidates, so the earlier attempts cost a small fraction of the last."""
_COST_OF_A_CANDIDATE = 64
"""The estimated cost of sorting and testing a candidate, relative to reading one of its scores."""
_MIN_PARALLEL_COST = 1 << 17
"""A heuristic: reading this many scattered scores takes about as long as starting and joining a thread."""

Keep = Callable[[Expr, Expr, Expr], None]
"""Records a survivor: `keep(position, key, index)`."""


class _Kept:
    """The slots of one list's kept boxes in their `BoxLists`: a single range."""

    def __init__(self) -> None:
        self.count = ir.variable(0)

    def suppressors(self, index: Expr) -> tuple[Expr, Expr]:
        """The range of slots that may hold a suppressor of a box. If the box is kept, it takes the slot after them."""
        return 0, self.count.value

    def is_same_label(self, slot: Expr, index: Expr) -> Expr:
        return True

    def add(self, slot: Expr, index: Expr) -> None:
        self.count.value += 1


class _KeptByLabel(_Kept):
    """A range of slots for each bucket, sized for all its candidates. `labels[row, slot]` is a kept box's label."""

    def __init__(self, label_at: Callable[[Expr], Expr], items: SortedList, labels: ir.Array, row: Expr) -> None:
        super().__init__()
        self._label_at = label_at
        self._labels = labels
        self._row = row
        self._starts, self._stops = (ir.local(name, 1 << _BUCKET_BITS, "int32") for name in ("starts", "stops"))
        for bucket in ir.loop(1 << _BUCKET_BITS):
            self._stops[bucket] = 0
        for rank in ir.loop(items.count):
            self._stops[self._bucket(items.index(rank))] += 1
        taken = ir.variable(0)
        for bucket in ir.loop(1 << _BUCKET_BITS):
            self._starts[bucket] = taken.value
            taken.value += self._stops[bucket]
            self._stops[bucket] = self._starts[bucket]

    def suppressors(self, index: Expr) -> tuple[Expr, Expr]:
        bucket = self._bucket(index)
        return self._starts[bucket], self._stops[bucket]

    def is_same_label(self, slot: Expr, index: Expr) -> Expr:
        return self._labels[self._row, slot] == self._label_at(index)

    def add(self, slot: Expr, index: Expr) -> None:
        super().add(slot, index)
        self._labels[self._row, slot] = self._label_at(index)
        self._stops[self._bucket(index)] = slot + 1

    def _bucket(self, index: Expr) -> Expr:
        """The product of 32-bit numbers is taken in 64 bits, because TVM tells LLVM that none wraps around."""
        key = ir.let(cast(ascending_key(ir.let(self._label_at(index))), "uint64"))
        folded = cast(key ^ (key >> cast(32, "uint64")), "uint32")
        mixed = cast(cast(folded, "uint64") * cast(_GOLDEN_RATIO, "uint64"), "uint32")
        return ir.let(cast(mixed >> cast(32 - _BUCKET_BITS, "uint32"), "int32"))


class _Greedy:
    """The scratch memory and the loop that both kinds of suppression share."""

    def __init__(self, program: ir.Program, request: Suppress | SuppressClasses, workers: Workers, slots: Expr) -> None:
        self._program = program
        self._request = request
        self.workers = workers
        key_type = f"uint{bits_of(dtype_of(request.scores))}"
        self._arrays = SortedList.arrays(program, self.workers, request.boxes.shape[1], key_type)
        self._boxes = BoxLists(program, request.overlap, self.workers.count, slots, dtype_of(request.boxes))

    def run(
        self,
        worker: Expr,
        b: Expr,
        score_at: Callable[[Expr], Expr],
        keep: Keep,
        new_kept: Callable[[SortedList], _Kept] = lambda _: _Kept(),
        top_k: Expr | None = None,
    ) -> Expr:
        """Suppresses one list, and returns its number of survivors. `keep` may be called again for a position."""
        n = self._request.boxes.shape[1]
        limit = ir.let(self._request.limit)
        keys = self._program.array("score_keys", (self.workers.count, n), self._arrays[0].dtype)
        passing, worst_key = self._store_keys(keys, worker, score_at)
        candidates = passing if top_k is None else ir.let(tirx.min(passing, top_k))
        taken, count = ir.variable(0), ir.variable(0)
        with ir.repeat(count.value < limit, taken.value < candidates):
            earlier = ir.let(tirx.max(taken.value, limit))
            taken.value = select(earlier > candidates // (2 * _GROWTH), candidates, earlier * _GROWTH)
            items = SortedList(self._arrays, worker)
            leading = ir.let(select(taken.value < passing, taken.value, n))
            items.prefilter(lambda i: keys[worker, i], n, leading, worst_key)
            items.sort(taken.value)
            count.value = self._keep_greedily(worker, b, items, taken.value, new_kept(items), keep)
        return ir.let(count.value)

    def run_shortlisted(
        self, worker: Expr, b: Expr, score_at: Callable[[Expr], Expr], keep: Keep, shortlist: Shortlist
    ) -> Expr:
        """As `run`, but reads only the shortlisted scores, once. That is faster if they are strided or computed."""
        items = SortedList(self._arrays, worker)
        for position in ir.loop(shortlist.lengths[b]):
            i = ir.let(shortlist.boxes[b, position])
            score = ir.let(score_at(i))
            with ir.when(passes(score, self._request.threshold)):
                items.append(score_key(score), i)
        items.sort()
        return self._keep_greedily(worker, b, items, items.count, _Kept(), keep)

    def _store_keys(self, keys: ir.Array, worker: Expr, score_at: Callable[[Expr], Expr]) -> tuple[Expr, Expr]:
        """Returns the number of scores that pass, and the greatest key that does.

        LLVM vectorizes both loops. Most classes have no candidate, and writing their keys would evict the scores.
        """
        threshold = None if self._request.threshold is None else ir.let(self._request.threshold)
        passing = ir.variable(0)
        for i in ir.loop(self._request.boxes.shape[1]):
            passing.value += cast(passes(ir.let(score_at(i)), threshold), "int32")
        for i in ir.loop(select(passing.value > 0, self._request.boxes.shape[1], 0)):
            keys[worker, i] = score_key(ir.let(score_at(i)))
        first_failing = last_key(keys.dtype) if threshold is None else score_key(threshold)
        return ir.let(passing.value), ir.let(first_failing - cast(1, keys.dtype))

    def _keep_greedily(self, worker: Expr, b: Expr, items: SortedList, count: Expr, kept: _Kept, keep: Keep) -> Expr:
        """Among the first `count` items."""
        request = self._request
        rank = ir.variable(0)
        with ir.repeat(rank.value < count, kept.count.value < request.limit):
            index = ir.let(items.index(rank.value))
            box = request.overlap.read(request.boxes, b, index)
            shrunk = request.overlap.shrunk(box)
            start, stop = map(ir.let, kept.suppressors(index))
            survives = self._survives(worker, box, shrunk, (start, stop), lambda slot: kept.is_same_label(slot, index))
            with ir.when(survives):
                self._boxes.put(worker, stop, box, shrunk)
                keep(kept.count.value, items.key(rank.value), index)
                kept.add(stop, index)
            rank.value += 1
        return ir.let(kept.count.value)

    def _survives(
        self, worker: Expr, box: Any, shrunk: Box, slots: tuple[Expr, Expr], is_same_label: Callable[[Expr], Expr]
    ) -> Expr:
        start, end = ir.variable(slots[0]), slots[1]
        is_suppressed = ir.variable(False)
        with ir.repeat(start.value < end, tirx.Not(is_suppressed.value)):
            stop = ir.let(tirx.min(start.value + CHUNK, end))
            for i in self._boxes.touching(worker, shrunk, start.value, stop):
                with ir.when(is_same_label(i)), ir.when(self._request.overlap.exceeds(box, self._boxes.box(worker, i))):
                    is_suppressed.value = True
            start.value = stop
        return tirx.Not(is_suppressed.value)


@CpuSchedule.program(Suppress)
def suppress(request: Suppress, schedule: CpuSchedule) -> tuple[te.Tensor, te.Tensor]:
    batch, boxes = request.scores.shape
    groups = request.groups
    with ir.Program("suppress") as program:
        indices = program.array("indices", (batch, request.limit), "int64")
        counts = program.array("count", (batch,), "int32")
        greedy = _Greedy(program, request, Workers(batch), request.limit if groups is None else boxes)
        if groups is not None:
            labels = program.array("kept_labels", (batch, boxes), dtype_of(groups))
        for worker, b in greedy.workers:

            def keep(position: Expr, key: Expr, index: Expr) -> None:
                indices[b, position] = index

            def new_kept(items: SortedList) -> _Kept:
                return _Kept() if groups is None else _KeptByLabel(lambda i: groups[b, i], items, labels, b)

            counts[b] = greedy.run(worker, b, lambda i: request.scores[b, i], keep, new_kept, request.top_k)
            for position in ir.loop(counts[b], request.limit):
                indices[b, position] = -1
    return indices.tensor, counts.tensor


@CpuSchedule.program(SuppressClasses)
def suppress_classes(request: SuppressClasses, schedule: CpuSchedule) -> Survivors:
    batch, _, classes = request.scores.shape
    with ir.Program("suppress_classes") as program:
        keys = program.array("kept_keys", (batch, classes, request.limit), f"uint{bits_of(dtype_of(request.scores))}")
        indices = program.array("kept_indices", (batch, classes, request.limit), "int32")
        counts = program.array("kept_counts", (batch, classes), "int32")
        if request.classes_last or request.score_bound is not None:
            shortlist = Shortlist(program, request, schedule)
            is_small = product(shortlist.total, classes + _COST_OF_A_CANDIDATE) < _MIN_PARALLEL_COST
            greedy = _Greedy(program, request, Workers(batch * classes, is_small), request.limit)
            run: Callable[..., Expr] = partial(greedy.run_shortlisted, shortlist=shortlist)
        else:
            greedy = _Greedy(program, request, Workers(batch * classes), request.limit)
            run = greedy.run
        for worker, segment in greedy.workers:
            b, c = ir.let(segment // classes), ir.let(segment % classes)

            def keep(position: Expr, key: Expr, index: Expr) -> None:
                keys[b, c, position], indices[b, c, position] = key, index

            counts[b, c] = run(worker, b, lambda i: request.scores[b, i, c], keep)
    return Survivors(keys.tensor, indices.tensor, counts.tensor)
