"""The best decision stump of each feature, for one round of AdaBoost.

A split at rank i puts the first i sorted samples on the left. Its edge, in boosting's sense, is the weight that
"predict 1 on the left" classifies correctly minus the weight that it misclassifies. The best split has the largest
absolute edge, and the sign is the polarity. Weights are rounded to integer units, so sums are exact in any order and
every target picks the same split.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, as_expr, cast, select

_TOTAL_UNITS = 1 << 60
FIELDS = {"threshold": "float64", "polarity": "int32", "error": "float64"}


class Totals(NamedTuple):
    """Reductions over all samples."""

    max_weight: Expr
    """The greatest weight."""
    units: Expr
    """The sum of `abs(signed_weight)`."""
    signed: Expr
    """The sum of `signed_weight`."""


@attrs.frozen(eq=False)
class BestSplits(Request[Results]):
    """The `FIELDS` of each feature's split with the greatest `abs(edge)`, and of those the lowest rank.

    The edge is `-Totals.signed` at rank 0. Each sample that moves to the left adds its increment, which is twice
    its `signed_weight`. A split is allowed at rank 0, and wherever `separates(feature, rank)`.
    """

    order: te.Tensor
    separates: Callable[[Expr, Expr], Expr]
    threshold: Callable[[Expr, Expr, Expr], Expr]
    """`threshold(feature, rank, polarity)` is what to report for a split."""
    labels: te.Tensor
    weights: te.Tensor

    def sample(self, feature: Expr, rank: Expr) -> Expr:
        return _sample(self.order, feature, rank)

    def weight(self, sample: Expr) -> Expr:
        return _as_float64(self.weights[sample])

    def signed_weight(self, sample: Expr, max_weight: Expr) -> Expr:
        """int64: the weight in units, negated for label 0."""
        fraction = self.weight(sample) / max_weight
        units = cast(select(tirx.all(fraction > 0, fraction <= 1), fraction, 0) * self._units_per_max_weight, "int64")
        return select(_as_float64(self.labels[sample]) != 0, units, -units)

    def totals(
        self,
        increments: ir.Array | None = None,
        loop: Callable[[Expr], Iterator[Expr]] = ir.loop,
        reduce: Callable[[Expr, Callable[[Expr, Expr], Expr]], Expr] = lambda value, combine: value,
    ) -> Totals:
        """Reduces over the samples, and writes each one's increment to `increments`.

        To run it on several threads, pass a `loop` over one thread's samples, and a `reduce` across the threads.
        """
        samples = self.order.shape[1]
        thread_max = ir.variable(0, "float64")
        units = ir.variable(0, "int64")
        signed = ir.variable(0, "int64")
        for sample in loop(samples):
            thread_max.value = tirx.max(thread_max.value, self.weight(sample))
        max_weight = reduce(thread_max.value, tirx.max)
        for sample in loop(samples):
            signed_weight = ir.let(self.signed_weight(sample, max_weight))
            if increments is not None:
                increments[sample] = 2 * signed_weight
            units.value += magnitude(signed_weight)
            signed.value += signed_weight
        return Totals(max_weight, reduce(units.value, operator.add), reduce(signed.value, operator.add))

    def compute(self, schedule: Schedule) -> Results:
        features, samples = self.order.shape
        with ir.Program("best_splits") as program:
            results = {name: program.array(name, (features,), dtype) for name, dtype in FIELDS.items()}
            for feature in schedule.each(features):
                totals = self.totals()
                edge = ir.variable(-totals.signed)
                best, best_rank = ir.variable(-totals.signed), ir.variable(0)
                for rank in ir.loop(1, samples):
                    edge.value += 2 * self.signed_weight(ir.let(self.sample(feature, rank - 1)), totals.max_weight)
                    with ir.when(magnitude(edge.value) > magnitude(best.value), self.separates(feature, rank)):
                        best_rank.value, best.value = rank, edge.value
                for name, value in self.describe(feature, best_rank.value, best.value, totals).items():
                    results[name][feature] = value
        return {name: array.tensor for name, array in results.items()}

    def describe(self, feature: Expr, rank: Expr, edge: Expr, totals: Totals) -> dict[str, Expr]:
        """The `FIELDS` of a split."""
        polarity = select(edge < 0, cast(-1, "int32"), 1)
        wrong = (totals.units - magnitude(edge)) >> 1
        return {
            "threshold": tirx.if_then_else(
                self.order.shape[1] > 0, self.threshold(feature, rank, polarity), cast(0, "float64")
            ),
            "polarity": polarity,
            "error": cast(wrong, "float64") / self._units_per_max_weight * totals.max_weight,
        }

    @property
    def _units_per_max_weight(self) -> Expr:
        return cast(cast(_TOTAL_UNITS, "int64") // cast(tirx.max(self.order.shape[1], 1), "int64"), "float64")


def magnitude(edge: Expr) -> Expr:
    return tirx.max(edge, -edge)


def is_better(gain: Expr, rank: Expr, best_rank: Expr) -> Expr:
    """Whether a split beats the best so far, where `gain` is its `abs(edge)` less the best one's."""
    return tirx.any(gain > 0, tirx.all(gain == 0, rank < best_rank))


