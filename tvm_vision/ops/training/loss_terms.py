"""Loss functions of one prediction. Each gives its value and its slope, and both are NaN if the prediction is."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, dtype_of, select

RCNN_BETA = 1 / 9
"""Where the smooth L1 losses of torchvision's R-CNNs turn from quadratic to linear."""
_FOCAL_ALPHA = 0.25


class Term(NamedTuple):
    value: Expr
    slope: Expr
    """The derivative with respect to the prediction."""

    def times(self, weight: Expr) -> "Term":
        """With a weight of 0, the prediction does not matter, and need not be finite."""
        return Term(*(ir.let(select(weight > 0, part * weight, 0)) for part in self))


def binary_cross_entropy(logit: Expr, is_true: Expr) -> Term:
    against = ir.let(select(is_true, -logit, logit))
    slope = ir.let(tirx.sigmoid(against))
    return Term(_softplus(against), select(is_true, -slope, slope))


def focal_loss(logit: Expr, is_true: Expr) -> Term:
    """RetinaNet's: the cross-entropy times alpha or 1 - alpha, and times the square of the probability's error."""
    entropy, slope = binary_cross_entropy(logit, is_true)
    error = ir.let(tirx.abs(slope))
    focus = ir.let(select(is_true, cast(_FOCAL_ALPHA, dtype_of(logit)), 1 - _FOCAL_ALPHA) * error * error)
    growth = ir.let(focus * (error + (1 - error) * 2 * entropy))
    return Term(focus * entropy, select(is_true, -growth, growth))


def smooth_l1(predicted: Sequence[Expr], expected: Sequence[Expr], beta: Expr, weight: Expr) -> tuple[Expr, Expr]:
    """A box's weighted loss, and the slope for each of its deltas. With a `beta` of 0, it is the L1 loss."""
    dtype = dtype_of(weight)
    beta = cast(beta, dtype)
    terms = []
    for own, wanted in zip(predicted, expected, strict=True):
        error = ir.let(cast(own, dtype) - wanted)
        is_near = tirx.abs(error) < beta
        slope = ir.let(select(is_near, error / beta, select(error > 0, 1, select(error < 0, -1, error))))
        terms.append(Term(select(is_near, slope * error * 0.5, tirx.abs(error) - beta * 0.5), slope).times(weight))
    return sum(term.value for term in terms), tuple(term.slope for term in terms)


def _softplus(x: Expr) -> Expr:
    return ir.let(select(x > 0, x, 0) + tirx.log1p(tirx.exp(-tirx.abs(x))))
