"""Integral images."""

from typing import Any

import numpy as np

from ..registry import register


@register
def integral_image(
    x: np.ndarray, *, squared: bool = False, tilted: bool = False, dtype: Any = None, channels_last: bool | None = None
) -> np.ndarray:
    if channels_last is None and x.ndim >= 3 and x.shape[-1] in (3, 4):
        raise ValueError("channels_last: it has to be given for this shape")
    if channels_last:
        planes = np.moveaxis(x, -1, -3)
        return np.moveaxis(
            integral_image(planes, squared=squared, tilted=tilted, dtype=dtype, channels_last=False), -3, -1
        )
    height, width = x.shape[-2:]
    if dtype is None and x.dtype.kind in "biu":
        largest = 1 if x.dtype.kind == "b" else max(np.iinfo(x.dtype).max, -np.iinfo(x.dtype).min)
        dtype = "int32" if height * width * largest ** (1 + squared) < 2**31 else "int64"
    dtype = np.dtype(dtype or "float64")
    terms = x.astype("float64" if dtype.kind == "f" else "int64") ** (1 + squared)
    table = np.zeros((*x.shape[:-2], height + 1, width + 1), terms.dtype)
    if not tilted:
        table[..., 1:, 1:] = terms.cumsum(-1).cumsum(-2)
        return table.astype(dtype)
    # Each row of pixels adds a run to every triangle below it. The run grows by one at both ends for each row down.
    tips = np.arange(width + 1) - 1
    for y in range(height):
        before = np.concatenate([table[..., 0, :1], terms[..., y, :].cumsum(-1)], -1)
        reach = np.arange(height - y)[:, None]
        starts, stops = (tips - reach).clip(0, width), (tips + reach + 1).clip(0, width)
        table[..., y + 1 :, :] += before[..., stops] - before[..., starts]
    return table.astype(dtype)
