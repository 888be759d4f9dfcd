"""Matching anchors to targets by IoU, as torchvision's `Matcher` does, with no table of targets by anchors.

Neighboring anchors lie close together. So they go in runs, and a run skips the targets that miss its bounding box.
"""

import math
from collections.abc import Iterator

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, product, select, unravel

from ..boxes.boxes import Box, Overlap, corners, touch

BELOW_LOW = -1
BETWEEN_THRESHOLDS = -2
RUN = 32
_MIN_PARALLEL_PAIRS = 1 << 16
"""A heuristic: with fewer pairs, starting a CPU thread takes longer than the work."""


@attrs.frozen(eq=False)
class MatchBoxes(Request[te.Tensor]):
    """int64 [B, N]: each anchor's target, or one of the two negative codes."""

    anchors: te.Tensor
    """[1 or B, N, 4]."""
    targets: te.Tensor
    count: te.Tensor
    high: Expr
    low: Expr
    allows_low_quality: Expr

    @classmethod
    def declare(
        cls, inputs: Inputs, anchors: te.Tensor, targets: te.Tensor, count_dtype: str = "int32"
    ) -> "MatchBoxes":
        """Declares the arguments that follow the boxes."""
        count = inputs.tensor("target_count", targets.shape[:1], count_dtype, "constant", label="count")
        high, low = (inputs.scalar(name, dtype_of(targets)) for name in ("high", "low"))
        return cls(anchors, targets, count, high, low, inputs.scalar("allow_low_quality", "int32") != 0)

    @property
    def shape(self) -> tuple[Expr, Expr]:
        return self.targets.shape[0], self.anchors.shape[1]

    @property
    def dtype(self) -> str:
        return dtype_of(self.targets)

    @property
    def overlap(self) -> Overlap:
        return Overlap(cast(0, self.dtype))

    def anchor(self, b: Expr, i: Expr) -> Box:
        return self.overlap.read(self.anchors, tirx.min(b, self.anchors.shape[0] - 1), i)

    def target(self, b: Expr, g: Expr) -> Box:
        return self.overlap.read(self.targets, b, g)

    def target_count(self, b: Expr) -> Expr:
        count = tirx.max(cast(self.count[b], "int64"), 0)
        return ir.let(cast(tirx.min(count, cast(self.targets.shape[1], "int64")), "int32"))

    def match(self, b: Expr, nearest: Expr, iou: Expr) -> Expr:
        """An anchor's result by the thresholds alone, from its best target and their IoU."""
        code = select(iou < self.low, BELOW_LOW, select(iou < self.high, BETWEEN_THRESHOLDS, nearest))
        return select(self.target_count(b) > 0, code, BELOW_LOW)

    def compute(self, schedule: Schedule) -> te.Tensor:
        is_small = product(*self.shape, self.targets.shape[1]) < _MIN_PARALLEL_PAIRS
        with ir.Program("match_boxes") as program:
            runs = _Runs(program, self)
            for task in schedule.each(math.prod(runs.shape), is_small):
                runs.find_bounds(*map(ir.let, unravel(task, runs.shape)))
            with ir.when(self.allows_low_quality):
                for task in schedule.each(math.prod(runs.highest.shape), is_small):
                    runs.find_highest(*map(ir.let, unravel(task, runs.highest.shape)))
            for task in schedule.each(math.prod(runs.shape), is_small):
                runs.match(*map(ir.let, unravel(task, runs.shape)))
        return runs.matches.tensor


class _Runs:
    """The steps of the portable program."""

    def __init__(self, program: ir.Program, request: MatchBoxes) -> None:
        self._request = request
        self.shape = request.shape[0], tirx.ceildiv(request.shape[1], RUN)
        self.matches = program.array("matches", request.shape, "int64")
        self.highest = program.array("highest", request.targets.shape[:2], request.dtype)
        """Each target's highest IoU with any anchor."""
        self._bounds = program.array("bounds", (*self.shape, 4), request.dtype)

    def find_bounds(self, b: Expr, run: Expr) -> None:
        """The comparisons skip NaN."""
        bounds = [ir.variable(start, self._request.dtype) for start in (math.inf, math.inf, -math.inf, -math.inf)]
        for i in self._members(run):
            for corner, value in enumerate(self._request.anchor(b, run * RUN + i)):
                old = bounds[corner].value
                bounds[corner].value = select(value < old if corner < 2 else value > old, value, old)
        for corner, bound in enumerate(bounds):
            self._bounds[b, run, corner] = bound.value

    def find_highest(self, b: Expr, g: Expr) -> None:
        highest = ir.variable(0, self._request.dtype)
        with ir.when(g < self._request.target_count(b)):
            target = self._request.target(b, g)
            for run in ir.loop(self.shape[1]):
                for _, iou in self._ious(b, run, target):
                    highest.value = tirx.max(highest.value, iou)
        self.highest[b, g] = highest.value

    def match(self, b: Expr, run: Expr) -> None:
        request = self._request
        best = ir.local("best", RUN, request.dtype)
        nearest = ir.local("nearest", RUN, "int32")
        is_highest = ir.local("is_highest", RUN, "int32")
        has_missed_target = ir.variable(False)
        for i in ir.loop(RUN):
            best[i] = nearest[i] = is_highest[i] = 0
        for g in ir.loop(request.target_count(b)):
            highest = ir.let(tirx.if_then_else(request.allows_low_quality, self.highest[b, g], cast(-1, request.dtype)))
            with ir.when(highest == 0):
                has_missed_target.value = True
            for i, iou in self._ious(b, run, request.target(b, g)):
                nearest[i] = select(iou > best[i], g, nearest[i])
                best[i] = tirx.max(best[i], iou)
                is_highest[i] = select(iou == highest, 1, is_highest[i])
        for i in self._members(run):
            is_kept = tirx.any(has_missed_target.value, is_highest[i] != 0)
            self.matches[b, run * RUN + i] = select(is_kept, nearest[i], request.match(b, nearest[i], best[i]))

    def _members(self, run: Expr) -> Iterator[Expr]:
        return ir.loop(tirx.min(self._request.shape[1] - run * RUN, RUN))

    def _ious(self, b: Expr, run: Expr, target: Box) -> Iterator[tuple[Expr, Expr]]:
        """A loop over a run's anchors and their IoUs with a target, unless it misses the run."""
        with ir.when(touch(Box.at(self._bounds, b, run), target)):
            for i in self._members(run):
                yield i, ir.let(self._request.overlap.iou(target, self._request.anchor(b, run * RUN + i)))


@register
def match_boxes(
    inputs: Inputs,
    schedule: Schedule,
    *,
    anchor_dtype: str = "float32",
    target_dtype: str = "float32",
    count_dtype: str = "int32",
) -> Results:
    """The anchors are [1, N, 4] if all images share them."""
    dtype = compute_type(anchor_dtype, target_dtype)
    anchors = inputs.tensor("anchors", ["anchor_batch", "n", 4], anchor_dtype)
    targets = inputs.tensor("targets", ["batch", "g", 4], target_dtype)
    given, batch = anchors.shape[0], targets.shape[0]
    inputs.require(tirx.any(given == 1, given == batch), "anchors: expected 1 or {} images, got {}", batch, given)
    anchors, targets = (corners(boxes, "xyxy", dtype) for boxes in (anchors, targets))
    return {"matches": schedule(MatchBoxes.declare(inputs, anchors, targets, count_dtype))}
