"""Integral images."""

import math
from collections.abc import Sequence
from typing import Any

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
def integral_image(
    x: Array,
    *,
    squared: bool = False,
    tilted: bool = False,
    dtype: DType | None = None,
    channels_last: bool | None = None,
) -> Array:
    """The summed-area table of each image, as in OpenCV: entry [Y, X] is `x[..., :Y, :X].sum()`.

    Args:
        x: [..., H, W], of any float or integer type, or bool.
        squared: Whether to sum the squares.
        tilted: Whether to sum over the triangle whose tip is the pixel [Y - 1, X - 1] and which widens upwards.
        dtype: The type of the table. Sums that do not fit an integer type wrap. By default, integers give int32 if no
            image of this shape and type can overflow it, and otherwise int64; floats give float64.
        channels_last: Whether `x` is [..., H, W, C], with each channel summed by itself as in OpenCV. It has to be
            given where the last of three or more axes has size 3 or 4, which could be a width or channels.

    Returns:
        [..., H + 1, W + 1], or with `channels_last` [..., H + 1, W + 1, C].
    """
    place = place_of(x, "x")
    x, x_dtype = checks.tensor(place, "x", x, checks.ORDERED)
    shape = x.shape
    squared = checks.flag("squared", squared)
    channels_last = _has_channels_last(shape, channels_last)
    if len(shape) < (axes := 2 + channels_last):
        raise ValueError(f"x: expected shape [..., H, W{', C' * channels_last}], got {list(shape)}")
    height, width = shape[-axes], shape[1 - axes]
    if dtype is not None:
        dtype = checks.choice(
            "dtype", checks.dtype_name(dtype), (*checks.INTEGERS * (x_dtype in _SAFE_PIXELS), *_FLOAT_SUMS)
        )
    elif safe := _SAFE_PIXELS.get(x_dtype):
        dtype = "int64" if checks.is_symbol(pixels := height * width) or pixels > safe[squared] else "int32"
    else:
        dtype = "float64"
    options = {"dtype": x_dtype, "sum_dtype": dtype, "squared": squared, "tilted": checks.flag("tilted", tilted)}
    if channels_last:
        options["channels_last"] = True
    run = runner(place, "integral_image", options).run
    if len(shape) == axes + 1:
        return run((x,))[0]
    (table,) = run((place.reshape(x, (math.prod(shape[:-axes]), *shape[-axes:])),))
    return place.reshape(table, (*shape[:-axes], *table.shape[1:]))


def _has_channels_last(shape: Sequence[Any], given: Any) -> bool:
    if given is not None:
        return checks.flag("channels_last", given)
    if len(shape) >= 3 and not checks.is_symbol(shape[-1]) and shape[-1] in (3, 4):
        raise ValueError(
            f"channels_last: expected True if x of shape {list(shape)} is [..., H, W, C], or False if it is [..., H, W]"
        )
    return False
