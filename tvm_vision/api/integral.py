"""Integral images."""

import math
from typing import Any

import numpy as np

from tvm_vision.runtime.places import Array, place_of

from . import checks
from .call import call
from .replay import replayed

_INPUT_TYPES = (*checks.NUMBERS, "bool")
_FLOAT_SUMS = ("float64", "float32")
_LARGEST = {dtype: max(np.iinfo(dtype).max, -np.iinfo(dtype).min) for dtype in checks.INTEGERS} | {"bool": 1}


@replayed
def integral_image(x: Array, *, squared: bool = False, tilted: bool = False, dtype: Any = None) -> Array:
    """The table [..., H + 1, W + 1] of `x` [..., H, W] whose entry [Y, X] is `x[..., :Y, :X].sum()`, as in OpenCV.

    With `squared` it sums the squares. With `tilted` it sums over the triangle whose tip is the pixel [Y - 1, X - 1]
    and which widens upwards. Integers give int32 if no picture of this shape and type can overflow it, and otherwise
    int64; floats give float64. Sums that do not fit an integer `dtype` wrap.
    """
    place = place_of(x, "x")
    x, x_dtype = checks.tensor(place, "x", x, _INPUT_TYPES)
    shape = x.shape
    if len(shape) < 2:
        raise ValueError(f"x: expected shape [..., H, W], got {list(shape)}")
    height, width = shape[-2], shape[-1]
    if dtype is not None:
        dtype = checks.dtype_choice("dtype", dtype, (*checks.INTEGERS * (x_dtype in _LARGEST), *_FLOAT_SUMS))
    elif x_dtype in _LARGEST:
        safe_pixels = (2**31 - 1) // _LARGEST[x_dtype] ** (2 if squared else 1)
        dtype = "int64" if checks.is_symbol(height * width) or height * width > safe_pixels else "int32"
    else:
        dtype = "float64"
    if len(shape) != 3:
        x = place.reshape(x, (math.prod(shape[:-2]), height, width))
    (table,) = call(
        place, "integral_image", x, dtype=x_dtype, sum_dtype=dtype, squared=bool(squared), tilted=bool(tilted)
    )
    return table if len(shape) == 3 else place.reshape(table, (*shape[:-2], height + 1, width + 1))
