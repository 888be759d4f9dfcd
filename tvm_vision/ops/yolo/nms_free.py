"""Post-processing of NMS-free detectors: a score threshold and a top-k."""

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Request, Results, Schedule
from tvm_vision.language.expr import Expr

from ..nms.detections import DetectionTable
from ..sort.keys import passes, score_key
from ..sort.sorting import Sort, positions_along

_MIN_PARALLEL_ROWS = 1 << 14
"""A heuristic: writing this many rows takes about as long as starting a thread."""


@attrs.frozen(eq=False)
class BestRows(Request[Results]):
    """Each image's best `limit` boxes whose score `passes` the threshold, as the fields of `Detections`."""

    boxes: te.Tensor
    """[B, N, 4 or 5]"""
    scores: te.Tensor
    """[B, N, 1]"""
    labels: te.Tensor
    """[B, N]"""
    threshold: Expr
    limit: Expr
    indices: None = None

    def compute(self, schedule: Schedule) -> Results:
        batch, n, _ = self.scores.shape
        k = tirx.min(self.limit, n)
        keys = te.compute((batch, n), lambda b, i: score_key(self.scores[b, i, 0]), "score_keys")
        (order,) = schedule(Sort(keys, [positions_along(keys, 1, "int32")], axis=1, top_k=k))
        with ir.Program("best_rows") as program:
            table = DetectionTable(program, self)
            for b in schedule.each(batch, batch * self.limit < _MIN_PARALLEL_ROWS):
                count = ir.variable(0)
                for row in ir.loop(k):
                    index = ir.let(order[b, row])
                    with ir.when(passes(ir.let(self.scores[b, index, 0]), self.threshold)):
                        table.write(b, row, index, 0)
                        count.value += 1
                for row in ir.loop(count.value, self.limit):
                    table.pad(b, row)
                table.count[b] = count.value
        return table.results()
