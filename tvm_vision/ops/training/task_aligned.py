"""Task-aligned assignment, as Ultralytics' YOLO models train with it, with no table of targets by anchors.

1. Each target picks its best anchors, by a metric of the class score and the predicted box's overlap.
2. An anchor that several targets pick goes to the one that it overlaps most, among all that contain its point.
3. Optionally, each target keeps only its best few anchors.
4. An anchor's score is its metric, scaled so that its target's highest one is that target's highest overlap.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, bits_of, cast, compute_type, dtype_of, select
from tvm_vision.language.thread_group import ThreadGroup
from tvm_vision.options import MAX_ASSIGNED

from ..boxes.boxes import Box, corners
from ..boxes.complete_iou import complete_iou

_EPSILON = 1e-9
"""Ultralytics' margin inside a box, and its guard against division by 0."""
_UNCLAIMED = -1

AtomicMax = Callable[[ir.Array, Any, Expr], Expr]
"""Takes an array, an index and an integer, and returns the old value."""


class Ranking(NamedTuple):
    """A choice of the `count` anchors with the highest metric, and the lower index among equals."""

    count: Expr
    is_eligible: Callable[[Expr], Expr]
    metric: Callable[[Expr], Expr]
    """That of an eligible anchor. The others have 0, and use up places too, as in a top-k over all anchors."""
    take: Callable[[Expr], None]

    def is_entry(self, i: Expr) -> Expr:
        """Whether an anchor could get a place."""
        return tirx.any(i < self.count, self.is_eligible(i))

    def key(self, i: Expr, dtype: str) -> Expr:
        key = ir.variable(0, dtype)
        with ir.when(self.is_eligible(i)):
            key.value = self.metric(i)
        return key.value

    def award(self, i: Expr) -> None:
        """For an anchor that got a place. A negative index stands for an empty place."""
        with ir.when(i >= 0, self.is_eligible(i)):
            self.take(i)


@attrs.frozen(eq=False)
class AssignAnchors(Request[Results]):
    """Each anchor's `labels`, `boxes`, `quality`, `foreground` and `indices`."""

    scores: te.Tensor
    boxes: te.Tensor
    points: te.Tensor
    labels: te.Tensor
    targets: te.Tensor
    valid: te.Tensor
    top_k: Expr
    top_k2: Expr
    alpha: Expr
    beta: Expr
    min_size: Expr

    @property
    def dtype(self) -> str:
        return dtype_of(self.alpha)

    def compute(self, schedule: Schedule) -> Results:
        batch, n, _ = self.scores.shape
        capacity = self.targets.shape[1]
        with ir.Program("task_aligned_assign") as program:
            steps = Steps(program, self, partial(ThreadGroup().atomic, "Max"))

            def choose(b: Expr, ranking: Callable[[Expr, Expr], Ranking]) -> None:
                for g in ir.loop(capacity):
                    with ir.when(steps.is_valid(b, g)):
                        _rank_by_insertion(ranking(b, g), n, self.dtype)

            for b in schedule.each(batch):
                for i in ir.loop(tirx.max(n, capacity)):
                    steps.prepare(b, i)
                choose(b, steps.first_choice)
                for i in ir.loop(n):
                    steps.resolve(b, i)
                with ir.when(steps.has_second_choice):
                    choose(b, steps.second_choice)
                for i in ir.loop(n):
                    steps.write(b, i)
        return steps.results()


def _rank_by_insertion(ranking: Ranking, n: Expr, dtype: str) -> None:
    keys = ir.local("keys", MAX_ASSIGNED, dtype)
    indices = ir.local("indices", MAX_ASSIGNED, "int32")
    for place in ir.loop(ranking.count):
        keys[place] = indices[place] = -1
    for i in ir.loop(n):
        with ir.when(ranking.is_entry(i)):
            key = ranking.key(i, dtype)
            place = ir.variable(ranking.count - 1)
            with ir.when(key > keys[place.value]):
                with ir.repeat(place.value > 0, key > keys[tirx.max(place.value - 1, 0)]):
                    keys[place.value], indices[place.value] = keys[place.value - 1], indices[place.value - 1]
                    place.value -= 1
                keys[place.value], indices[place.value] = key, i
    for place in ir.loop(ranking.count):
        ranking.award(ir.let(indices[place]))


