"""argsort, sort and topk."""

import math
from typing import Any

from tvm_vision.results import Sorted
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..kinds import Array, Differentiable, DType
from ..registry import operator


@operator
def argsort(
    x: Array, axis: int = -1, *, descending: bool = False, index_dtype: DType = "int64", dim: int | None = None
) -> Array:
    """The indices that sort `x` along an axis.

    The sort is stable: equal values keep the lower index first, when descending too. NaN sorts above +inf, and -0
    equals +0.

    Args:
        x: Any shape with at least one axis, and any float or integer type, or bool.
        axis: The axis to sort along. A negative one counts from the end.
        descending: Whether the largest value comes first.
        index_dtype: The type of the indices: "int64" or "int32".
        dim: Another name for `axis`.

    Returns:
        Indices into that axis, in the shape of `x`.
    """
    return _sort("argsort", x, axis, dim, None, checks.flag("descending", descending), index_dtype)[0]


@operator
def sort(
    x: Differentiable, axis: int = -1, *, descending: bool = False, index_dtype: DType = "int64", dim: int | None = None
) -> Sorted:
    """Sorts `x` along an axis, in the order of `argsort`.

    Args:
        x, axis, descending, index_dtype, dim: As in `argsort`.

    Returns:
        The values and their indices, both in the shape of `x`. In PyTorch the values are differentiable.
    """
    return Sorted(*_sort("sort", x, axis, dim, None, checks.flag("descending", descending), index_dtype))


@operator
def topk(
    x: Differentiable,
    k: int,
    axis: int = -1,
    *,
    largest: bool = True,
    index_dtype: DType = "int64",
    dim: int | None = None,
) -> Sorted:
    """The `k` largest or smallest values along an axis: the first `k` that `sort` would give.

    Args:
        k: From 0 to the length of the axis.
        largest: Whether to take the largest values, in descending order, or the smallest, in ascending order.
        x, axis, index_dtype, dim: As in `argsort`.

    Returns:
        The values and their indices, in the shape of `x` with `k` along the axis. In PyTorch the values are
        differentiable.
    """
    return Sorted(*_sort("topk", x, axis, dim, checks.integer("k", k), checks.flag("largest", largest), index_dtype))


def _sort(
    name: str, x: Array, axis: int, dim: int | None, k: int | None, descending: bool, index_dtype: Any
) -> list[Array]:
    place = place_of(x, "x")
    x, dtype = checks.tensor(place, "x", x, checks.ORDERED)
    shape = x.shape
    if not (rank := len(shape)):
        raise ValueError("x: expected at least one axis, got a scalar")
    axis = rank - 1 if dim is None and type(axis) is int and axis == -1 else _axis(axis, dim, rank)
    if type(k) is int and type(shape[axis]) is int and k > shape[axis]:
        raise ValueError(f"k: expected at most {shape[axis]}, the length of axis {axis}, got {k}")
    if type(index_dtype) is not str:
        index_dtype = checks.dtype_name(index_dtype)
    scalars = (descending,) if k is None else (k, descending)
    options = {"dtype": dtype, "index_dtype": index_dtype, "rank": rank}
    if rank <= 2 and axis == rank - 1:
        return runner(place, name, options).run((x, *scalars))

    before = tuple(shape[:axis])
    length = shape[axis]
    after = tuple(shape[axis + 1 :])
    flat = (math.prod(before), length, math.prod(after)) if after else (math.prod(before), length)
    results = runner(place, name, options | {"rank": len(flat)}).run((place.reshape(x, flat), *scalars))
    return [place.reshape(result, (*before, result.shape[1], *after)) for result in results]


def _axis(axis: int, dim: int | None, rank: int) -> int:
    if dim is not None and axis != -1:
        raise TypeError(f"dim: expected either it or axis, got dim={dim!r} and axis={axis!r}")
    return checks.integer(*(("axis", axis) if dim is None else ("dim", dim)), -rank, rank - 1) % rank
