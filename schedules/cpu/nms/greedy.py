"""Greedy NMS on the CPU, with a list for each thread. Each candidate is tested against the kept boxes with SIMD.

Boxes with labels are kept in buckets, by a Fibonacci hash of the label, so each is tested against few boxes of other
labels.
"""

from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of
from tvm_vision.ops.boxes.boxes import Box
from tvm_vision.ops.nms.greedy import Suppress, SuppressClasses, Survivors
from tvm_vision.ops.sort.keys import ascending_key, passes, score_key

from ..boxes.box_list import CHUNK, BoxLists
from ..schedule import CpuSchedule
from ..sort.sorting import SortedList
from ..workers import Workers

_BUCKET_BITS = 10
_GOLDEN_RATIO = 0x9E37_79B9_7F4A_7C15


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
        mixed = cast(ascending_key(ir.let(self._label_at(index))), "uint64") * cast(_GOLDEN_RATIO, "uint64")
        return ir.let(cast(mixed >> cast(64 - _BUCKET_BITS, "uint64"), "int32"))


class _Greedy:
    """The scratch memory and the loop that both kinds of suppression share."""

    def __init__(self, program: ir.Program, request: Suppress | SuppressClasses, lists: Expr, slots: Expr) -> None:
        self._request = request
        self.workers = Workers(lists)
        key_type = f"uint{bits_of(dtype_of(request.scores))}"
        self._arrays = SortedList.arrays(program, self.workers, request.boxes.shape[1], key_type)
        self._boxes = BoxLists(program, request.overlap, self.workers.count, slots, dtype_of(request.boxes))

    def candidates(self, worker: Expr, score_at: Callable[[Expr], Expr], top_k: Expr | None = None) -> SortedList:
        items = SortedList(self._arrays, worker)
        for i in ir.loop(self._request.boxes.shape[1]):
            score = ir.let(score_at(i))
            with ir.when(passes(score, self._request.threshold)):
                items.append(score_key(score), i)
        items.sort(top_k)
        return items

    def run(
        self, worker: Expr, b: Expr, items: SortedList, count: Expr, kept: _Kept, keep: Callable[[Expr, Expr], None]
    ) -> Expr:
        """Calls `keep(position, rank)` for each survivor of the first `count` items, and returns their number."""
        request = self._request
        rank = ir.variable(0)
        with ir.repeat(rank.value < count, kept.count.value < request.limit):
            index = ir.let(items.index(rank.value))
            box = request.overlap.read(request.boxes, b, index)
            shrunk = request.overlap.shrunk(box)
            start, stop = map(ir.let, kept.suppressors(index))
            with ir.when(
                self._survives(worker, box, shrunk, (start, stop), lambda slot: kept.is_same_label(slot, index))
            ):
                self._boxes.put(worker, stop, box, shrunk)
                keep(kept.count.value, rank.value)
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
        greedy = _Greedy(program, request, batch, request.limit if groups is None else boxes)
        if groups is not None:
            labels = program.array("kept_labels", (batch, boxes), dtype_of(groups))
        for worker, b in greedy.workers:
            items = greedy.candidates(worker, lambda i: request.scores[b, i], request.top_k)

            def keep(position: Expr, rank: Expr) -> None:
                indices[b, position] = items.index(rank)

            kept = _Kept() if groups is None else _KeptByLabel(lambda i: groups[b, i], items, labels, b)
            count = items.count if request.top_k is None else tirx.min(items.count, request.top_k)
            counts[b] = greedy.run(worker, b, items, count, kept, keep)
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
        greedy = _Greedy(program, request, batch * classes, request.limit)
        for worker, segment in greedy.workers:
            b, c = ir.let(segment // classes), ir.let(segment % classes)
            items = greedy.candidates(worker, lambda i: request.scores[b, i, c])

            def keep(position: Expr, rank: Expr) -> None:
                keys[b, c, position], indices[b, c, position] = items.key(rank), items.index(rank)

            counts[b, c] = greedy.run(worker, b, items, items.count, _Kept(), keep)
    return Survivors(keys.tensor, indices.tensor, counts.tensor)
