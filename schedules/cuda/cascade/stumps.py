"""The best split of each feature on CUDA, by branch and bound, with a warp for each feature.

The warp goes along the sorted row in tiles. Each lane sums a chunk of 32 ranks, which bounds the absolute edge there,
whether or not a split is allowed. The warp then searches the chunks rank by rank, highest bound first, until none can
beat the best split so far. The feature's values only say where splits are allowed, so most are never read.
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

_GLOBAL_MEMORY_WARPS = 8


@attrs.frozen
class StumpConfig:
    warps: int = 32
    """The warps of a block that has the increments in shared memory, and so fills a multiprocessor."""

    search_space: ClassVar = {"warps": (16, 24, 32)}


class _Increments:
    """One launch that computes what each sample adds to the edge. A final 0 stands for the ranks past the end."""

    def __init__(self, program: ir.Program, request: BestSplits) -> None:
        samples = request.order.shape[1]
        self.array = program.array("increments", (samples + 1,), "int64")
        self._max_weight = program.array("max_weight", (1,), "float64")
        self._sums = program.array("sums", (2,), "int64")
        with kernel(1, WARP * WARP) as block:
            max_weight, *sums = request.totals(self.array, block.strided, partial(_block_reduce, block))
            with ir.when(block.thread == 0):
                self.array[samples], self._max_weight[0], self._sums[0], self._sums[1] = 0, max_weight, *sums

    @property
    def totals(self) -> Totals:
        return Totals(self._max_weight[0], self._sums[0], self._sums[1])


def _block_reduce(block: Block, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """All threads' values combined, in every thread of a block of 32 warps."""
    parts = block.shared("parts", WARP, dtype_of(value))
    part = warp_reduce(value, combine)
    with ir.when(block.lane == 0):
        parts[block.warp] = part
    block.sync()
    return warp_reduce(parts[block.lane], combine)


