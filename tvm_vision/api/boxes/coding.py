"""Checking the arguments of box coding: anchors and weights."""

import math
from typing import Any

import numpy as np

from tvm_vision.runtime.place import Place

from .. import checks
from ..kinds import Array


def with_the_data(place: Place, anchors: Array) -> Array:
    """Anchors may be a NumPy array whatever the library and the device of the data."""
    is_numpy = type(anchors) is np.ndarray and anchors.dtype.name in checks.NUMBERS
    return place.send(np.ascontiguousarray(anchors)) if is_numpy else anchors


def coding_weights(weights: Any) -> list[float]:
    try:
        numbers = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != 4 or not (min(numbers) > 0 and sum(numbers) < math.inf):
        raise ValueError(f"weights: expected four positive numbers, got {weights!r}")
    return numbers


def three_axes(name: str, shape: tuple[Any, ...], anchor_shape: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The shapes of an argument and of its anchors, with three axes before the last. The first axis stays the first."""
    if not shape or checks.differ(shape[-1], 4):
        raise ValueError(f"{name}: expected shape [..., 4], got {list(shape)}")
    padded = (1,) * (len(shape) - len(anchor_shape)) + anchor_shape
    fits = len(padded) == len(shape) and not checks.differ(padded[-1], 4)
    if not fits or any(checks.differ(a, 1) and checks.differ(a, b) for a, b in zip(padded, shape, strict=True)):
        raise ValueError(f"anchors: expected a shape that broadcasts to {list(shape)}, got {list(anchor_shape)}")
    shapes = [(*(*own[:-1], 1, 1)[:2], math.prod(own[2:-1]), 4) for own in (shape, padded)]
    if checks.differ(shapes[1][2], 1) and checks.differ(shapes[1][2], shapes[0][2]):
        message = f"from the third axis on, expected the sizes of {list(shape)} or all ones, got {list(padded)}"
        raise ValueError(f"anchors: {message}")
    return shapes
