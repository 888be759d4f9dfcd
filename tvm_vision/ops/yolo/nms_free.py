"""Post-processing of NMS-free detectors: a score threshold and a top-k."""

from collections.abc import Iterable

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Request, Results, Schedule
from tvm_vision.language.expr import Expr, cast

from ..nms.detections import DetectionTable
from ..sort.keys import passes, precedes, score_key


@attrs.frozen(eq=False)
class BestRows(Request[Results]):
    """Each image's best `limit` boxes whose score `passes` the threshold, as the fields of `Detections`.

    It is a rank sort, whose quadratic time suits the few hundred boxes that such networks give.
    """

    boxes: te.Tensor
    """[B, N, 4 or 5]"""
    scores: te.Tensor
    """[B, N, 1]"""
    labels: te.Tensor
    """[B, N]"""
    threshold: Expr
    limit: Expr

    @property
    def tasks(self) -> Expr:
        """The number of tasks for each image. Task i writes box i if that is kept, and row i if that is padding."""
        return tirx.max(tirx.max(self.scores.shape[1], self.limit), 1)

    def tally(self, b: Expr, i: Expr, others: Iterable[Expr]) -> tuple[Expr, Expr]:
        """Among the boxes `others`: how many pass the threshold, and how many precede box i.

        An i past the last box is ranked at the threshold, after all that pass.
        """
        total = ir.variable(0)
        rank = ir.variable(0)
        key = ir.variable(score_key(self.threshold))
        with ir.when(i < self.scores.shape[1]):
            key.value = score_key(ir.let(self.scores[b, i, 0]))
        for other in others:
            score = ir.let(self.scores[b, other, 0])
            total.value += cast(passes(score, self.threshold), "int32")
            rank.value += cast(precedes(score_key(score), other, key.value, i), "int32")
        return total.value, rank.value

    def write(self, table: DetectionTable, b: Expr, i: Expr, total: Expr, rank: Expr) -> None:
        count = ir.let(tirx.min(total, self.limit))
        with ir.when(rank < count):
            table.write(b, rank, i, 0)
        with ir.when(i >= count, i < self.limit):
            table.pad(b, i)
        with ir.when(i == 0):
            table.count[b] = count

    def compute(self, schedule: Schedule) -> Results:
        batch, n, _ = self.scores.shape
        with ir.Program("best_rows") as program:
            table = DetectionTable(program, self)
            for task in schedule.each(batch * self.tasks):
                b, i = ir.let(task // self.tasks), ir.let(task % self.tasks)
                self.write(table, b, i, *self.tally(b, i, ir.loop(n)))
        return table.results()
