"""The best pairs of a query and a class, in one launch with a block for each image.

The block lists the pairs that pass the threshold, which are usually a few dozen, and ranks them by counting. If they
overflow the list, the k-th best among the threads' own best pairs is a bound that little more than k pairs are within,
and those are listed. If ties overflow it again, a radix select lists exactly the best k.
"""

from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of
from tvm_vision.ops.detr.detect import BestPairs
from tvm_vision.ops.nms.detections import DetectionTable
from tvm_vision.ops.sort.keys import last_key, precedes, score_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.launch import Block, kernel
from ..primitives.memory import atomic
from ..schedule import CudaSchedule

_SPARE_SLOTS = 256
"""For k = 300 and scores in random order, about 55 more than k are within the bound."""
_SLACK = 16
"""The bound may stop at a digit that leaves so many more threads within it, which often saves a pass."""


@attrs.frozen
class BestPairsConfig:
    threads: int = 1024
    in_flight: int = 8
    """How many scores a thread reads before it looks at any."""

    search_space: ClassVar = {"threads": (512, 1024), "in_flight": (4, 8, 12)}


@CudaSchedule.program(BestPairs)
def best_pairs(request: BestPairs, schedule: CudaSchedule) -> Results:
    config, batch = schedule.config(BestPairsConfig), request.scores.shape[0]
    size = request.capacity + tirx.min(request.pairs - request.capacity, _SPARE_SLOTS)
    with ir.Program("best_pairs") as program:
        table = DetectionTable(program, request)
        keys = program.array("listed_keys", (batch, size), f"uint{bits_of(dtype_of(request.scores))}")
        pairs = program.array("listed_pairs", (batch, size), "int32")
        with kernel(batch, config.threads) as block:
            candidates = _List(block, request, keys, pairs, config.in_flight)
            count, listed = candidates.fill()
            for slot in block.strided(listed):
                rank = candidates.rank(slot, listed)
                with ir.when(rank < count):
                    request.write(table, block.index, rank, ir.let(pairs[block.index, slot]))
            for row in block.strided(count, request.limit):
                table.pad(block.index, row)
            with ir.when(block.thread == 0):
                table.count[block.index] = count
    return table.results()


class _List:
    """An image's pairs with their keys, in any order. It is in scratch memory, because its capacity has no bound."""

    def __init__(self, block: Block, request: BestPairs, keys: ir.Array, pairs: ir.Array, in_flight: int) -> None:
        self._block, self._request = block, request
        self._keys, self._pairs = keys, pairs
        self._size = ir.let(keys.shape[1])
        self._in_flight = in_flight

    def fill(self) -> tuple[Expr, Expr]:
        """How many rows the image has, and how many pairs are listed, with theirs among them. Ends with a barrier."""
        block, request = self._block, self._request
        select = RadixSelect(block, BlockScan(block), self._keys.dtype)
        passing, own_best = self._list_within(last_key(self._keys.dtype))
        count, listed = ir.let(tirx.min(passing, request.capacity)), ir.variable(passing)
        with ir.when(listed.value > self._size, count > 0, count <= block.threads):
            bests = block.shared("bests", block.threads, self._keys.dtype)
            bests[block.thread] = own_best
            block.sync()
            bound = select.bound(cast(block.threads, "int32"), count, lambda thread: bests[thread], _SLACK)
            listed.value = self._list_within(bound)[0]
        with ir.when(listed.value > self._size):
            with ir.when(count > 0):
                select(ir.let(request.pairs), count, self._key, self._put)
            block.sync()
            listed.value = count
        return count, ir.let(listed.value)

    def rank(self, slot: Expr, count: Expr) -> Expr:
        own, before = self._get(slot), ir.variable(0)
        for other in ir.loop(count):
            before.value += cast(precedes(*self._get(other), *own), "int32")
        return ir.let(before.value)

    def _list_within(self, bound: Expr) -> tuple[Expr, Expr]:
        """Lists the pairs that pass and whose key is at most `bound`, as far as they fit. It ends with a barrier.

        Returns how many there are, and the best key among those that this thread has met.
        """
        block, request, in_flight = self._block, self._request, self._in_flight
        total, threshold = ir.let(request.pairs), ir.let(score_key(request.threshold))
        within, best = block.shared("within", 1, "int32"), ir.variable(last_key(self._keys.dtype))
        with ir.when(block.thread == 0):
            within[0] = 0
        block.sync()
        scores = ir.local("scores", in_flight, dtype_of(request.scores))
        for first in ir.loop(block.thread, total, block.threads * in_flight):
            for i in ir.unroll(in_flight):
                scores[i] = request.score(block.index, ir.let(tirx.min(first + i * block.threads, total - 1)))
            for i in ir.unroll(in_flight):
                key, pair = ir.let(score_key(scores[i])), first + i * block.threads
                with ir.when(tirx.all(key < threshold, key <= bound, pair < total)):
                    best.value = tirx.min(best.value, key)
                    slot = atomic("Add", within[0], 1)
                    with ir.when(slot < self._size):
                        self._put(slot, key, pair)
        block.sync()
        return ir.let(within[0]), ir.let(best.value)

    def _key(self, pair: Expr) -> Expr:
        return score_key(ir.let(self._request.score(self._block.index, ir.let(pair))))

    def _put(self, slot: Expr, key: Expr, pair: Expr) -> None:
        self._keys[self._block.index, slot], self._pairs[self._block.index, slot] = key, pair

    def _get(self, slot: Expr) -> tuple[Expr, Expr]:
        return ir.let(self._keys[self._block.index, slot]), ir.let(self._pairs[self._block.index, slot])
