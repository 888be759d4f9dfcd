"""argsort, sort and topk."""

from typing import Any

import numpy as np

from tvm_vision.results import Sorted

from ..registry import register


@register
def argsort(
    x: np.ndarray, axis: int = -1, *, descending: bool = False, index_dtype: str = "int64", dim: int | None = None
) -> np.ndarray:
    axis = axis if dim is None else dim
    x = x.astype("float32") if x.dtype.name == "bfloat16" else x
    if not descending:
        return np.argsort(x, axis, kind="stable").astype(index_dtype)
    # Reversing before and after puts equal values back in their first order.
    backwards = np.argsort(np.flip(x, axis), axis, kind="stable")
    return (x.shape[axis] - 1 - np.flip(backwards, axis)).astype(index_dtype)


@register
def sort(x: np.ndarray, axis: int = -1, *, dim: int | None = None, **options: Any) -> Sorted:
    axis = axis if dim is None else dim
    indices = argsort(x, axis, **options)
    return Sorted(np.take_along_axis(x, indices, axis), indices)


@register
def topk(
    x: np.ndarray, k: int, axis: int = -1, *, largest: bool = True, dim: int | None = None, **options: Any
) -> Sorted:
    axis = axis if dim is None else dim
    return Sorted(*(part.take(np.arange(k), axis) for part in sort(x, axis, descending=largest, **options)))
