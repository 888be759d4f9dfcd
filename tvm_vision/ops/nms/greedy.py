"""Greedy NMS: in order of descending score, a box is kept unless it overlaps a box that was kept before it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Request, Schedule
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of
from tvm_vision.language.stages import stored

from ..boxes.boxes import Overlap
from ..sort.keys import passes, score_key
from ..sort.sorting import Sort


@attrs.frozen(eq=False)
class Suppress(Request[tuple[te.Tensor, te.Tensor]]):
    """For each image, the boxes that greedy NMS keeps, best first: indices[B, limit] and count[B].

    The candidates are the boxes whose score `passes` the threshold. Indices past the count are -1.
    """

    boxes: te.Tensor
    """[B, N, 4 or 5], as `overlap` reads them."""
    scores: te.Tensor
    """[B, N]"""
    threshold: Expr | None
    overlap: Overlap
    limit: Expr
    """The most boxes to keep: at most N, and at most `top_k`."""
    groups: te.Tensor | None = None
    """[B, N]. Boxes suppress only within their group."""
    top_k: Expr | None = None
    """The pre-NMS top-k: only this many of the best boxes are candidates. At most N."""
    is_preselected: bool = False
    """A hint that the boxes are the result of a top-k, and so number a few thousand."""

    def compute(self, schedule: Schedule) -> tuple[te.Tensor, te.Tensor]:
        order = _best_first(schedule, self.scores, self.top_k)
        batch = self.scores.shape[0]
        groups = self.groups
        boxes = stored(self.boxes)
        with ir.Program("suppress") as program:
            indices = program.array("indices", (batch, self.limit), "int64")
            counts = program.array("count", (batch,), "int32")
            for b in schedule.each(batch):

                def suppresses(kept: Expr, index: Expr) -> Expr:
                    is_same_group = True if groups is None else groups[b, kept] == groups[b, index]
                    return tirx.all(_exceeds(self.overlap, boxes, b, kept, index), is_same_group)

                count = _keep_greedily(self, order, (b,), indices, suppresses)
                counts[b] = count
                for position in ir.loop(count, self.limit):
                    indices[b, position] = -1
        return indices.tensor, counts.tensor


class Survivors(NamedTuple):
    """What each class keeps, best first. Entries past a class's count are undefined."""

    keys: te.Tensor
    """[B, C, limit], the `score_key` of each."""
    indices: te.Tensor
    """[B, C, limit], into N."""
    counts: te.Tensor
    """[B, C]"""


@attrs.frozen(eq=False)
class SuppressClasses(Request[Survivors]):
    """Greedy NMS within each class of each image, among the boxes whose score `passes` the threshold."""

    boxes: te.Tensor
    """[B, N, 4 or 5], as `overlap` reads them."""
    scores: te.Tensor
    """[B, N, C]"""
    threshold: Expr | None
    overlap: Overlap
    limit: Expr
    """The most boxes to keep in a class: at most N."""
    score_bound: te.Tensor | None = None
    """[B, N]: an upper bound on each box's scores, such as its objectness. A box may be skipped if that fails."""
    classes_last: bool = False
    """A hint that a box's scores are contiguous in memory."""
    is_transposed: Expr = False
    """A hint at run time that, despite `classes_last`, the scores are a view in which a class's are contiguous."""

    def compute(self, schedule: Schedule) -> Survivors:
        order = _best_first(schedule, self.scores)
        batch, _, classes = self.scores.shape
        boxes = stored(self.boxes)
        with ir.Program("suppress_classes") as program:
            keys = program.array("kept_keys", (batch, classes, self.limit), f"uint{bits_of(dtype_of(self.scores))}")
            indices = program.array("kept_indices", (batch, classes, self.limit), "int32")
            counts = program.array("kept_counts", (batch, classes), "int32")
            for task in schedule.each(batch * classes):
                b, c = ir.let(task // classes), ir.let(task % classes)
                suppresses = partial(_exceeds, self.overlap, boxes, b)
                counts[b, c] = _keep_greedily(self, order, (b, c), indices, suppresses)
                for position in ir.loop(counts[b, c]):
                    keys[b, c, position] = score_key(ir.let(self.scores[b, indices[b, c, position], c]))
        return Survivors(keys.tensor, indices.tensor, counts.tensor)


def _best_first(schedule: Schedule, scores: te.Tensor, top_k: Expr | None = None) -> te.Tensor:
    """For scores [B, N, ...], the boxes' indices along axis 1 by descending score."""
    keys = te.compute(scores.shape, lambda *index: score_key(scores[index]), "score_keys")
    boxes = te.compute(scores.shape, lambda *index: cast(index[1], "int32"), "box_indices")
    return schedule(Sort(keys, [boxes], axis=1, top_k=top_k))[0]


def _exceeds(overlap: Overlap, boxes: te.Tensor, b: Expr, kept: Expr, index: Expr) -> Expr:
    """Whether the IoU of two of image b's boxes, given by their indices, is over the threshold."""
    return overlap.exceeds(overlap.read(boxes, b, index), overlap.read(boxes, b, kept))


def _keep_greedily(
    request: Suppress | SuppressClasses,
    order: te.Tensor,
    row: tuple[Expr, ...],
    kept: ir.Array,
    suppresses: Callable[[Expr, Expr], Expr],
) -> Expr:
    """Writes the indices of one list's survivors to `kept[row]`, and returns their number.

    `row` is (image,) or (image, class). `suppresses(kept, index)` takes the indices of two boxes.
    """
    b, *c = row
    count = ir.variable(0)
    for rank in ir.loop(order.shape[1]):
        index = ir.let(order[b, rank, *c])
        with ir.when(count.value < request.limit, passes(ir.let(request.scores[b, index, *c]), request.threshold)):
            suppressors = ir.variable(0)
            for position in ir.loop(count.value):
                suppressors.value += cast(suppresses(ir.let(cast(kept[*row, position], "int32")), index), "int32")
            with ir.when(suppressors.value == 0):
                kept[*row, count.value] = index
                count.value += 1
    return ir.let(count.value)
