"""The best pairs of a query and a class, in one launch with a block for each image.

The block lists the pairs that pass the threshold, which are usually a few dozen. If they are more than the result
holds, a radix select lists the best instead. Then each listed pair counts those before it, which gives its row.
"""

from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of
from tvm_vision.ops.detr.detect import BestPairs
from tvm_vision.ops.nms.detections import DetectionTable
from tvm_vision.ops.sort.keys import precedes, score_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.launch import Block, kernel
from ..primitives.memory import atomic
from ..schedule import CudaSchedule


@attrs.frozen
class BestPairsConfig:
    threads: int = 1024
    in_flight: int = 8
    """How many scores a thread reads before it looks at any."""

    search_space: ClassVar = {"threads": (512, 1024), "in_flight": (4, 8, 12)}


@CudaSchedule.program(BestPairs)
def best_pairs(request: BestPairs, schedule: CudaSchedule) -> Results:
    config, batch = schedule.config(BestPairsConfig), request.scores.shape[0]
    with ir.Program("best_pairs") as program:
        table = DetectionTable(program, request)
        keys = program.array("listed_keys", (batch, request.capacity), f"uint{bits_of(dtype_of(request.scores))}")
        pairs = program.array("listed_pairs", (batch, request.capacity), "int32")
        with kernel(batch, config.threads) as block:
            listed = _List(block, request, keys, pairs)
            passing = listed.add_passing(config.in_flight)
            count = ir.let(tirx.min(passing, request.capacity))
            with ir.when(passing > count, count > 0):
                listed.replace_with_best(count)
            for slot in block.strided(count):
                request.write(table, block.index, listed.rank(slot, count), ir.let(pairs[block.index, slot]))
            for row in block.strided(count, request.limit):
                table.pad(block.index, row)
            with ir.when(block.thread == 0):
                table.count[block.index] = count
    return table.results()


class _List:
    """An image's pairs with their keys, in any order. It is in scratch memory, because its capacity has no bound."""

    def __init__(self, block: Block, request: BestPairs, keys: ir.Array, pairs: ir.Array) -> None:
        self._block, self._request = block, request
        self._keys, self._pairs = keys, pairs

    def add_passing(self, in_flight: int) -> Expr:
        """Returns how many pairs pass, including those that did not fit. It ends with a barrier."""
        block, request = self._block, self._request
        total, threshold = ir.let(request.pairs), ir.let(score_key(request.threshold))
        passing = block.shared("passing", 1, "int32")
        with ir.when(block.thread == 0):
            passing[0] = 0
        block.sync()
        scores = ir.local("scores", in_flight, dtype_of(request.scores))
        for first in ir.loop(block.thread, total, block.threads * in_flight):
            for i in ir.unroll(in_flight):
                scores[i] = request.score(block.index, ir.let(tirx.min(first + i * block.threads, total - 1)))
            for i in ir.unroll(in_flight):
                key, pair = ir.let(score_key(scores[i])), first + i * block.threads
                with ir.when(tirx.all(key < threshold, pair < total)):
                    slot = atomic("Add", passing[0], 1)
                    with ir.when(slot < request.capacity):
                        self._put(slot, key, pair)
        block.sync()
        return ir.let(passing[0])

    def replace_with_best(self, count: Expr) -> None:
        """It ends with a barrier."""
        block, request = self._block, self._request
        select = RadixSelect(block, BlockScan(block), self._keys.dtype)
        select(ir.let(request.pairs), count, self._key, self._put)
        block.sync()

    def rank(self, slot: Expr, count: Expr) -> Expr:
        own, before = self._get(slot), ir.variable(0)
        for other in ir.loop(count):
            before.value += cast(precedes(*self._get(other), *own), "int32")
        return ir.let(before.value)

    def _key(self, pair: Expr) -> Expr:
        return score_key(ir.let(self._request.score(self._block.index, ir.let(pair))))

    def _put(self, slot: Expr, key: Expr, pair: Expr) -> None:
        self._keys[self._block.index, slot], self._pairs[self._block.index, slot] = key, pair

    def _get(self, slot: Expr) -> tuple[Expr, Expr]:
        return ir.let(self._keys[self._block.index, slot]), ir.let(self._pairs[self._block.index, slot])
