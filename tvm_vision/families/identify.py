"""Finding out how a network's outputs are laid out, from their shapes and their values for one image."""

from collections.abc import Sequence

import numpy as np

from . import pair_layouts, yolo_layouts
from .layout import Claims, Layout

Shape = Sequence[int]

_RAW_HEAD_RANK = 5


def identify(outputs: Sequence[np.ndarray], input_wh: Sequence[int], claims: Claims) -> Layout:
    """The one layout that fits. A `ValueError` says what would settle it.

    Without a claimed family, the outputs have to be those for a blank image.
    """
    candidates = by_shape([output.shape for output in outputs], input_wh, claims)
    values = [np.nan_to_num(output[0].astype("float32")) for output in outputs[:2]]
    if candidates[0].export == "separate":
        if not pair_layouts.may_be_fractions(values[0]):
            raise ValueError("read as rt-detr, its boxes are not fractions of the image; give it a size of 1 x 1")
        return candidates[0]
    if pair_layouts.is_pair([output.shape for output in outputs]):
        return pair_layouts.choose(candidates, values, claims)
    return yolo_layouts.choose(candidates, values[0], claims)


def by_shape(shapes: Sequence[Shape], input_wh: Sequence[int], claims: Claims) -> list[Layout]:
    """The layouts that the shapes allow, or a `ValueError`. Raw heads, which some exports also give, are ignored."""
    shapes = [shapes[0], *(shape for shape in shapes[1:] if len(shape) != _RAW_HEAD_RANK)]
    if claims.family == "rt-detr" and [len(shape) for shape in shapes] == [3, 2, 2]:
        return [Layout("rt-detr", export="separate")]
    if pair_layouts.is_pair(shapes) or claims.family in ("detr", "boxes-scores"):
        return pair_layouts.by_shape(shapes, claims)
    return yolo_layouts.by_shape(shapes, input_wh, claims)
