"""Task-aligned assignment on CUDA: a launch for each step, with a block for each target or a thread for each anchor.

In a target's block, a thread first tests 32 anchor points without a branch, and then computes the metric only for those
inside. Each warp keeps its best anchors in a sorted list, one in each lane, and the first warp merges the lists.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, cast, select, unravel
from tvm_vision.ops.training.task_aligned import AssignAnchors, Ranking, Steps

from ..primitives import launch
from ..primitives.bits import pop_bit
from ..primitives.launch import WARP, Block
from ..primitives.warp import ballot, shuffle
from ..schedule import CudaSchedule
from .atomics import atomic_max

_EMPTY = -1


@attrs.frozen
class AssignConfig:
    threads: int = 128
    """Those of a target's block."""

    search_space: ClassVar = {"threads": (64, 128, 256)}


@CudaSchedule.program(AssignAnchors)
def assign_anchors(request: AssignAnchors, schedule: CudaSchedule) -> Results:
    batch, n, _ = request.scores.shape
    capacity = request.targets.shape[1]
    threads = schedule.config(AssignConfig).threads
    with ir.Program("task_aligned_assign") as program:
        steps = Steps(program, request, atomic_max)

        def choose(ranking: Callable[[Expr, Expr], Ranking]) -> None:
            with launch.kernel(batch * capacity, threads) as block:
                b, g = map(ir.let, unravel(block.index, (batch, capacity)))
                with ir.when(steps.is_valid(b, g)):
                    _rank(block, ranking(b, g), n, request.dtype)

        for b, i in _each(batch, tirx.max(n, capacity)):
            steps.prepare(b, i)
        choose(steps.first_choice)
        for b, i in _each(batch, n):
            steps.resolve(b, i)
        with ir.when(steps.has_second_choice):
            choose(steps.second_choice)
        for b, i in _each(batch, n):
            steps.write(b, i)
    return steps.results()


def _each(batch: Expr, count: Expr) -> Iterator[list[Expr]]:
    for task in launch.each(batch * count):
        yield [ir.let(index) for index in unravel(task, (batch, count))]


def _rank(block: Block, ranking: Ranking, n: Expr, dtype: str) -> None:
    best = _WarpList(block, ranking.count, dtype)
    for first in ir.loop(0, n, WARP * block.threads):
        own = ir.let(first + block.thread)
        pending = ir.variable(0, "uint32")
        for step in ir.loop(tirx.min(tirx.ceildiv(tirx.max(n - own, 0), block.threads), WARP)):
            pending.value |= cast(ranking.is_entry(own + step * block.threads), "uint32") << cast(step, "uint32")
        has_more = ir.variable(ballot(pending.value != 0) != 0)
        with ir.repeat(has_more.value):
            key = ir.variable(_EMPTY, dtype)
            index = ir.variable(_EMPTY)
            with ir.when(pending.value != 0):
                index.value = own + pop_bit(pending) * block.threads
                key.value = ranking.key(index.value, dtype)
            best.offer(key.value, index.value)
            has_more.value = ballot(pending.value != 0) != 0
    keys = block.shared("keys", block.threads, dtype)
    indices = block.shared("best_indices", block.threads, "int32")
    keys[block.thread], indices[block.thread] = best.key.value, best.index.value
    block.sync()
    with ir.when(block.warp == 0):
        for other in ir.loop(WARP + block.lane, block.threads, WARP):
            best.offer(ir.let(keys[other]), ir.let(indices[other]))
        with ir.when(block.lane < ranking.count):
            ranking.award(best.index.value)


class _WarpList:
    """A warp's best pairs of key and index, in descending order over the lanes. The first `count` lanes are exact."""

    def __init__(self, block: Block, count: Expr, dtype: str) -> None:
        self._lane = block.lane
        self._count = count
        self.key = ir.variable(_EMPTY, dtype)
        self.index = ir.variable(_EMPTY)

    def offer(self, key: Expr, index: Expr) -> None:
        """Inserts each lane's pair, if it beats the last of the list."""
        pending = ir.variable(ballot(_beats((key, index), self._at(self._count - 1))))
        with ir.repeat(pending.value != 0):
            lane = pop_bit(pending)
            new = shuffle(key, lane), shuffle(index, lane)
            before = self._at(tirx.max(self._lane - 1, 0))
            shifts = ir.let(tirx.all(self._lane > 0, _beats(new, before)))
            with ir.when(_beats(new, (self.key.value, self.index.value))):
                self.key.value = select(shifts, before[0], new[0])
                self.index.value = select(shifts, before[1], new[1])

    def _at(self, lane: Expr) -> tuple[Expr, Expr]:
        return shuffle(self.key.value, lane), shuffle(self.index.value, lane)


def _beats(a: tuple[Expr, Expr], b: tuple[Expr, Expr]) -> Expr:
    """A higher key wins, and then a lower index."""
    return tirx.any(a[0] > b[0], tirx.all(a[0] == b[0], a[1] < b[1]))