class Steps:
    """The steps, for image b and its anchor i or target g. Each has to finish on all of an image before the next."""

    def __init__(self, program: ir.Program, request: AssignAnchors, atomic_max: AtomicMax) -> None:
        self._request = request
        self._atomic_max = atomic_max
        self._dtype = dtype = request.dtype
        anchors, targets = request.scores.shape[:2], request.targets.shape[:2]
        self._capacity = targets[1]
        self.has_second_choice = request.top_k2 != request.top_k
        self._regions = program.array("regions", (*targets, 4), dtype)
        """Where each target's candidates lie."""
        self._classes = program.array("classes", targets, "int32")
        """-1 for a target that is not valid."""
        self._peaks = program.array("peaks", (*targets, 2), f"int{bits_of(dtype)}")
        """The bits of each target's highest metric and overlap, which are in the order of those floats."""
        self._owners = program.array("owners", anchors, "int32")
        """Each anchor's target. Until `resolve`, the number of targets marks an anchor that several have picked."""
        self._fits = program.array("fits", (*anchors, 2), dtype)
        """Each owned anchor's metric and overlap."""
        self._labels = program.array("assigned_labels", anchors, "int64")
        self._boxes = program.array("assigned_boxes", (*anchors, 4), dtype)
        self._quality = program.array("quality", anchors, dtype)
        self._foreground = program.array("foreground", anchors, "bool")
        self._indices = program.array("indices", anchors, "int64")

    def results(self) -> Results:
        names = "labels", "boxes", "quality", "foreground", "indices"
        arrays = self._labels, self._boxes, self._quality, self._foreground, self._indices
        return {name: array.tensor for name, array in zip(names, arrays, strict=True)}

    def is_valid(self, b: Expr, g: Expr) -> Expr:
        return self._classes[b, g] >= 0

    def prepare(self, b: Expr, i: Expr) -> None:
        """For both anchor i and target i, where they exist."""
        with ir.when(i < self._owners.shape[1]):
            self._owners[b, i] = _UNCLAIMED
            self._foreground[b, i] = False
        with ir.when(i < self._capacity):
            self._prepare_target(b, i)

    def first_choice(self, b: Expr, g: Expr) -> Ranking:
        region = Box(*map(ir.let, Box.at(self._regions, b, g)))

        def claim(i: Expr) -> None:
            with ir.when(self._atomic_max(self._owners, (b, i), g) != _UNCLAIMED):
                self._atomic_max(self._owners, (b, i), self._capacity)

        return Ranking(self._request.top_k, partial(self._contains, region), lambda i: self._fit(b, g, i)[0], claim)

    def resolve(self, b: Expr, i: Expr) -> None:
        owner = ir.variable(self._owners[b, i])
        with ir.when(owner.value != _UNCLAIMED):
            with ir.when(owner.value == self._capacity):
                owner.value = self._most_overlapped(b, i)
                self._owners[b, i] = owner.value
            self._fits[b, i, 0], self._fits[b, i, 1] = self._fit(b, owner.value, i)
            with ir.when(tirx.Not(self.has_second_choice)):
                self._keep(b, owner.value, i)

    def second_choice(self, b: Expr, g: Expr) -> Ranking:
        keep = partial(self._keep, b, g)
        return Ranking(self._request.top_k2, lambda i: self._owners[b, i] == g, lambda i: self._fits[b, i, 0], keep)

    def write(self, b: Expr, i: Expr) -> None:
        """As in Ultralytics, the background has the first target's index, label and box."""
        g = ir.variable(0)
        quality = ir.variable(0, self._dtype)
        with ir.when(self._foreground[b, i]):
            g.value = self._owners[b, i]
            metric, overlap = (tirx.reinterpret(self._dtype, self._peaks[b, g.value, field]) for field in range(2))
            quality.value = self._fits[b, i, 0] * overlap / (metric + cast(_EPSILON, self._dtype))
        self._indices[b, i] = g.value
        self._quality[b, i] = quality.value
        with ir.cases() as case:
            with case(self._capacity > 0):
                self._labels[b, i] = tirx.max(self._classes[b, g.value], 0)
                for corner in range(4):
                    self._boxes[b, i, corner] = self._request.targets[b, g.value, corner]
            with case():
                self._labels[b, i] = self._request.scores.shape[2]
                for corner in range(4):
                    self._boxes[b, i, corner] = 0

    def _prepare_target(self, b: Expr, g: Expr) -> None:
        request = self._request
        label = ir.let(cast(request.labels[b, g], self._dtype))
        has_class = tirx.all(label >= 0, label < cast(request.scores.shape[2], self._dtype))
        is_valid = ir.let(tirx.all(has_class, cast(request.valid[b, g], self._dtype) != 0))
        self._classes[b, g] = cast(select(is_valid, label, -1), "int32")
        x1, y1, x2, y2 = map(ir.let, Box.at(request.targets, b, g))
        sides = (select(side < request.min_size, request.min_size, side) for side in (x2 - x1, y2 - y1))
        region = Box.around((x1 + x2) * 0.5, (y1 + y2) * 0.5, *sides)
        for corner, value in enumerate(region):
            self._regions[b, g, corner] = select(is_valid, value, math.inf)
        self._peaks[b, g, 0] = self._peaks[b, g, 1] = 0

    def _contains(self, region: Box, i: Expr) -> Expr:
        x, y = (cast(self._request.points[i, axis], self._dtype) for axis in range(2))
        margins = x - region.x1, y - region.y1, region.x2 - x, region.y2 - y
        # A count, because `&&` would branch around the loads.
        return sum(cast(margin > cast(_EPSILON, self._dtype), "int32") for margin in margins) == len(margins)

    def _overlap(self, b: Expr, g: Expr, i: Expr) -> Expr:
        target = Box(*map(ir.let, Box.at(self._request.targets, b, g)))
        return _positive_part(complete_iou(target, Box(*map(ir.let, Box.at(self._request.boxes, b, i)))))

    def _fit(self, b: Expr, g: Expr, i: Expr) -> tuple[Expr, Expr]:
        """The metric and the overlap."""
        request = self._request
        score = ir.let(cast(request.scores[b, i, self._classes[b, g]], self._dtype))
        overlap = self._overlap(b, g, i)
        return _positive_part(tirx.power(score, request.alpha) * tirx.power(overlap, request.beta)), overlap

    def _most_overlapped(self, b: Expr, i: Expr) -> Expr:
        best = ir.variable(-1, self._dtype)
        owner = ir.variable(0)
        for g in ir.loop(self._capacity):
            with ir.when(self._contains(Box.at(self._regions, b, g), i)):
                overlap = self._overlap(b, g, i)
                owner.value = select(overlap > best.value, g, owner.value)
                best.value = tirx.max(best.value, overlap)
        return owner.value

    def _keep(self, b: Expr, g: Expr, i: Expr) -> None:
        self._foreground[b, i] = True
        for field in range(2):
            self._atomic_max(self._peaks, (b, g, field), tirx.reinterpret(self._peaks.dtype, self._fits[b, i, field]))


