"""argsort, sort and topk."""

import math
from typing import Any

from tvm_vision.runtime.places import Array, place_of

from . import checks
from .call import call
from .replay import replayed


@replayed
def argsort(x: Array, axis: int = -1, *, descending: bool = False, index_dtype: str = "int64") -> Array:
    """The indices that sort `x` along an axis.

    The sort is stable: equal values keep the lower index first, when descending too. NaN sorts above +inf, and -0
    equals +0. `x` has any rank, and any float or integer type. `index_dtype` is "int64" or "int32".
    """
    return _sort("argsort", x, axis, None, descending, index_dtype)[0]


@replayed
def sort(x: Array, axis: int = -1, *, descending: bool = False, index_dtype: str = "int64") -> tuple[Array, Array]:
    """The sorted values of `x` and their indices, in the order of `argsort`."""
    values, indices = _sort("sort", x, axis, None, descending, index_dtype)
    return values, indices


@replayed
def topk(x: Array, k: int, axis: int = -1, *, largest: bool = True, index_dtype: str = "int64") -> tuple[Array, Array]:
    """The `k` largest or smallest values along an axis and their indices: the first `k` that `sort` would give."""
    values, indices = _sort("topk", x, axis, checks.integer("k", k), largest, index_dtype)
    return values, indices


def _sort(operator: str, x: Array, axis: int, k: int | None, descending: bool, index_dtype: Any) -> list[Array]:
    place = place_of(x, "x")
    x, dtype = checks.tensor(place, "x", x, checks.NUMBERS)
    shape, index_dtype = x.shape, checks.dtype_choice("index_dtype", index_dtype)
    rank = len(shape)
    if not rank:
        raise ValueError("x: expected at least one axis, got a scalar")
    axis = checks.integer("axis", axis, -rank, rank - 1) % rank
    if type(k) is int and type(shape[axis]) is int and k > shape[axis]:
        raise ValueError(f"k: expected at most {shape[axis]}, the length of axis {axis}, got {k}")
    scalars = (bool(descending),) if k is None else (k, bool(descending))
    if rank <= 2 and axis == rank - 1:
        return call(place, operator, x, *scalars, dtype=dtype, index_dtype=index_dtype, rank=rank)

    before, length, after = tuple(shape[:axis]), shape[axis], tuple(shape[axis + 1 :])
    flat = (math.prod(before), length, math.prod(after)) if after else (math.prod(before), length)
    results = call(
        place, operator, place.reshape(x, flat), *scalars, dtype=dtype, index_dtype=index_dtype, rank=len(flat)
    )
    return [place.reshape(result, (*before, result.shape[1], *after)) for result in results]
