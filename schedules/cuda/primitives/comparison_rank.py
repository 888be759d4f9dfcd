"""Rank sort: an item's rank is the number of items that precede it. The work is quadratic, but fully parallel."""

from collections.abc import Callable

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.ops.sort.keys import last_key, precedes

from .launch import WARP, Block
from .memory import atomic


def count_before(key_at: Callable[[Expr], Expr], count: Expr, own: Expr) -> Expr:
    """The rank of item `own` in the stable order of the first `count` keys."""
    key = ir.let(key_at(own))
    before = ir.variable(0)
    for other in ir.loop(count):
        before.value += cast(precedes(ir.let(key_at(other)), other, key, own), "int32")
    return ir.let(before.value)


def count_leading(length: Expr, comes_first: Callable[[Expr], Expr], ways: int) -> Expr:
    """A k-ary search: how many leading items of a sorted list satisfy `comes_first`.

    Each round splits the range into `ways` parts, with independent loads. That is more loads than in the binary
    `partition_point`, but fewer rounds of memory latency.
    """
    found = ir.variable(0)
    left = ir.variable(length)
    with ir.repeat(left.value > 0):
        step = ir.let(left.value // ways + 1)
        passed = ir.variable(0)
        for way in ir.unroll(ways - 1):
            probe = ir.let((way + 1) * step)
            is_passed = ir.let(comes_first(ir.let(found.value + tirx.min(probe, left.value) - 1)))
            passed.value = select(tirx.all(is_passed, probe <= left.value), probe, passed.value)
        found.value += passed.value
        left.value = tirx.min(step - 1, left.value - passed.value)
    return ir.let(found.value)


class SharedList:
    """Keys with their indices in shared memory, at most one for each thread, which the whole block ranks."""

    def __init__(self, block: Block, size: int, key_type: str) -> None:
        self._block = block
        self._size = size
        self.keys = block.shared("list_keys", size, key_type)
        self.indices = block.shared("list_indices", size, "int32")
        self._ranks = block.shared("list_ranks", size, "int32")

    def put(self, slot: Expr, key: Expr, index: Expr) -> None:
        self.keys[slot], self.indices[slot] = key, index

    def rank(self, count: Expr) -> Expr:
        """In thread i < `count`, the rank of the item in slot i. Barriers are included."""
        block = self._block
        words = ir.let(tirx.ceildiv(count, WARP))
        with ir.when(block.thread < self._size):
            self._ranks[block.thread] = 0
            with ir.when(block.thread >= count):
                self.put(block.thread, last_key(self.keys.dtype), 2**31 - 1)
        block.sync()
        for pair in ir.loop(block.warp, words * words, block.warps):
            own, others = ir.let(pair // words * WARP + block.lane), ir.let(pair % words) * WARP
            key, index = ir.let(self.keys[own]), ir.let(self.indices[own])
            before = ir.variable(0)
            for i in ir.unroll(WARP):
                other = ir.let(self.keys[others + i]), ir.let(self.indices[others + i])
                before.value += cast(precedes(*other, key, index), "int32")
            atomic("Add", self._ranks[own], before.value)
        block.sync()
        return ir.let(self._ranks[block.thread % self._size])


class LaneSums:
    """A lane-wise sum across the warps of a block. It contains barriers."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._parts = block.shared("parts", (block.warps, WARP), "int32")

    def __call__(self, part: Expr) -> Expr:
        """The sum, in warp 0 only. The next call needs a barrier first."""
        block = self._block
        total = ir.variable(0)
        self._parts[block.warp, block.lane] = part
        block.sync()
        with ir.when(block.warp == 0):
            for warp in ir.unroll(block.warps):
                total.value += self._parts[warp, block.lane]
        return ir.let(total.value)
