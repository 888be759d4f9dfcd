"""Soft NMS: the best remaining box is taken, and lowers the scores of those that it overlaps."""

import math
from typing import Any

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.elementary import decay
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select
from tvm_vision.options import box_columns

from ..boxes.boxes import Overlap, corners
from .suppression import group_type

TAKEN = -math.inf
"""The score of a box that has been taken. It passes no threshold."""


@attrs.frozen(eq=False)
class SoftSuppress(Request[Results]):
    """The boxes in the order taken: scores[1, limit], indices[1, limit] and count[1]. Past the count are 0 and -1.

    A score is multiplied by one `weight` at a time, in that order, which fixes how it is rounded.
    """

    boxes: te.Tensor
    """[N, 4 or 5]"""
    scores: te.Tensor
    """[N]"""
    groups: te.Tensor | None
    """[N]. Boxes lower only the scores of their own group."""
    overlap: Overlap
    """Only an IoU over its threshold lowers a score."""
    sigma: Expr | None
    """Of the gaussian weight. Without it, the weight is linear."""
    threshold: Expr
    """A box is taken only if its score is over this."""
    limit: Expr
    """The most boxes to take: at most N."""

    def weight(self, box: Any, taken: Any) -> Expr:
        """From 0 to 1: what the score of `box` is multiplied by."""
        iou = ir.let(self.overlap.iou(box, taken))
        if self.sigma is None:
            return select(iou > self.overlap.threshold, 1 - iou, 1)
        return decay(iou * iou / self.sigma)

    def may_pass(self, score: Expr) -> Expr:
        """Whether a score is still worth scaling. A negative one rises as it is scaled, as far as 0."""
        return tirx.any(score > self.threshold, self.threshold < 0)

    def compete(self, i: Expr, j: Expr) -> Expr:
        return True if self.groups is None else self.groups[i] == self.groups[j]

    def compute(self, schedule: Schedule) -> Results:
        (n,), read = self.scores.shape, self.overlap.read
        with ir.Program("soft_suppress") as program:
            taken, scores = TakenList(program, self), program.array("scores_left", (n,), dtype_of(self.scores))
            for _ in schedule.each(1):
                count, best = ir.variable(0), ir.variable(0)
                for i in ir.loop(n):
                    scores[i] = self.scores[i]
                with ir.repeat(count.value < self.limit, best.value >= 0):
                    best.value, score = -1, ir.variable(self.threshold)
                    for i in ir.loop(n):
                        with ir.when(scores[i] > score.value):
                            best.value, score.value = i, scores[i]
                    with ir.when(best.value >= 0):
                        taken.write(count.value, score.value, best.value)
                        count.value, scores[best.value], box = count.value + 1, TAKEN, read(self.boxes, best.value)
                        for i in ir.loop(n):
                            with ir.when(self.compete(i, best.value)):
                                scores[i] *= self.weight(read(self.boxes, i), box)
                taken.finish(count.value)
        return taken.results()


class TakenList:
    """The results of `SoftSuppress`, for a program to write."""

    def __init__(self, program: ir.Program, request: SoftSuppress) -> None:
        self._limit = request.limit
        self._scores = program.array("taken_scores", (1, request.limit), dtype_of(request.scores))
        self._indices = program.array("taken_indices", (1, request.limit), "int64")
        self._count = program.array("taken_count", (1,), "int32")

    def write(self, position: Expr, score: Expr, index: Expr) -> None:
        self._scores[0, position], self._indices[0, position] = score, index

    def finish(self, count: Expr, thread: Expr = 0, threads: int = 1) -> None:
        """Writes the count and the padding. Threads may share that."""
        with ir.when(thread == 0):
            self._count[0] = count
        for position in ir.loop(count + thread, self._limit, threads):
            self.write(position, 0, -1)

    def results(self) -> Results:
        return {"scores": self._scores.tensor, "indices": self._indices.tensor, "count": self._count.tensor}


@register
def soft_nms(
    inputs: Inputs,
    schedule: Schedule,
    *,
    box_dtype: str = "float32",
    score_dtype: str = "float32",
    idx_dtype: str | None = None,
    method: str = "gaussian",
    box_format: str = "xyxy",
) -> Results:
    def listed(name: str, given: str, wanted: str) -> te.Tensor:
        values = inputs.tensor(name, ["n"], given, "strided")
        return te.compute(values.shape, lambda i: cast(values[i], wanted), f"wide_{name}")

    dtype = compute_type(box_dtype, score_dtype)
    boxes = corners(inputs.tensor("boxes", ["n", box_columns(box_format)], box_dtype, "strided"), box_format, dtype)
    scores = listed("scores", score_dtype, dtype)
    groups = listed("idxs", idx_dtype, group_type(idx_dtype)) if idx_dtype else None
    sigma = inputs.scalar("sigma", dtype, least=1e-30) if method == "gaussian" else None
    overlap = Overlap.of(
        box_format, inputs.scalar("iou_threshold", dtype, least=0) if sigma is None else cast(0, dtype)
    )
    threshold, limit = (
        inputs.scalar("score_threshold", dtype, allows_nan=True),
        inputs.count("max_output", at_most=scores.shape[0]),
    )
    return schedule(SoftSuppress(boxes, scores, groups, overlap, sigma, threshold, limit))
