"""The top-k scores of each level of a feature pyramid."""

import functools
from collections.abc import Callable, Sequence

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Let, Request, Results, Schedule
from tvm_vision.language.expr import Expr, bits_of, cast, pick
from tvm_vision.language.tabulate import Fields, Tabulate

from .keys import last_key, precedes, score_key


@attrs.frozen(eq=False)
class LevelTopK(Request[Results]):
    """Tensors [B, L * k], as from `Tabulate`, with a slot for each of each level's best scores. NaN is never chosen.

    Equal scores are chosen, and listed, by lower position. A target may list the others in any order.
    """

    batch: Expr
    lengths: Sequence[Expr]
    """How many scores each level has."""
    score_at: Callable[[Expr, Expr, Expr], Expr]
    """`score_at(image, level, position)`"""
    dtype: str
    top_k: Expr
    fields: Callable[[Expr, Expr, Expr], Fields]
    """`fields(image, level, position)` gives a slot's elements. A spare slot has the position -1."""

    @property
    def longest(self) -> Expr:
        return functools.reduce(tirx.max, self.lengths)

    @property
    def shape(self) -> tuple[Expr, int, Expr]:
        return self.batch, len(self.lengths), tirx.min(self.top_k, self.longest)

    @property
    def key_type(self) -> str:
        return f"uint{bits_of(self.dtype)}"

    def length(self, level: Expr) -> Expr:
        return ir.let(pick(level, self.lengths))

    def key(self, b: Expr, level: Expr, position: Expr) -> Expr:
        return score_key(ir.let(cast(self.score_at(b, level, ir.let(position)), self.dtype)))

    def compute(self, schedule: Schedule) -> Results:
        batch, levels, k = self.shape
        positions = self._positions(schedule)

        def fields(let: Let, b: Expr, slot: Expr) -> Fields:
            level = let(slot // k)
            return self.fields(b, level, let(positions[b, level, slot % k]))

        return schedule(Tabulate((batch, levels * k), fields))

    def _positions(self, schedule: Schedule) -> te.Tensor:
        """One pass with a bounded heap, whose root is the worst of the best k so far, and then a heapsort."""
        batch, levels, k = self.shape
        with ir.Program("level_topk") as program:
            positions = program.array("best_positions", self.shape, "int32")
            keys = program.array("best_keys", self.shape, self.key_type)
            for task in schedule.each(batch * levels):
                b, level = ir.let(task // levels), ir.let(task % levels)
                size = ir.let(k)
                heap = _Heap(keys, positions, b, level)
                for slot in ir.loop(size):
                    heap.put(slot, last_key(self.key_type), -1)
                with ir.when(size > 0):
                    worst = ir.variable(last_key(self.key_type))
                    for position in ir.loop(self.length(level)):
                        key = ir.let(self.key(b, level, position))
                        with ir.when(key < worst.value):
                            heap.replace_root(size, key, position)
                            worst.value = keys[b, level, 0]
                for done in ir.loop(size):
                    last = ir.let(size - 1 - done)
                    root = heap[0]
                    heap.replace_root(last, *heap[last])
                    heap.put(last, *root)
        return positions.tensor


class _Heap:
    """Pairs of a key and a position, in which no parent `precedes` its child."""

    def __init__(self, keys: ir.Array, positions: ir.Array, *row: Expr) -> None:
        self._keys = keys
        self._positions = positions
        self._row = row

    def __getitem__(self, slot: Expr) -> tuple[Expr, Expr]:
        return ir.let(self._keys[*self._row, slot]), ir.let(self._positions[*self._row, slot])

    def put(self, slot: Expr, key: Expr, position: Expr) -> None:
        self._keys[*self._row, slot] = key
        self._positions[*self._row, slot] = position

    def replace_root(self, size: Expr, key: Expr, position: Expr) -> None:
        hole = ir.variable(0)
        is_sinking = ir.variable(True)
        with ir.repeat(is_sinking.value, hole.value < size // 2):
            left = ir.let(2 * hole.value + 1)
            child = ir.let(left + cast(precedes(*self[left], *self[tirx.min(left + 1, size - 1)]), "int32"))
            is_sinking.value = precedes(key, position, *self[child])
            with ir.when(is_sinking.value):
                self.put(hole.value, *self[child])
                hole.value = child
        self.put(hole.value, key, position)
