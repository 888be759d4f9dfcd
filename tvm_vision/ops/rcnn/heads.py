"""Post-processing of two-stage and dense detectors, as in torchvision: from raw head outputs to boxes.

The top-k comes first, and only the selected boxes are decoded. Where a score is the sigmoid of a logit, the logit is
compared in its place until the end: it has the same order, and the same bits on every target.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, pick, select
from tvm_vision.language.tabulate import Fields, Tabulate

from ..boxes.boxes import Box, Overlap
from ..boxes.coding import BoxCoder, is_at_least
from ..nms.detections import MergeClasses
from ..nms.labels import no_score
from ..nms.suppression import Selection, detect, detect_in_lists, in_one_class, suppress_own_boxes
from ..sort.keys import passes
from ..sort.level_topk import LevelTopK
from .softmax import TabulateSoftmax


class _Candidate(NamedTuple):
    box: Box
    score: Expr
    is_valid: Expr
    others: tuple[Expr, ...] = ()
    """Further fields of its slot."""


@register
def fpn_proposal(
    inputs: Inputs,
    schedule: Schedule,
    *,
    levels: int = 5,
    dtype: str = "float32",
    anchor_dtype: str = "float32",
    size_dtype: str | None = "int32",
) -> Results:
    compute_dtype = compute_type(dtype)
    logits, deltas = [], []
    for i in range(levels):
        shape = ["batch", "per_cell", f"height{i}", f"width{i}"]
        logits.append(inputs.tensor(f"logits{i}", shape, dtype, label=f"logits[{i}]"))
        batch, per_cell, *grid = logits[i].shape
        deltas.append(inputs.tensor(f"deltas{i}", [batch, 4 * per_cell, *grid], dtype, label=f"deltas[{i}]"))
    cells = [x.shape[2] * x.shape[3] for x in logits]
    anchors = inputs.tensor("anchors", [per_cell * sum(cells), 4], anchor_dtype)
    coder = BoxCoder.declare(inputs, batch, compute_dtype, size_dtype)
    overlap = Overlap(inputs.scalar("iou_threshold", compute_dtype, least=0))
    threshold = inputs.scalar("score_threshold", compute_dtype, allows_nan=True)
    min_size = inputs.scalar("min_size", compute_dtype)
    top_k = inputs.count("top_k")
    rows = inputs.count("max_output")

    def logit_at(b: Expr, level: Expr, position: Expr) -> Expr:
        # The heads are contiguous, so a flat position can index the last axis.
        return cast(pick(level, [x[b, 0, 0, position] for x in logits]), compute_dtype)

    def candidate(b: Expr, level: Expr, position: Expr) -> _Candidate:
        area = ir.let(pick(level, cells))
        first = ir.let(pick(level, _starts(cells)))
        a, cell = ir.let(position // area), ir.let(position % area)
        logit = ir.let(logit_at(b, level, position))
        regression = [pick(level, [x[b, 4 * a + k, 0, cell] for x in deltas]) for k in range(4)]
        box = coder.decode(b, Box.at(anchors, (first + cell) * per_cell + a), regression)
        return _Candidate(box, logit, tirx.all(is_at_least(box, min_size), tirx.sigmoid(logit) >= threshold))

    lengths = [per_cell * area for area in cells]
    best = LevelTopK(batch, lengths, logit_at, compute_dtype, top_k, _slot_fields(candidate, compute_dtype))
    boxes, scores = schedule(best).values()
    found = detect_in_lists(schedule, Selection(overlap, None, top_k, rows), boxes, scores, levels, best.shape[2])

    def propose(let: Let, row: Expr) -> dict[str, Expr]:
        b = let(row // rows)
        count = let(found["count"][b])
        at = b, let(row % rows % tirx.max(count, 1))
        score = select(count > 0, tirx.sigmoid(found["scores"][at]), 0)
        return {"rois": (cast(b, compute_dtype), *Box.at(found["boxes"], *at)), "scores": score}

    return schedule(Tabulate((batch * rows,), propose)) | {"count": found["count"]}


@register
def rcnn_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    box_dtype: str = "float32",
    has_count: bool = True,
    count_dtype: str = "int32",
    size_dtype: str | None = "int32",
) -> Results:
    compute_dtype = compute_type(dtype)
    logits = inputs.tensor("logits", ["rows", "classes"], dtype)
    rows, classes = logits.shape
    deltas = inputs.tensor("deltas", [rows, 4 * classes], dtype)
    proposals = inputs.tensor("proposals", ["batch", "n", 4], box_dtype, "strided")
    batch, n, _ = proposals.shape
    inputs.require(rows == batch * n, "logits: expected a row for each of {} x {} proposals, got {}", batch, n, rows)
    counts = inputs.tensor("proposal_count", [batch], count_dtype, "constant", label="count") if has_count else None
    coder = BoxCoder.declare(inputs, batch, compute_dtype, size_dtype)
    selection = Selection.declare(inputs, compute_dtype)
    min_size = inputs.scalar("min_size", compute_dtype)
    by_image = te.compute((batch, n, classes), lambda b, i, c: logits[b * n + i, c], "logits_by_image")

    def candidate(b: Expr, i: Expr, c: Expr, probability: Expr) -> dict[str, Expr]:
        score = ir.variable(no_score(compute_dtype))
        corners = [ir.variable(0, compute_dtype) for _ in Box._fields]
        is_proposal = True if counts is None else cast(i, "int64") < cast(counts[b], "int64")
        with ir.when(c > 0, passes(probability, selection.score_threshold), is_proposal):
            box = coder.decode(b, Box.at(proposals, b, i), [deltas[b * n + i, 4 * c + k] for k in range(4)])
            score.value = select(is_at_least(box, min_size), probability, score.value)
            for corner, value in zip(corners, box, strict=True):
                corner.value = value
        return {"class_boxes": tuple(corner.value for corner in corners), "class_scores": score.value}

    return detect(schedule, selection, *schedule(TabulateSoftmax(by_image, compute_dtype, candidate)).values())


@register
def dense_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    levels: int = 5,
    activation: str = "sigmoid",
    coding: str = "deltas",
    has_centerness: bool = False,
    has_top_k: bool = True,
    dtype: str = "float32",
    anchor_dtype: str = "float32",
    size_dtype: str | None = "int32",
) -> Results:
    """Without `has_top_k`, a sigmoid head ignores `top_k`, and every score that passes goes into NMS."""
    compute_dtype = compute_type(dtype)
    logits = inputs.tensor("logits", ["batch", "n", "classes"], dtype)
    batch, n, _ = logits.shape
    deltas = inputs.tensor("deltas", [batch, n, 4], dtype)
    anchors = inputs.tensor("anchors", [n, 4], anchor_dtype)
    centerness = inputs.tensor("centerness", [batch, n, 1], dtype) if has_centerness else None
    coder = BoxCoder.declare(inputs, batch, compute_dtype, size_dtype, coding)
    selection = Selection.declare(inputs, compute_dtype)
    head = _DenseHead(logits, deltas, anchors, centerness, coder, selection, inputs.count("top_k"))
    if activation == "softmax":
        return head.class_topk(schedule)
    sizes = [n]
    if levels > 1:
        sizes = [inputs.count(f"level_size{i}") for i in range(levels)]
        inputs.require(sum(sizes) == n, "level_sizes: expected a sum of {} anchors, got {}", n, sum(sizes))
    return head.level_topk(schedule, sizes) if has_top_k else head.all_passing(schedule)


@attrs.frozen(eq=False)
class _DenseHead:
    logits: te.Tensor
    deltas: te.Tensor
    anchors: te.Tensor
    centerness: te.Tensor | None
    coder: BoxCoder
    selection: Selection
    top_k: Expr

    def all_passing(self, schedule: Schedule) -> Results:
        """RetinaNet and FCOS without a top-k: per-class NMS reads the logits themselves, so nothing is listed first."""
        threshold = self.selection.score_threshold
        compute_dtype = dtype_of(threshold)

        def passing(b: Expr, anchor: Expr, c: Expr) -> Expr:
            sort_score = self._sort_score(b, anchor, cast(self.logits[b, anchor, c], compute_dtype))
            return select(passes(self._score(sort_score), threshold), sort_score, no_score(compute_dtype))

        sort_scores = te.compute(self.logits.shape, passing, "passing")
        selection = attrs.evolve(self.selection, score_threshold=None)
        found = detect(schedule, selection, self._all_boxes(schedule), sort_scores, classes_last=True)

        def score(b: Expr, row: Expr) -> Expr:
            return select(found["indices"][b, row] >= 0, self._score(found["scores"][b, row]), 0)

        return found | {"scores": te.compute(found["scores"].shape, score, "reported_scores")}

    def level_topk(self, schedule: Schedule, sizes: list[Expr]) -> Results:
        """RetinaNet and FCOS: the candidates are each level's top-k (anchor, class) pairs."""
        batch, _, classes = self.logits.shape
        threshold = self.selection.score_threshold
        compute_dtype = dtype_of(threshold)
        starts = _starts(sizes)

        def anchor_at(level: Expr, position: Expr) -> Expr:
            return pick(level, starts) + position // classes

        def sort_score_at(b: Expr, level: Expr, position: Expr) -> Expr:
            logit = ir.let(cast(self.logits[b, pick(level, starts), position], compute_dtype))
            return self._sort_score(b, anchor_at(level, position), logit)

        def candidate(b: Expr, level: Expr, position: Expr) -> _Candidate:
            anchor = ir.let(anchor_at(level, position))
            sort_score = ir.let(sort_score_at(b, level, position))
            score = ir.let(self._score(sort_score))
            others = score, anchor, position % classes
            return _Candidate(self._box(b, anchor), sort_score, passes(score, threshold), others)

        lengths = [size * classes for size in sizes]
        fields = _slot_fields(candidate, compute_dtype, reported=compute_dtype, chosen_anchors="int32", labels="int32")
        best = LevelTopK(batch, lengths, sort_score_at, compute_dtype, self.top_k, fields)
        boxes, sort_scores, scores, anchors, labels = schedule(best).values()
        selection = attrs.evolve(self.selection, score_threshold=None)
        kept = schedule(selection.request(boxes, in_one_class(sort_scores, labels, classes)))
        in_any_class = te.compute((*scores.shape, classes), lambda b, slot, _: scores[b, slot], "scores_by_class")
        return schedule(MergeClasses(kept, boxes, in_any_class, selection.max_output, indices=anchors))

    def class_topk(self, schedule: Schedule) -> Results:
        """SSD: the candidates are the top-k anchors of each class except the background."""
        batch, n, classes = self.logits.shape
        threshold = self.selection.score_threshold
        compute_dtype = dtype_of(threshold)

        def candidate(b: Expr, i: Expr, c: Expr, score: Expr) -> dict[str, Expr]:
            return {"class_scores": select(tirx.all(c > 0, passes(score, threshold)), score, no_score(compute_dtype))}

        (scores,) = schedule(TabulateSoftmax(self.logits, compute_dtype, candidate)).values()
        boxes = self._all_boxes(schedule)

        def score_at(row: Expr, _: Expr, i: Expr) -> Expr:
            return scores[row // classes, i, row % classes]

        top_k = LevelTopK(batch * classes, [n], score_at, compute_dtype, self.top_k, lambda b, _, i: {"chosen": i})
        chosen = schedule(top_k)["chosen"]
        shape = batch, chosen.shape[1], classes
        anchor = te.compute(shape, lambda b, slot, c: chosen[b * classes + c, slot], "chosen_anchors")

        def class_score(b: Expr, slot: Expr, c: Expr) -> Expr:
            return tirx.if_then_else(anchor[b, slot, c] >= 0, scores[b, anchor[b, slot, c], c], no_score(compute_dtype))

        class_boxes = te.compute((*shape, 4), lambda b, slot, c, k: boxes[b, anchor[b, slot, c], k], "own_boxes")
        kept = suppress_own_boxes(schedule, self.selection, class_boxes, te.compute(shape, class_score, "own_scores"))
        indices = te.compute(kept.indices.shape, lambda b, c, i: anchor[b, kept.indices[b, c, i], c], "kept_anchors")
        return schedule(MergeClasses(kept._replace(indices=indices), boxes, scores, self.selection.max_output))

    def _sort_score(self, b: Expr, anchor: Expr, logit: Expr) -> Expr:
        """A value with the order of the sigmoid head's score. It may be NaN if that cannot pass the threshold."""
        if self.centerness is None:
            return logit
        # A score is less than exp(logit / 2), which rules out nearly all of them.
        is_low = logit < tirx.log(self.selection.score_threshold) * 2 - 0.01
        center_score = tirx.sigmoid(cast(self.centerness[b, anchor, 0], dtype_of(logit)))
        return tirx.if_then_else(is_low, no_score(dtype_of(logit)), tirx.sqrt(tirx.sigmoid(logit) * center_score))

    def _score(self, sort_score: Expr) -> Expr:
        return tirx.sigmoid(sort_score) if self.centerness is None else sort_score

    def _all_boxes(self, schedule: Schedule) -> te.Tensor:
        return schedule(Tabulate(self.logits.shape[:2], lambda _, b, i: {"decoded": self._box(b, i)}))["decoded"]

    def _box(self, b: Expr, i: Expr) -> Box:
        return self.coder.decode(b, Box.at(self.anchors, i), Box.at(self.deltas, b, i))


def _slot_fields(
    candidate: Callable[[Expr, Expr, Expr], _Candidate], dtype: str, **others: str
) -> Callable[[Expr, Expr, Expr], Fields]:
    """The `fields` of a `LevelTopK`: a box, a score, and `others` of these types. An unused slot scores NaN."""

    def fields(b: Expr, level: Expr, position: Expr) -> Fields:
        corners = [ir.variable(0, dtype) for _ in Box._fields]
        score = ir.variable(no_score(dtype))
        further = {name: ir.variable(0, kind) for name, kind in others.items()}
        with ir.when(position >= 0):
            found = candidate(b, level, position)
            score.value = select(found.is_valid, found.score, score.value)
            for variable, value in zip((*corners, *further.values()), (*found.box, *found.others), strict=True):
                variable.value = value
        values = {name: variable.value for name, variable in further.items()}
        return {"chosen_boxes": tuple(corner.value for corner in corners), "chosen_scores": score.value} | values

    return fields


def _starts(lengths: list[Expr]) -> list[Expr]:
    return list(itertools.accumulate(lengths[:-1], initial=cast(0, "int32")))
