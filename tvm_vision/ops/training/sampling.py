"""A uniform sample of each image's positives, filled up with one of its negatives, as torchvision's sampler draws it.

Floyd's algorithm draws k of n ranks from k random numbers: step j draws a rank from 0 to n - k + j, and takes the last
of those instead if its own is taken already. A step can tell that from the draws alone, so all steps run in parallel.
A rank then becomes a box through a tree of counts. So nothing is sorted, and the boxes need no random keys.
"""

from collections.abc import Callable
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Schedule
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.language.tabulate import Fields, Tabulate

POSITIVE = 0
NEGATIVE = 1
NEITHER = 2
_FAN_OUT = 64
"""Two levels of counts leave about as many nodes at the top for the 250,000 anchors of a usual image."""

Kinds = Callable[[Expr, Expr], Expr]
"""From an image and a box to `POSITIVE`, `NEGATIVE` or `NEITHER`."""


class Sample(NamedTuple):
    indices: te.Tensor
    """int32 [B, S]: each image's positives, then its negatives, and then -1."""
    counts: te.Tensor
    """int32 [2, B]: how many positives and negatives those are."""


def sample_size(counts: te.Tensor) -> Expr:
    """The number of boxes in the samples of all images."""
    total = ir.variable(0)
    for b in ir.loop(counts.shape[1]):
        total.value += counts[POSITIVE, b] + counts[NEGATIVE, b]
    return total.value


@attrs.frozen(eq=False)
class Sampler:
    random: te.Tensor
    """int64 [B, S]: a uniform number for each slot of the sample, from a range far greater than the number of boxes."""
    most_positives: Expr

    @classmethod
    def declare(cls, inputs: Inputs, batch: Expr) -> "Sampler":
        random = inputs.tensor("random", [batch, "slots"], "int64")
        return cls(random, inputs.count("most_positives", at_most=random.shape[1]))

    def __call__(self, schedule: Schedule, boxes: Expr, kinds: Kinds) -> Sample:
        batch, slots = self.random.shape
        tree = _CountTree(schedule, batch, boxes, kinds)

        def count(let: Let, kind: Expr, b: Expr) -> Fields:
            positives, negatives = tree.total(POSITIVE, b), tree.total(NEGATIVE, b)
            taken = let(tirx.min(positives, self.most_positives))
            return {
                "sample_counts": select(kind == POSITIVE, taken, tirx.min(negatives, slots - taken)),
                "available": select(kind == POSITIVE, positives, negatives),
            }

        counts, available = schedule(Tabulate((2, batch), count)).values()

        def draw(let: Let, b: Expr, slot: Expr) -> Fields:
            step = _Step.at(counts, available, b, slot)
            choices = cast(let(step.last + 1), "uint64")
            return {"draws": cast(tirx.reinterpret("uint64", self.random[b, slot]) % choices, "int32")}

        (draws,) = schedule(Tabulate((batch, slots), draw)).values()

        def take(_: Let, b: Expr, slot: Expr) -> Fields:
            step = _Step.at(counts, available, b, slot)
            index = ir.variable(-1)
            with ir.when(step.number < counts[step.kind, b]):
                index.value = tree.find(step.kind, b, step.rank(lambda number: draws[b, step.first + number]))
            return {"sample_indices": index.value}

        (indices,) = schedule(Tabulate((batch, slots), take)).values()
        return Sample(indices, counts)


class _Step(NamedTuple):
    """The step of Floyd's algorithm that fills one slot."""

    kind: Expr
    first: Expr
    """The first slot of this kind."""
    number: Expr
    spare: Expr
    """n - k: how many boxes of this kind are left out."""

    @classmethod
    def at(cls, counts: te.Tensor, available: te.Tensor, b: Expr, slot: Expr) -> "_Step":
        kind = ir.let(select(slot < counts[POSITIVE, b], cast(POSITIVE, "int32"), NEGATIVE))
        first = ir.let(select(kind == POSITIVE, 0, counts[POSITIVE, b]))
        return cls(kind, first, ir.let(slot - first), ir.let(available[kind, b] - counts[kind, b]))

    @property
    def last(self) -> Expr:
        return self.spare + self.number

    def rank(self, draw_of: Callable[[Expr], Expr]) -> Expr:
        """A draw is taken if an earlier step drew it too, or if it is the last rank of a step whose draw was taken."""
        is_taken = ir.variable(self.spare == 0)  # With none to spare, every step ends up with its last rank.
        asked = ir.variable(select(is_taken.value, -1, self.number))
        with ir.repeat(asked.value >= 0):
            drawn = ir.let(draw_of(asked.value))
            repeats = ir.variable(0)
            for earlier in ir.loop(asked.value):
                repeats.value += cast(draw_of(earlier) == drawn, "int32")
            is_taken.value = repeats.value > 0
            asked.value = select(tirx.all(repeats.value == 0, drawn - self.spare < asked.value), drawn - self.spare, -1)
        return ir.let(select(is_taken.value, self.last, draw_of(self.number)))


class _CountTree:
    """The number of positives and of negatives in each run of `_FAN_OUT` boxes, and in each run of such runs."""

    def __init__(self, schedule: Schedule, batch: Expr, boxes: Expr, kinds: Kinds) -> None:
        self._lengths = [boxes]
        self._levels: list[Callable[[Expr, Expr, Expr], Expr]] = [lambda kind, b, i: cast(kinds(b, i) == kind, "int32")]
        for name in ("run_counts", "group_counts"):
            self._add_level(schedule, batch, name)

    def total(self, kind: Expr, b: Expr) -> Expr:
        return self._sum(kind, b, 0, self._lengths[-1])

    def find(self, kind: Expr, b: Expr, rank: Expr) -> Expr:
        """The index of the box that has `rank` others of its kind before it. No load depends on the one before."""
        rest = ir.variable(rank)
        start, stop = cast(0, "int32"), self._lengths[-1]
        for length, count_at in zip(self._lengths[::-1], self._levels[::-1], strict=True):
            node, seen, skipped = ir.variable(start), ir.variable(0), ir.variable(0)
            for i in ir.loop(start, tirx.min(stop, length)):
                seen.value += count_at(kind, b, i)
                node.value = select(seen.value <= rest.value, i + 1, node.value)
                skipped.value = select(seen.value <= rest.value, seen.value, skipped.value)
            rest.value -= skipped.value
            start, stop = node.value * _FAN_OUT, (node.value + 1) * _FAN_OUT
        return node.value

    def _add_level(self, schedule: Schedule, batch: Expr, name: str) -> None:
        below = self._lengths[-1]

        def count(_: Let, kind: Expr, b: Expr, node: Expr) -> Fields:
            return {name: self._sum(kind, b, node * _FAN_OUT, tirx.min((node + 1) * _FAN_OUT, below))}

        counts = schedule(Tabulate((2, batch, tirx.ceildiv(below, _FAN_OUT)), count))[name]
        self._lengths.append(counts.shape[2])
        self._levels.append(lambda kind, b, i: counts[kind, b, i])

    def _sum(self, kind: Expr, b: Expr, start: Expr, stop: Expr) -> Expr:
        """Over nodes of the highest level so far."""
        total = ir.variable(0)
        for i in ir.loop(start, stop):
            total.value += self._levels[-1](kind, b, i)
        return total.value
