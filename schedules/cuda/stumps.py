"""The best split of each feature, by branch and bound. A warp takes a feature.

Each lane adds up one 32nd of the sorted row, and notes how far the balance strays there, whether or not a split is
allowed. The warp then searches the most promising parts properly, until no other can do better. So the feature's
values, which only say where splits are allowed, are mostly never read.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import attrs
from tvm import tirx

from tvm_vision.ops.definition import Results
from tvm_vision.ops.expr import Expr, cast, select
from tvm_vision.ops.stumps import FIELDS, BestSplits, Totals, is_better, magnitude

from .. import ir
from .threads import WARP, Block, ballot, bit_length, kernel, shuffle, sync_warp, warp_reduce, warp_scan

if TYPE_CHECKING:
    from . import CudaSchedule

_UNSTAGED_WARPS = 8
_SEARCHED = 8
"""Ranks for each lane in one step of a search."""


@attrs.frozen
class StumpConfig:
    warps: int = 32
    """With the steps in shared memory, where one block fills a multiprocessor."""
    blocks: int = 132
    loads_in_flight: int = 32

    candidates: ClassVar = {"warps": (16, 24, 32), "loads_in_flight": (8, 16, 32)}


class _Steps:
    """What each sample adds to the balance, and then a 0 for the ranks past the last."""

    def __init__(self, program: ir.Program, request: BestSplits) -> None:
        samples = request.order.shape[1]
        self.array = program.array("steps", (samples + 1,), "int64")
        self._peak, self._sums = program.array("peak", (1,), "float64"), program.array("sums", (2,), "int64")
        with kernel(1, WARP * WARP) as block:
            own_peak, units, votes = ir.variable(0, "float64"), ir.variable(0, "int64"), ir.variable(0, "int64")
            for sample in block.share(samples):
                own_peak.value = tirx.max(own_peak.value, request.weight(sample))
            peak = _block_reduce(block, own_peak.value, "float64", tirx.max)
            for sample in block.share(samples):
                vote = ir.let(request.vote(sample, peak))
                self.array[sample] = 2 * vote
                units.value += magnitude(vote)
                votes.value += vote
            sums = [_block_reduce(block, part.value, "int64", operator.add) for part in (units, votes)]
            with ir.when(block.thread == 0):
                self.array[samples], self._peak[0], self._sums[0], self._sums[1] = 0, peak, *sums

    @property
    def totals(self) -> Totals:
        return Totals(self._peak[0], self._sums[0], self._sums[1])


def _block_reduce(block: Block, value: Expr, dtype: str, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """For a block of 32 warps."""
    parts, part = block.shared("parts", WARP, dtype), warp_reduce(value, combine)
    with ir.when(block.lane == 0):
        parts[block.warp] = part
    block.sync()
    return warp_reduce(parts[block.lane], combine)


def best_splits(request: BestSplits, schedule: "CudaSchedule") -> Results:
    config, (features, samples) = schedule.config(StumpConfig), request.order.shape
    stage_bytes = WARP * (WARP + 2) * 2
    warps = min(config.warps, schedule.shared_bytes // 3 // stage_bytes)
    room = (schedule.shared_bytes - warps * stage_bytes) // 8
    with ir.Program("best_splits") as program:
        results = {name: program.array(name, (features,), dtype) for name, dtype in FIELDS.items()}
        steps = _Steps(program, request)

        def search(block: Block, feature: Expr, source: ir.Array, stage: ir.Array) -> None:
            row = _Row(request, block, feature, source)
            rank, balance = row.best(-steps.totals.votes, *row.survey(stage, config.loads_in_flight))
            with ir.when(block.lane == 0):
                for name, value in request.describe(feature, rank, balance, steps.totals).items():
                    results[name][feature] = value

        with ir.cases() as case:
            with case(samples < room), kernel(tirx.min(features, config.blocks), warps * WARP) as block:
                # An odd number of words in each row of the stage keeps its columns free of bank conflicts.
                stage = block.shared("stage", (warps, WARP, WARP + 2), "uint16")
                near = block.shared("near_steps", room, "int64")
                for sample in block.share(samples + 1):
                    near[sample] = steps.array[sample]
                block.sync()
                for feature in ir.loop(block.warp * config.blocks + block.index, features, warps * config.blocks):
                    search(block, feature, near, stage)
            with case(), kernel(tirx.ceildiv(features, _UNSTAGED_WARPS), _UNSTAGED_WARPS * WARP) as block:
                stage = block.shared("stage", (_UNSTAGED_WARPS, WARP, WARP + 1), "int32")
                feature = ir.let(block.index * _UNSTAGED_WARPS + block.warp)
                with ir.when(feature < features):
                    search(block, feature, steps.array, stage)
    return {name: array.tensor for name, array in results.items()}


class _Row:
    """One feature, as its warp sees it. Lane i owns the ranks from i x `span`."""

    def __init__(self, request: BestSplits, block: Block, feature: Expr, steps: ir.Array) -> None:
        self._request, self._block, self._feature, self._steps = request, block, ir.let(feature), steps
        self._samples = request.order.shape[1]
        self._span = ir.let(tirx.ceildiv(self._samples, WARP * WARP) * WARP)

    def _sample(self, rank: Expr) -> Expr:
        return tirx.if_then_else(rank < self._samples, self._request.sample(self._feature, rank), self._samples)

    def survey(self, stage: ir.Array, in_flight: int) -> tuple[Expr, Expr, Expr]:
        """The sum of the lane's steps, and bounds below and above every partial sum on the way."""
        block, loaded = self._block, ir.local("loaded", in_flight, "int32")
        total, low, high = ir.variable(0, "int64"), ir.variable(0), ir.variable(0)
        for offset in ir.loop(0, self._span, WARP):
            for first in ir.unroll(WARP // in_flight):
                for i in ir.unroll(in_flight):
                    loaded[i] = self._sample((first * in_flight + i) * self._span + offset + block.lane)
                for i in ir.unroll(in_flight):
                    stage[block.warp, first * in_flight + i, block.lane] = loaded[i]
            sync_warp()
            for i in ir.unroll(WARP):
                total.value += self._steps[stage[block.warp, block.lane, i]]
                upper_half = ir.let(cast(total.value >> 32, "int32"))
                low.value, high.value = tirx.min(low.value, upper_half), tirx.max(high.value, upper_half)
            sync_warp()
        return total.value, cast(low.value, "int64") * 2**32, cast(high.value + 1, "int64") * 2**32

    def best(self, at_zero: Expr, total: Expr, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """The best split's rank and balance, in every lane."""
        lane, span = self._block.lane, self._span
        start = ir.let(at_zero + warp_scan(self._block, total) - total)
        promise = ir.variable(select(lane * span < self._samples, tirx.max(start + high, -(start + low)), -1))
        rank, balance = ir.variable(0), ir.variable(at_zero)
        found, most = ir.variable(magnitude(balance.value)), ir.variable(warp_reduce(promise.value, tirx.max))
        with ir.repeat(most.value >= found.value):
            owner = ir.let(bit_length(ballot(promise.value == most.value)) - 1)
            self._search(owner * span, shuffle(start, owner), found.value, rank, balance)
            promise.value = select(lane == owner, -1, promise.value)
            found.value = warp_reduce(magnitude(balance.value), tirx.max)
            most.value = warp_reduce(promise.value, tirx.max)
        lowest = warp_reduce(select(magnitude(balance.value) == found.value, rank.value, self._samples), tirx.min)
        return lowest, shuffle(balance.value, bit_length(ballot(rank.value == lowest)) - 1)

    def _search(self, start: Expr, at_start: Expr, found: Expr, rank: ir.Variable, balance: ir.Variable) -> None:
        """The whole warp goes through one lane's part, and each lane keeps the best split that it has seen."""
        stop, carry = ir.let(tirx.min(start + self._span, self._samples)), ir.variable(at_start)
        balances, allowed = ir.local("balances", _SEARCHED, "int64"), ir.local("allowed", _SEARCHED, "int32")
        for first in ir.loop(start, stop, WARP * _SEARCHED):
            own, total = ir.let(first + self._block.lane * _SEARCHED), ir.variable(0, "int64")
            for i in ir.unroll(_SEARCHED):
                balances[i] = total.value
                total.value += self._steps[self._sample(own + i)]
            through = warp_scan(self._block, total.value)
            before, most = ir.let(carry.value + through - total.value), ir.variable(0, "int64")
            carry.value += shuffle(through, WARP - 1)
            for i in ir.unroll(_SEARCHED):
                balances[i] += before
                most.value = tirx.max(most.value, magnitude(balances[i]))
            with ir.when(own < stop, most.value >= found):
                # Asking about every rank at once costs one wait for memory, not one for each.
                for i in ir.unroll(_SEARCHED):
                    allowed[i] = self._request.separates(self._feature, tirx.min(own + i, stop - 1))
                for i in ir.unroll(_SEARCHED):
                    gain = ir.let(magnitude(balances[i]) - magnitude(balance.value))
                    with ir.when(tirx.all(own + i < stop, allowed[i] != 0, is_better(gain, own + i, rank.value))):
                        rank.value, balance.value = own + i, balances[i]
