"""Soft-NMS (arXiv:1704.04503): repeatedly selects the best remaining box, and decays the scores of overlapping ones."""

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

SELECTED = -math.inf
"""The score given to a box once it is selected. It passes no threshold."""


@attrs.frozen(eq=False)
class SoftSuppress(Request[Results]):
    """The boxes in the order selected: scores[1, limit], indices[1, limit] and count[1], padded with 0 and -1.

    A score is multiplied by one `weight` at a time, in that order, which fixes its rounding.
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
    """The parameter of the Gaussian decay. None means linear decay."""
    threshold: Expr
    """A box is selected only if its score is above this."""
    limit: Expr
    """The most boxes to select: at most N."""

    def weight(self, box: Any, selected: Any) -> Expr:
        """The factor, from 0 to 1, by which selecting `selected` multiplies the score of `box`."""
        iou = ir.let(self.overlap.iou(box, selected))
        if self.sigma is None:
            return select(iou > self.overlap.threshold, 1 - iou, 1)
        return decay(iou * iou / self.sigma)

    def may_pass(self, score: Expr) -> Expr:
        """Whether a score can still pass. A negative score rises toward 0 as it decays."""
        return tirx.any(score > self.threshold, self.threshold < 0)

    def compete(self, i: Expr, j: Expr) -> Expr:
        return True if self.groups is None else self.groups[i] == self.groups[j]

    def compute(self, schedule: Schedule) -> Results:
        (n,) = self.scores.shape
        read = self.overlap.read
        with ir.Program("soft_suppress") as program:
            selected = SelectedList(program, self)
            scores = program.array("scores_left", (n,), dtype_of(self.scores))
            for _ in schedule.each(1):
                count = ir.variable(0)
                best = ir.variable(0)
                for i in ir.loop(n):
                    scores[i] = self.scores[i]
                with ir.repeat(count.value < self.limit, best.value >= 0):
                    best.value = -1
                    score = ir.variable(self.threshold)
                    for i in ir.loop(n):
                        with ir.when(scores[i] > score.value):
                            best.value = i
                            score.value = scores[i]
                    with ir.when(best.value >= 0):
                        selected.write(count.value, score.value, best.value)
                        count.value += 1
                        scores[best.value] = SELECTED
                        box = read(self.boxes, best.value)
                        for i in ir.loop(n):
                            with ir.when(self.compete(i, best.value)):
                                scores[i] *= self.weight(read(self.boxes, i), box)
                selected.finish(count.value)
        return selected.results()


class SelectedList:
    """The results of `SoftSuppress`, for a program to write."""

    def __init__(self, program: ir.Program, request: SoftSuppress) -> None:
        self._limit = request.limit
        self._scores = program.array("taken_scores", (1, request.limit), dtype_of(request.scores))
        self._indices = program.array("taken_indices", (1, request.limit), "int64")
        self._count = program.array("taken_count", (1,), "int32")

    def write(self, position: Expr, score: Expr, index: Expr) -> None:
        self._scores[0, position] = score
        self._indices[0, position] = index

    def finish(self, count: Expr, thread: Expr = 0, threads: int = 1) -> None:
        """Writes the count and the padding. Several threads may call it together."""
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
    def load_as(name: str, given: str, result_dtype: str) -> te.Tensor:
        values = inputs.tensor(name, ["n"], given, "strided")
        return te.compute(values.shape, lambda i: cast(values[i], result_dtype), f"wide_{name}")

    dtype = compute_type(box_dtype, score_dtype)
    boxes = corners(inputs.tensor("boxes", ["n", box_columns(box_format)], box_dtype, "strided"), box_format, dtype)
    scores = load_as("scores", score_dtype, dtype)
    groups = load_as("idxs", idx_dtype, group_type(idx_dtype)) if idx_dtype else None
    sigma = inputs.scalar("sigma", dtype, least=1e-30) if method == "gaussian" else None
    overlap = Overlap.of(
        box_format, inputs.scalar("iou_threshold", dtype, least=0) if sigma is None else cast(0, dtype)
    )
    threshold = inputs.scalar("score_threshold", dtype, allows_nan=True)
    limit = inputs.count("max_output", at_most=scores.shape[0])
    return schedule(SoftSuppress(boxes, scores, groups, overlap, sigma, threshold, limit))
