"""The best split of each feature, by branch and bound. A warp takes a feature.

The warp goes along the sorted row in tiles. Each lane adds up a run of 32 ranks, and bounds `abs(balance)` there,
whether or not a split is allowed. The warp then searches the runs rank by rank, highest bound first, until none can
beat the best split so far. So the feature's values, which only say where splits are allowed, are mostly never read.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, cast, dtype_of, select
from tvm_vision.ops.cascade.stumps import FIELDS, BestSplits, Totals, is_better, magnitude

from ..primitives.bits import bit_length
from ..primitives.launch import WARP, Block, kernel
from ..primitives.warp import ballot, shuffle, sync_warp, warp_reduce, warp_scan
from ..schedule import CudaSchedule

_UNSTAGED_WARPS = 8


@attrs.frozen
class StumpConfig:
    warps: int = 32
    """The warps of a block that has the increments in shared memory, and so fills a multiprocessor."""

    search_space: ClassVar = {"warps": (16, 24, 32)}


class _Increments:
    """One launch that finds what each sample adds to the balance. A last 0 stands for the ranks past the end."""

    def __init__(self, program: ir.Program, request: BestSplits) -> None:
        samples = request.order.shape[1]
        self.array = program.array("increments", (samples + 1,), "int64")
        self._peak, self._sums = program.array("peak", (1,), "float64"), program.array("sums", (2,), "int64")
        with kernel(1, WARP * WARP) as block:
            peak, *sums = request.totals(self.array, block.share, partial(_block_reduce, block))
            with ir.when(block.thread == 0):
                self.array[samples], self._peak[0], self._sums[0], self._sums[1] = 0, peak, *sums

    @property
    def totals(self) -> Totals:
        return Totals(self._peak[0], self._sums[0], self._sums[1])


def _block_reduce(block: Block, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """All threads' values combined, in every thread of a block of 32 warps."""
    parts, part = block.shared("parts", WARP, dtype_of(value)), warp_reduce(value, combine)
    with ir.when(block.lane == 0):
        parts[block.warp] = part
    block.sync()
    return warp_reduce(parts[block.lane], combine)