def _positive_part(value: Expr) -> Expr:
    """It is 0 for NaN."""
    value = ir.let(value)
    return ir.let(select(value > 0, value, 0))


@register
def task_aligned_assign(
    inputs: Inputs,
    schedule: Schedule,
    *,
    score_dtype: str = "float32",
    box_dtype: str = "float32",
    point_dtype: str = "float32",
    label_dtype: str = "int64",
    target_dtype: str = "float32",
    valid_dtype: str = "bool",
) -> Results:
    """There is no second choice if `top_k2` equals `top_k`."""
    dtype = compute_type(score_dtype, box_dtype, point_dtype, target_dtype)
    scores = inputs.tensor("scores", ["batch", "n", "classes"], score_dtype, "strided")
    boxes = corners(inputs.tensor("boxes", ["batch", "n", 4], box_dtype, "strided"), "xyxy", dtype)
    points = inputs.tensor("points", ["n", 2], point_dtype)
    labels = inputs.tensor("labels", ["batch", "g"], label_dtype, "strided")
    targets = corners(inputs.tensor("targets", ["batch", "g", 4], target_dtype, "strided"), "xyxy", dtype)
    valid = inputs.tensor("valid", ["batch", "g"], valid_dtype, "strided")
    # The counts are clamped too, because a graph calls `main` unchecked.
    counts = [inputs.scalar(name, "int32", 1, MAX_ASSIGNED) for name in ("top_k", "top_k2")]
    top_k, top_k2 = (tirx.min(tirx.max(count, 1), MAX_ASSIGNED) for count in counts)
    alpha, beta, min_size = (inputs.scalar(name, dtype, 0) for name in ("alpha", "beta", "min_size"))
    request = AssignAnchors(scores, boxes, points, labels, targets, valid, top_k, top_k2, alpha, beta, min_size)
    found = schedule(request)

    def score(b: Expr, i: Expr, c: Expr) -> Expr:
        return select(cast(found["labels"][b, i], "int32") == c, found["quality"][b, i], 0)

    return {
        "assigned_labels": found["labels"],
        "assigned_boxes": found["boxes"],
        "assigned_scores": te.compute(scores.shape, score, "assigned_scores"),
        "foreground": found["foreground"],
        "indices": found["indices"],
    }
