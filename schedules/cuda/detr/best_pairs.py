"""The best pairs of a query and a class, in one launch with a block for each image.

The block lists the pairs that pass the threshold, which are usually a few dozen, and ranks them by counting. If they
overflow the list, the k-th best among the threads' own best pairs is a bound that little more than k pairs are within,
and those are listed, by reading again only what the threads within it have read. If ties overflow the list again, a
radix select lists exactly the best k.
"""

from collections.abc import Iterator
from typing import ClassVar

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select
from tvm_vision.ops.detr.detect import BestPairs
from tvm_vision.ops.nms.detections import DetectionTable
from tvm_vision.ops.sort.keys import last_key, precedes, score_key

from ..primitives.block_radix_select import RadixSelect
from ..primitives.block_scan import BlockScan
from ..primitives.comparison_rank import SharedList
from ..primitives.launch import Block, kernel
from ..primitives.memory import atomic
from ..schedule import CudaSchedule

_SPARE_SLOTS = 256
"""For k = 300 and scores in random order, about 55 more than k are within the bound."""
_SLACK = 16
"""The bound may stop at a digit that leaves so many more threads within it, which often saves a pass."""
_FEW = 32
"""A heuristic: so few pairs are ranked sooner without barriers."""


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
            for slot, rank in candidates.ranks(listed):
                with ir.when(rank < count):
                    request.write(table, block.index, rank, ir.let(pairs[block.index, slot]))
            for row in block.strided(count, request.limit):
                table.pad(block.index, row)
            with ir.when(block.thread == 0):
                table.count[block.index] = count
    return table.results()


class _Cursor:
    """Reads the scores of evenly spaced pairs. Dividing each into its query and class costs more than its score."""

    def __init__(self, request: BestPairs, start: Expr, step: Expr) -> None:
        self._scores = request.scores
        self._classes = classes = ir.let(tirx.max(request.scores.shape[2], 1))
        self._query, self._class = ir.variable(start // classes), ir.variable(start % classes)
        self._query_step, self._class_step = ir.let(step // classes), ir.let(step % classes)

    def read(self, b: Expr) -> Expr:
        """The next score. Past the end, it is one of the last query's."""
        score = ir.let(self._scores[b, tirx.min(self._query.value, self._scores.shape[1] - 1), self._class.value])
        self._class.value += self._class_step
        wraps = ir.let(self._class.value >= self._classes)
        self._class.value -= select(wraps, self._classes, 0)
        self._query.value += self._query_step + cast(wraps, "int32")
        return score


class _List:
    """An image's pairs with their keys, in any order. It is in scratch memory, because its capacity has no bound."""

    def __init__(self, block: Block, request: BestPairs, keys: ir.Array, pairs: ir.Array, in_flight: int) -> None:
        self._block, self._request = block, request
        self._keys, self._pairs = keys, pairs
        self._size = ir.let(keys.shape[1])
        self._in_flight = in_flight
        self._scan = BlockScan(block)

    def fill(self) -> tuple[Expr, Expr]:
        """How many rows the image has, and how many pairs are listed, with theirs among them. Ends with a barrier."""
        block, request = self._block, self._request
        radix_select = RadixSelect(block, self._scan, self._keys.dtype)
        passing, own_best = self._list_within(last_key(self._keys.dtype), block.thread, 0, 1)
        count, listed = ir.let(tirx.min(passing, request.capacity)), ir.variable(passing)
        with ir.when(listed.value > self._size, count > 0, count <= block.threads):
            bests = block.shared("bests", block.threads, self._keys.dtype)
            bests[block.thread] = own_best
            block.sync()
            bound = radix_select.bound(cast(block.threads, "int32"), count, lambda thread: bests[thread], _SLACK)
            listed.value = self._list_again(bound, own_best <= bound)
        with ir.when(listed.value > self._size):
            with ir.when(count > 0):
                radix_select(ir.let(request.pairs), count, self._key, self._put)
            block.sync()
            listed.value = count
        return count, ir.let(listed.value)

    def ranks(self, count: Expr) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the slots and their ranks. All warps share the comparisons, if shared memory holds the list."""
        block = self._block
        shared = SharedList(block, block.threads, self._keys.dtype)
        rank = ir.variable(0)
        is_shared = ir.let(tirx.all(count > _FEW, count <= block.threads))
        with ir.when(is_shared):
            with ir.when(block.thread < count):
                shared.put(block.thread, *self._get(block.thread))
            rank.value = shared.rank(count)
        for slot in block.strided(count):
            with ir.when(tirx.Not(is_shared)):
                own = self._get(slot)
                rank.value = 0
                for other in ir.loop(count):
                    rank.value += cast(precedes(*self._get(other), *own), "int32")
            yield slot, rank.value

    def _list_again(self, bound: Expr, has_any: Expr) -> Expr:
        """Lists the pairs within the bound. The block divides into teams, which share the columns that have any."""
        block = self._block
        columns = block.shared("columns", block.threads, "int32")
        position, count = map(ir.let, self._scan(has_any))
        with ir.when(has_any):
            columns[position] = block.thread
        block.sync()
        teams = ir.let(block.threads // count)
        team = ir.let(block.thread // count)
        column = select(team < teams, columns[block.thread % count], self._request.pairs)
        return self._list_within(bound, ir.let(column), team, teams)[0]

    def _list_within(self, bound: Expr, column: Expr, first_row: Expr, row_step: Expr) -> tuple[Expr, Expr]:
        """Lists the pairs that pass and whose key is at most `bound`, as far as they fit. It ends with a barrier.

        The pairs form rows as wide as the block, and this thread reads some of one column. Returns how many there are,
        or some number that does not fit, and the best key among those that this thread has met.
        """
        block, request, in_flight = self._block, self._request, self._in_flight
        total, threshold = ir.let(request.pairs), ir.let(score_key(request.threshold))
        within, best = block.shared("within", 1, "int32"), ir.variable(last_key(self._keys.dtype))
        slot = ir.variable(0)
        step = ir.let(row_step * block.threads)
        with ir.when(block.thread == 0):
            within[0] = 0
        block.sync()
        scores = ir.local("scores", in_flight, dtype_of(request.scores))
        start = ir.let(first_row * block.threads + column)
        cursor = _Cursor(request, start, step)
        for first in ir.loop(start, total, step * in_flight):
            for i in ir.unroll(in_flight):
                scores[i] = cursor.read(block.index)
            for i in ir.unroll(in_flight):
                key, pair = ir.let(score_key(scores[i])), first + i * step
                is_wanted = ir.let(tirx.all(key < threshold, key <= bound, pair < total))
                best.value = select(is_wanted, tirx.min(best.value, key), best.value)
                with ir.when(tirx.all(is_wanted, slot.value < self._size)):
                    slot.value = atomic("Add", within[0], 1)
                    with ir.when(slot.value < self._size):
                        self._put(slot.value, key, pair)
        block.sync()
        return ir.let(within[0]), ir.let(best.value)

    def _key(self, pair: Expr) -> Expr:
        return score_key(ir.let(self._request.score(self._block.index, ir.let(pair))))

    def _put(self, slot: Expr, key: Expr, pair: Expr) -> None:
        self._keys[self._block.index, slot], self._pairs[self._block.index, slot] = key, pair

    def _get(self, slot: Expr) -> tuple[Expr, Expr]:
        return ir.let(self._keys[self._block.index, slot]), ir.let(self._pairs[self._block.index, slot])