def _sample(order: te.Tensor, feature: Expr, rank: Expr) -> Expr:
    """The sample at a rank, clamped so that a bad `order` cannot read out of bounds."""
    return cast(tirx.min(cast(order[feature, rank], "uint32"), cast(order.shape[1] - 1, "uint32")), "int32")


def _as_float64(value: Expr) -> Expr:
    is_half = str(as_expr(value).ty).endswith("float16")
    return cast(cast(value, "float32") if is_half else value, "float64")


@register
def best_stumps(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "int32",
    order_dtype: str = "int64",
    label_dtype: str = "uint8",
    weight_dtype: str = "float64",
) -> Results:
    values = inputs.tensor("values", ["features", "samples"], dtype)
    order = inputs.tensor("order", values.shape, order_dtype)

    def neighbors(feature: Expr, rank: Expr) -> list[Expr]:
        return [_as_float64(values[feature, _sample(order, feature, i)]) for i in (tirx.max(rank - 1, 0), rank)]

    def separates(feature: Expr, rank: Expr) -> Expr:
        below, above = neighbors(feature, rank)
        return below < above

    def threshold(feature: Expr, rank: Expr, polarity: Expr) -> Expr:
        below, above = neighbors(feature, rank)
        middle = below * 0.5 + above * 0.5
        # Two float64 values may have none between them. A stump compares strictly, so one of the two will do.
        between = select(tirx.all(below < middle, middle < above), middle, select(polarity > 0, above, below))
        return select(rank > 0, between, above - tirx.max(magnitude(above), 1))

    return schedule(BestSplits(order, separates, threshold, *_declare(inputs, label_dtype, weight_dtype)))


@register
def pack_ranks(inputs: Inputs, schedule: Schedule, *, rank_dtype: str = "int16") -> Results:
    """For each rank, twice its sample's index, plus 1 if its value is above the one before.

    That is all that `ranked_stumps` needs, so training does not have to keep the values.
    """
    values = inputs.tensor("values", ["features", "samples"], "float32")
    order = inputs.tensor("order", values.shape, "int32")

    def packed(feature: Expr, rank: Expr) -> Expr:
        before = _sample(order, feature, tirx.max(rank - 1, 0))
        sample = _sample(order, feature, rank)
        return cast(2 * sample + cast(values[feature, before] < values[feature, sample], "int32"), rank_dtype)

    return {"ranks": te.compute(values.shape, packed, "ranks")}


@register
def ranked_stumps(inputs: Inputs, schedule: Schedule, *, rank_dtype: str = "int16") -> Results:
    """`best_stumps` from the result of `pack_ranks`. Each threshold is a rank."""
    ranks = inputs.tensor("ranks", ["features", "samples"], rank_dtype)

    def bits(feature: Expr, rank: Expr) -> Expr:
        return cast(cast(ranks[feature, rank], f"u{rank_dtype}"), "uint32")

    order = te.compute(ranks.shape, lambda feature, rank: bits(feature, rank) >> 1, "order")
    return schedule(
        BestSplits(
            order,
            lambda feature, rank: (bits(feature, rank) & 1) != 0,
            lambda feature, rank, polarity: cast(rank, "float64"),
            *_declare(inputs, "uint8", "float64"),
        )
    )


def _declare(inputs: Inputs, label_dtype: str, weight_dtype: str) -> tuple[te.Tensor, te.Tensor]:
    labels = inputs.tensor("labels", ["samples"], label_dtype, "constant")
    return labels, inputs.tensor("weights", ["samples"], weight_dtype, "constant")
