"""The boxes that may be candidates in any class. A trained model has few, so each class then reads only those."""

import math

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, as_expr, cast, dtype_of, product, select, unravel
from tvm_vision.ops.nms.greedy import SuppressClasses

from ..schedule import CpuSchedule
from ..workers import MIN_PARALLEL_SCAN

_CHUNK = 1024


class Shortlist:
    """Image b's boxes are the first `lengths[b]` of `boxes[b]`, in order. The constructor adds the loops."""

    def __init__(self, program: ir.Program, request: SuppressClasses, schedule: CpuSchedule) -> None:
        batch, n, classes = request.scores.shape
        self._request = request
        self.boxes = program.array("shortlist", (batch, n), "int32")
        """At first, it holds how many of each box's scores reach the threshold."""
        self.lengths = program.array("shortlist_lengths", (batch,), "int32")
        grid = batch, tirx.ceildiv(n, _CHUNK)
        reads = product(batch, n, classes if request.score_bound is None else 1)
        for task in schedule.each(math.prod(grid), reads < MIN_PARALLEL_SCAN):
            b, chunk = map(ir.let, unravel(task, grid))
            first = ir.let(chunk * _CHUNK)
            self._count(b, first, ir.let(first + tirx.min(n - first, _CHUNK)))
        total = ir.variable(0, "int64")
        for b in ir.loop(batch):
            self._compact(b)
            total.value += cast(self.lengths[b], "int64")
        self.total = ir.let(total.value)

    def _count(self, b: Expr, first: Expr, stop: Expr) -> None:
        """The inner loop runs along memory, so LLVM vectorizes it."""
        request = self._request
        classes = request.scores.shape[2]
        lowest = self._lowest()
        if request.score_bound is not None:
            for i in ir.loop(first, stop):
                self.boxes[b, i] = request.score_bound[b, i] >= lowest
            return
        with ir.cases() as case:
            with case(as_expr(request.is_transposed)):
                counts = ir.local("counts", _CHUNK, "int32")
                for i in ir.loop(stop - first):
                    counts[i] = 0
                for c in ir.loop(classes):
                    for i in ir.loop(stop - first):
                        counts[i] += cast(request.scores[b, first + i, c] >= lowest, "int32")
                for i in ir.loop(stop - first):
                    self.boxes[b, first + i] = counts[i]
            with case():
                for i in ir.loop(first, stop):
                    count = ir.variable(0)
                    for c in ir.loop(classes):
                        count.value += cast(request.scores[b, i, c] >= lowest, "int32")
                    self.boxes[b, i] = count.value

    def _lowest(self) -> Expr:
        """Every score that passes is at least this. One float comparison is cheaper than the exact test on keys."""
        threshold = self._request.threshold
        least = cast(-math.inf, dtype_of(self._request.scores))
        return least if threshold is None else ir.let(select(threshold > least, threshold, least))

    def _compact(self, b: Expr) -> None:
        length = ir.variable(0)
        for i in ir.loop(self.boxes.shape[1]):
            with ir.when(self.boxes[b, i] != 0):
                self.boxes[b, length.value] = i
                length.value += 1
        self.lengths[b] = length.value