@CudaSchedule.program(BestSplits)
def best_splits(request: BestSplits, schedule: CudaSchedule) -> Results:
    config, (features, samples) = schedule.config(StumpConfig), request.order.shape
    blocks, tile_bytes = schedule.device.multiprocessors, WARP * (WARP + 2) * 2
    warps = min(config.warps, schedule.shared_bytes // 3 // tile_bytes)
    room = (schedule.shared_bytes - warps * tile_bytes) // 8
    with ir.Program("best_splits") as program:
        results = {name: program.array(name, (features,), dtype) for name, dtype in FIELDS.items()}
        increments = _Increments(program, request)

        def search(block: Block, feature: Expr, source: ir.Array, tile: ir.Array) -> None:
            rank, balance = _Row(request, block, feature, source, tile).best(-increments.totals.signed)
            with ir.when(block.lane == 0):
                for name, value in request.describe(feature, rank, balance, increments.totals).items():
                    results[name][feature] = value

        with ir.cases() as case:
            with case(samples < room), kernel(tirx.min(features, blocks), warps * WARP) as block:
                # An odd number of words in each row of the tile keeps its columns free of bank conflicts.
                tile = block.shared("tile", (warps, WARP, WARP + 2), "uint16")
                staged = block.shared("staged_increments", room, "int64")
                for sample in block.share(samples + 1):
                    staged[sample] = increments.array[sample]
                block.sync()
                for feature in ir.loop(block.warp * blocks + block.index, features, warps * blocks):
                    search(block, feature, staged, tile)
            with case(), kernel(tirx.ceildiv(features, _UNSTAGED_WARPS), _UNSTAGED_WARPS * WARP) as block:
                tile = block.shared("tile", (_UNSTAGED_WARPS, WARP, WARP + 1), "int32")
                feature = ir.let(block.index * _UNSTAGED_WARPS + block.warp)
                with ir.when(feature < features):
                    search(block, feature, increments.array, tile)
    return {name: array.tensor for name, array in results.items()}


class _Row:
    """One feature, as its warp sees it. Bounds on the balance count in units of 2^32, to fit a register."""

    def __init__(self, request: BestSplits, block: Block, feature: Expr, increments: ir.Array, tile: ir.Array) -> None:
        self._request, self._block, self._feature = request, block, ir.let(feature)
        self._increments, self._tile, self._samples = increments, tile, request.order.shape[1]

    def best(self, at_zero: Expr) -> tuple[Expr, Expr]:
        """The best split's rank and balance, in every lane."""
        block, carry = self._block, ir.variable(at_zero)
        rank, balance = ir.variable(0), ir.variable(carry.value)  # Each lane has the best that it has seen.
        found = ir.variable(_coarse(magnitude(balance.value)))
        for first in ir.loop(0, self._samples, WARP * WARP):
            self._load(first)
            total, low, high = self._sum_run()
            through = warp_scan(block, total)
            start = ir.let(carry.value + through - total)
            carry.value += shuffle(through, WARP - 1)
            reach = tirx.max(_coarse(start) + high + 1, -(_coarse(start) + low))
            bound = ir.variable(select(first + block.lane * WARP < self._samples, reach, -1))
            most = ir.variable(warp_reduce(bound.value, tirx.max))
            with ir.repeat(most.value >= found.value):
                run = ir.let(bit_length(ballot(bound.value == most.value)) - 1)
                self._search(first, run, shuffle(start, run), found.value, rank, balance)
                bound.value = select(block.lane == run, -1, bound.value)
                found.value = warp_reduce(_coarse(magnitude(balance.value)), tirx.max)
                most.value = warp_reduce(bound.value, tirx.max)
        is_best = magnitude(balance.value) == warp_reduce(magnitude(balance.value), tirx.max)
        lowest = warp_reduce(select(is_best, rank.value, self._samples), tirx.min)
        return lowest, shuffle(balance.value, bit_length(ballot(rank.value == lowest)) - 1)

    def _load(self, first: Expr) -> None:
        """Copies the samples of 32 x 32 ranks to the tile, a run to a row."""
        block, loaded = self._block, ir.local("loaded", WARP, "int32")
        own = ir.let(first + block.lane)
        remaining = ir.let(self._samples - own)
        for i in ir.unroll(WARP):
            sample = self._request.sample(self._feature, own + i * WARP)
            loaded[i] = tirx.if_then_else(i * WARP < remaining, sample, self._samples)
        sync_warp()  # The tile before has been read.
        for i in ir.unroll(WARP):
            self._tile[block.warp, i, block.lane] = loaded[i]
        sync_warp()

    def _increment(self, run: Expr, i: Expr) -> Expr:
        return self._increments[self._tile[self._block.warp, run, i]]

    def _sum_run(self) -> tuple[Expr, Expr, Expr]:
        """The sum of the lane's run, and the least and greatest partial sums on the way, rounded down."""
        total, low, high = ir.variable(0, "int64"), ir.variable(0), ir.variable(0)
        for i in ir.unroll(WARP):
            total.value += self._increment(self._block.lane, i)
            low.value, high.value = (
                tirx.min(low.value, _coarse(total.value)),
                tirx.max(high.value, _coarse(total.value)),
            )
        return total.value, low.value, high.value

    def _search(
        self, first: Expr, run: Expr, start: Expr, found: Expr, rank: ir.Variable, balance: ir.Variable
    ) -> None:
        """Each lane tries one rank of a run."""
        here, increment = ir.let(first + run * WARP + self._block.lane), ir.let(self._increment(run, self._block.lane))
        before = ir.let(start + warp_scan(self._block, increment) - increment)
        gain = ir.let(magnitude(before) - magnitude(balance.value))
        with ir.when(
            tirx.all(here < self._samples, _coarse(magnitude(before)) >= found, is_better(gain, here, rank.value))
        ):
            with ir.when(self._request.separates(self._feature, here)):
                rank.value, balance.value = here, before


def _coarse(balance: Expr) -> Expr:
    return cast(balance >> 32, "int32")
