"""Integral images."""

import math

import numpy as np

from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..kinds import Array, DType
from ..registry import operator

_FLOAT_SUMS = ("float64", "float32")
_LARGEST = {dtype: max(np.iinfo(dtype).max, -np.iinfo(dtype).min) for dtype in checks.INTEGERS} | {"bool": 1}
_SAFE_PIXELS = {dtype: [(2**31 - 1) // most**power for power in (1, 2)] for dtype, most in _LARGEST.items()}
"""How many values of a type, and how many squares, can be added up in an int32."""


@operator
def integral_image(x: Array, *, squared: bool = False, tilted: bool = False, dtype: DType | None = None) -> Array:
    """The summed-area table of each image, as in OpenCV: entry [Y, X] is `x[..., :Y, :X].sum()`.

    Args:
        x: [..., H, W], of any float or integer type, or bool. The last two axes are summed, so the channels of a colour
            image have to come first.
        squared: Whether to sum the squares.
        tilted: Whether to sum over the triangle whose tip is the pixel [Y - 1, X - 1] and which widens upwards.
        dtype: The type of the table. Sums that do not fit an integer type wrap. By default, integers give int32 if no
            image of this shape and type can overflow it, and otherwise int64; floats give float64.

    Returns:
        [..., H + 1, W + 1]
    """
    place = place_of(x, "x")
    x, x_dtype = checks.tensor(place, "x", x, checks.ORDERED)
    shape = x.shape
    if len(shape) < 2:
        raise ValueError(f"x: expected shape [..., H, W], got {list(shape)}")
    height, width, squared = shape[-2], shape[-1], checks.flag("squared", squared)
    if dtype is not None:
        dtype = checks.choice(
            "dtype", checks.dtype_name(dtype), (*checks.INTEGERS * (x_dtype in _SAFE_PIXELS), *_FLOAT_SUMS)
        )
    elif safe := _SAFE_PIXELS.get(x_dtype):
        dtype = "int64" if checks.is_symbol(pixels := height * width) or pixels > safe[squared] else "int32"
    else:
        dtype = "float64"
    options = {"dtype": x_dtype, "sum_dtype": dtype, "squared": squared, "tilted": checks.flag("tilted", tilted)}
    if len(shape) == 3:
        return runner(place, "integral_image", options).run((x,))[0]
    (table,) = runner(place, "integral_image", options).run((place.reshape(x, (math.prod(shape[:-2]), height, width)),))
    return place.reshape(table, (*shape[:-2], height + 1, width + 1))
