"""Anchor matching on CUDA, with a thread for each anchor and a warp for each run.

A warp tests 32 targets at a time against the bounding box of its anchors, and computes IoUs only for those that touch
it. Low-quality matches need each target's highest IoU. The first pass finds that with an integer `atomicMax` on the
IoU's bits, whose result does not depend on the order. A second pass finds the anchors that reach it, and visits only
the targets whose highest IoU is low enough for some unmatched anchor of the warp.
"""

from collections.abc import Iterator
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, select, unravel
from tvm_vision.ops.boxes.boxes import Box, touch
from tvm_vision.ops.training.matching import MatchBoxes

from ..primitives import launch
from ..primitives.bits import pop_bit
from ..primitives.launch import WARP, Block
from ..primitives.warp import ballot, shuffle, warp_min, warp_reduce
from ..schedule import CudaSchedule
from .atomics import atomic_max


@attrs.frozen
class MatchConfig:
    threads: int = 128

    search_space: ClassVar = {"threads": (64, 128, 256)}


@CudaSchedule.program(MatchBoxes)
def match_boxes(request: MatchBoxes, schedule: CudaSchedule) -> te.Tensor:
    with ir.Program("match_boxes") as program:
        passes = _Passes(program, request, schedule)
        with ir.when(request.allows_low_quality):
            passes.clear_highest()
        passes.match_by_thresholds()
        with ir.when(request.allows_low_quality):
            passes.add_low_quality()
    return passes.matches.tensor


class _Run:
    """A warp's anchors. Lanes past the end repeat the last one."""

    def __init__(self, request: MatchBoxes, block: Block, image: Expr, part: Expr) -> None:
        self._request = request
        self.lane = block.lane
        self.image = image
        position = ir.let(part * block.threads + block.thread)
        self.is_own = position < request.shape[1]
        self.index = image, ir.let(tirx.min(position, request.shape[1] - 1))
        self.count = request.target_count(image)
        self._anchor = request.anchor(*self.index)
        self._bounds = Box(*map(warp_reduce, self._anchor, (tirx.min, tirx.min, tirx.max, tirx.max)))

    def targets(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A loop over 32 targets at a time: the first of them, this lane's, and whether that touches the run."""
        for first in ir.loop(0, self.count, WARP):
            own = ir.let(tirx.min(first + self.lane, self.count - 1))
            box = self._request.target(self.image, own)
            yield first, own, tirx.all(first + self.lane < self.count, touch(box, self._bounds))

    def ious(self, first: Expr, is_wanted: Expr) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the lanes whose target is wanted, in order, with the IoU of that target and this anchor."""
        pending = ir.variable(ballot(is_wanted))
        with ir.repeat(pending.value != 0):
            lane = pop_bit(pending)
            yield lane, ir.let(self._request.overlap.iou(self._request.target(self.image, first + lane), self._anchor))


class _Passes:
    """IoUs are kept as integers, since the bits of floats that are not negative have their order."""

    def __init__(self, program: ir.Program, request: MatchBoxes, schedule: CudaSchedule) -> None:
        self._request = request
        self._threads = schedule.config(MatchConfig).threads
        self._arch = schedule.arch
        self._bits = f"int{bits_of(request.dtype)}"
        self.matches = program.array("matches", request.shape, "int64")
        self._nearest = program.array("nearest", request.shape, "int32")
        self._best = program.array("best", request.shape, self._bits)
        self._highest = program.array("highest", request.targets.shape[:2], self._bits)

    def clear_highest(self) -> None:
        batch, capacity = self._highest.shape
        for i in launch.each(batch * capacity):
            self._highest[0, i] = 0

    def match_by_thresholds(self) -> None:
        request = self._request
        for run in self._runs():
            best = ir.variable(0, request.dtype)
            nearest = ir.variable(0)
            for first, own, is_touching in run.targets():
                highest = ir.variable(0, self._bits)
                for lane, iou in run.ious(first, is_touching):
                    nearest.value = select(iou > best.value, first + lane, nearest.value)
                    best.value = tirx.max(best.value, iou)
                    with ir.when(request.allows_low_quality):
                        most = self._warp_max(tirx.reinterpret(self._bits, iou))
                        highest.value = select(run.lane == lane, most, highest.value)
                # A stale read only costs a needless atomic.
                with ir.when(highest.value > 0, highest.value > self._highest[run.image, own]):
                    atomic_max(self._highest, (run.image, own), highest.value)
            with ir.when(run.is_own):
                self.matches[run.index] = request.match(run.image, nearest.value, best.value)
                self._nearest[run.index] = nearest.value
                self._best[run.index] = tirx.reinterpret(self._bits, best.value)

    def add_low_quality(self) -> None:
        for run in self._runs():
            best = ir.let(self._best[run.index])
            is_unmatched = tirx.reinterpret(self._request.dtype, best) < self._request.high
            reach = self._warp_max(select(is_unmatched, best, 0))
            is_highest = ir.variable(False)
            for first, own, is_touching in run.targets():
                highest = ir.let(self._highest[run.image, own])
                with ir.when(ballot(highest == 0) != 0):
                    is_highest.value = True
                for lane, iou in run.ious(first, tirx.all(is_touching, highest <= reach)):
                    with ir.when(tirx.reinterpret(self._bits, iou) == shuffle(highest, lane)):
                        is_highest.value = True
            with ir.when(run.is_own, is_highest.value):
                self.matches[run.index] = self._nearest[run.index]

    def _runs(self) -> Iterator[_Run]:
        """A kernel. The last anchors start first: in a pyramid they are the largest, and touch the most targets."""
        batch, n = self._request.shape
        parts = ir.host_let(tirx.ceildiv(n, self._threads))
        with launch.kernel(parts * batch, self._threads) as block:
            part, image = map(ir.let, unravel(block.index, (parts, batch)))
            yield _Run(self._request, block, image, parts - 1 - part)

    def _warp_max(self, bits: Expr) -> Expr:
        return ir.let(-warp_min(-bits, self._arch))