@CudaSchedule.program(BestSplits)
def best_splits(request: BestSplits, schedule: CudaSchedule) -> Results:
    config = schedule.config(StumpConfig)
    features, samples = request.order.shape
    blocks = schedule.device.multiprocessors
    tile_bytes = WARP * (WARP + 2) * 2
    warps = min(config.warps, schedule.shared_bytes // 3 // tile_bytes)
    capacity = (schedule.shared_bytes - warps * tile_bytes) // 8
    with ir.Program("best_splits") as program:
        results = {name: program.array(name, (features,), dtype) for name, dtype in FIELDS.items()}
        increments = _Increments(program, request)

        def search(block: Block, feature: Expr, source: ir.Array, tile: ir.Array) -> None:
            rank, edge = _Row(request, block, feature, source, tile).best(-increments.totals.signed)
            with ir.when(block.lane == 0):
                for name, value in request.describe(feature, rank, edge, increments.totals).items():
                    results[name][feature] = value

        with ir.cases() as case:
            with case(samples < capacity), kernel(tirx.min(features, blocks), warps * WARP) as block:
                # An odd number of words in each row of the tile keeps its columns free of bank conflicts.
                tile = block.shared("tile", (warps, WARP, WARP + 2), "uint16")
                shared_increments = block.shared("staged_increments", capacity, "int64")
                for sample in block.strided(samples + 1):
                    shared_increments[sample] = increments.array[sample]
                block.sync()
                for feature in ir.loop(block.warp * blocks + block.index, features, warps * blocks):
                    search(block, feature, shared_increments, tile)
            with case(), kernel(tirx.ceildiv(features, _GLOBAL_MEMORY_WARPS), _GLOBAL_MEMORY_WARPS * WARP) as block:
                tile = block.shared("tile", (_GLOBAL_MEMORY_WARPS, WARP, WARP + 1), "int32")
                feature = ir.let(block.index * _GLOBAL_MEMORY_WARPS + block.warp)
                with ir.when(feature < features):
                    search(block, feature, increments.array, tile)
    return {name: array.tensor for name, array in results.items()}


class _Row:
    """One feature, as its warp sees it. Bounds on the edge are in units of 2^32, to fit one register."""

    def __init__(self, request: BestSplits, block: Block, feature: Expr, increments: ir.Array, tile: ir.Array) -> None:
        self._request = request
        self._block = block
        self._feature = ir.let(feature)
        self._increments = increments
        self._tile = tile
        self._samples = request.order.shape[1]

    def best(self, at_zero: Expr) -> tuple[Expr, Expr]:
        """The best split's rank and balance, in every lane."""
        block = self._block
        carry = ir.variable(at_zero)
        rank = ir.variable(0)
        edge = ir.variable(carry.value)  # Each lane has the best that it has seen.
        found = ir.variable(_high_word(magnitude(edge.value)))
        for first in ir.loop(0, self._samples, WARP * WARP):
            self._load(first)
            total, low, high = self._sum_chunk()
            inclusive = warp_scan(block, total)
            start = ir.let(carry.value + inclusive - total)
            carry.value += shuffle(inclusive, WARP - 1)
            upper_bound = tirx.max(_high_word(start) + high + 1, -(_high_word(start) + low))
            bound = ir.variable(select(first + block.lane * WARP < self._samples, upper_bound, -1))
            max_bound = ir.variable(warp_reduce(bound.value, tirx.max))
            with ir.repeat(max_bound.value >= found.value):
                chunk = ir.let(bit_length(ballot(bound.value == max_bound.value)) - 1)
                self._search(first, chunk, shuffle(start, chunk), found.value, rank, edge)
                bound.value = select(block.lane == chunk, -1, bound.value)
                found.value = warp_reduce(_high_word(magnitude(edge.value)), tirx.max)
                max_bound.value = warp_reduce(bound.value, tirx.max)
        is_best = magnitude(edge.value) == warp_reduce(magnitude(edge.value), tirx.max)
        lowest = warp_reduce(select(is_best, rank.value, self._samples), tirx.min)
        return lowest, shuffle(edge.value, bit_length(ballot(rank.value == lowest)) - 1)

    def _load(self, first: Expr) -> None:
        """Copies the samples of 32 x 32 ranks to the tile, with a chunk in each row."""
        block = self._block
        loaded = ir.local("loaded", WARP, "int32")
        own = ir.let(first + block.lane)
        remaining = ir.let(self._samples - own)
        for i in ir.unroll(WARP):
            sample = self._request.sample(self._feature, own + i * WARP)
            loaded[i] = tirx.if_then_else(i * WARP < remaining, sample, self._samples)
        sync_warp()  # The tile before has been read.
        for i in ir.unroll(WARP):
            self._tile[block.warp, i, block.lane] = loaded[i]
        sync_warp()

    def _increment(self, chunk: Expr, i: Expr) -> Expr:
        return self._increments[self._tile[self._block.warp, chunk, i]]

    def _sum_chunk(self) -> tuple[Expr, Expr, Expr]:
        """The sum of the lane's chunk, and the minimum and maximum of its partial sums, rounded down."""
        total = ir.variable(0, "int64")
        low, high = ir.variable(0), ir.variable(0)
        for i in ir.unroll(WARP):
            total.value += self._increment(self._block.lane, i)
            low.value, high.value = (
                tirx.min(low.value, _high_word(total.value)),
                tirx.max(high.value, _high_word(total.value)),
            )
        return total.value, low.value, high.value

    def _search(self, first: Expr, chunk: Expr, start: Expr, found: Expr, rank: ir.Variable, edge: ir.Variable) -> None:
        """Each lane tries one rank of a chunk."""
        here = ir.let(first + chunk * WARP + self._block.lane)
        increment = ir.let(self._increment(chunk, self._block.lane))
        before = ir.let(start + warp_scan(self._block, increment) - increment)
        gain = ir.let(magnitude(before) - magnitude(edge.value))
        with ir.when(
            tirx.all(here < self._samples, _high_word(magnitude(before)) >= found, is_better(gain, here, rank.value))
        ):
            with ir.when(self._request.separates(self._feature, here)):
                rank.value = here
                edge.value = before


def _high_word(edge: Expr) -> Expr:
    return cast(edge >> 32, "int32")
