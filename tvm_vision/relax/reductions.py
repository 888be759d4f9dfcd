"""ONNX's reductions. TVM leaves the result of an empty one unwritten, and its maximum of -inf is a finite number."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from tvm_vision.api.graph import GraphArray
from tvm_vision.language.expr import cast

from .attributes import Attributes
from .dynamic import constants, never_empty
from .place import RelaxPlace

Reduce = Callable[..., relax.Expr]
"""One of Relax's reductions, its operand and its neutral element, to the result with its reduced axes kept."""


def _extreme(reduce: Reduce, x: relax.Expr, *, largest: bool) -> relax.Expr:
    dtype, extreme = str(x.ty.dtype), op.max if largest else op.min
    if dtype == "bool":
        return op.astype(reduce(extreme, op.astype(x, "int32"), int(not largest)), dtype)
    if "int" in dtype:
        return reduce(extreme, x, np.iinfo(dtype).min if largest else np.iinfo(dtype).max)
    neutral = -math.inf if largest else math.inf
    is_other = op.astype(op.not_equal(x, relax.const(neutral, dtype)), "int32")
    has_other = op.astype(reduce(op.max, is_other, 0), "bool")
    return op.where(has_other, reduce(extreme, x, neutral), relax.const(neutral, dtype))


def _log_sum_exp(reduce: Reduce, x: relax.Expr) -> relax.Expr:
    largest = reduce(op.max, x, -math.inf)
    shift = op.where(op.isfinite(largest), largest, relax.const(0, str(x.ty.dtype)))
    return op.log(reduce(op.sum, op.exp(x - shift), 0)) + shift


def _mean(total: te.Tensor, count: Any) -> te.Tensor:
    """As in onnxruntime, that of nothing is 0."""
    return te.compute(total.shape, lambda *at: tirx.div(total(*at), cast(tirx.max(count, 1), str(total.dtype))), "mean")


_FORMULAS: dict[str, Callable[[Reduce, relax.Expr], relax.Expr]] = {
    "ReduceL1": lambda reduce, x: reduce(op.sum, op.abs(x), 0),
    "ReduceL2": lambda reduce, x: op.sqrt(reduce(op.sum, x * x, 0)),
    "ReduceLogSum": lambda reduce, x: op.log(reduce(op.sum, x, 0)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": functools.partial(_extreme, largest=True),
    "ReduceMean": lambda reduce, x: reduce(op.sum, x, 0),  # `_convert` divides it.
    "ReduceMin": functools.partial(_extreme, largest=False),
    "ReduceProd": lambda reduce, x: reduce(op.prod, x, 1),
    "ReduceSum": lambda reduce, x: reduce(op.sum, x, 0),
    "ReduceSumSquare": lambda reduce, x: reduce(op.sum, x * x, 0),
}


def _convert(name: str, place: RelaxPlace, attrs: Attributes, x: GraphArray, given: Any = None) -> relax.Expr:
    every_axis = [] if attrs.get("noop_with_empty_axes") else range(len(x.shape))
    axes = list(constants(given or every_axis, "axes"))

    def reduce(reduction: Callable[..., relax.Expr], operand: relax.Expr, neutral: Any) -> relax.Expr:
        terms = never_empty(place, place.array(operand), axes, neutral)
        return place.array(reduction(terms, axes, keepdims=True)).value if axes else terms

    result = _FORMULAS[name](reduce, x.value)
    if name == "ReduceMean":
        count = cast(math.prod(x.shape[axis] for axis in axes), "int64")
        result = place.builder.emit_te(_mean, place.array(result).value, count)
    return result if attrs.get("keepdims", 1) or not axes else op.squeeze(result, axes)


CONVERTERS: dict[str, Callable[..., relax.Expr]] = {name: functools.partial(_convert, name) for name in _FORMULAS}
SIZE_INPUTS = dict.fromkeys(_FORMULAS, (1,))
