"""ONNX's Resize, one axis at a time, with onnxruntime's rounding.

TVM's derives the scale from the rounded output size, which samples other pixels, and takes no symbolic `sizes`.
"""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, te, tirx

from tvm_vision.api.graph import GraphArray
from tvm_vision.language.expr import Expr, cast, clamp, select

from .attributes import Attributes
from .calls import OPAQUE
from .dynamic import are_equal
from .folding import simplified
from .place import RelaxPlace

_LARGEST_EXACT_DENOMINATOR = 16
"""Such a scale times any real image's size is exact in float32, so integer arithmetic gives the same size."""


class _Method(NamedTuple):
    mode: str
    transformation: str
    rounding: str
    cubic_a: float
    exclude_outside: bool


def resize(
    place: RelaxPlace, attrs: Attributes, x: GraphArray, roi: Any = None, scales: Any = None, sizes: Any = None
) -> relax.Expr:
    method = _Method(
        attrs.get("mode", b"nearest").decode(),
        attrs.get("coordinate_transformation_mode", b"half_pixel").decode(),
        attrs.get("nearest_mode", b"round_prefer_floor").decode(),
        attrs.get("cubic_coeff_a", -0.75),
        bool(attrs.get("exclude_outside")),
    )
    if method.transformation == "tf_crop_and_resize":
        raise ValueError("tf_crop_and_resize is not supported")
    if method.mode != "nearest" and "float" not in x.dtype:
        raise ValueError(f"{method.mode} interpolation of {x.dtype} is not supported")
    attrs.get("extrapolation_value")  # Only a crop reads outside the input.
    axes = [axis % len(x.shape) for axis in attrs.get("axes", range(len(x.shape)))]
    result = x.value
    for axis, given in zip(axes, sizes or scales, strict=True):
        size, scale = (given, None) if sizes else (_scaled(x.shape[axis], given), given)
        if scale != 1 and not (sizes and are_equal(size, x.shape[axis])):
            result = _resize_axis(place, method, result, axis, size, scale)
    return result


def _scaled(size: Expr, scale: float) -> Expr:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if (ratio := Fraction(scale)).denominator <= _LARGEST_EXACT_DENOMINATOR:
        return simplified(size * ratio.numerator // ratio.denominator)
    return cast(cast(size, "float32") * cast(scale, "float32"), "int64")


def _resize_axis(
    place: RelaxPlace, method: _Method, x: relax.Expr, axis: int, size: Expr, scale: float | None
) -> relax.Expr:
    length, size = cast(x.ty.shape.values[axis], "int64"), cast(size, "int64")

    def source_positions(length: Expr, size: Expr) -> te.Tensor:
        factor = _quotient(size, length) if scale is None else cast(scale, "float32")

        def position(i: Expr) -> Expr:
            exact = _source_position(method.transformation, cast(i, "float32"), factor, length, size)
            return _rounded(method.rounding, exact, factor) if method.mode == "nearest" else exact

        return te.compute([size], position, "positions")

    def resized(data: te.Tensor, positions: te.Tensor) -> te.Tensor:
        def element(*at: Expr) -> Expr:
            def pixel(index: Expr) -> Expr:
                return data(*at[:axis], clamp(cast(index, "int64"), 0, data.shape[axis] - 1), *at[axis + 1 :])

            position = positions(at[axis])
            if method.mode == "nearest":
                return pixel(position)
            terms = [pixel(i) * cast(weight, data.dtype) for i, weight in _taps(method, position, data.shape[axis])]
            return sum(terms[1:], terms[0])

        return te.compute([*data.shape[:axis], *positions.shape, *data.shape[axis + 1 :]], element, "resized")

    # Fused into an index, a quotient of floats would fail TVM's analysis of bounds.
    positions = place.builder.emit_te(source_positions, length, size, primfunc_attrs={"op_pattern": OPAQUE})
    return place.builder.emit_te(resized, x, positions)


def _quotient(a: Expr, b: Expr) -> Expr:
    """Rounded to float32 once. TVM multiplies by the reciprocal of a constant, and CUDA's fast math approximates."""
    return cast(cast(a, "float64") / cast(b, "float64"), "float32")


def _source_position(transformation: str, i: Expr, scale: Expr, length: Expr, size: Expr) -> Expr:
    """Where pixel `i` of `size` lies among the input's `length` pixels."""
    half_pixel = _quotient(i + 0.5, scale) - 0.5
    match transformation:
        case "asymmetric":
            return _quotient(i, scale)
        case "half_pixel":
            return half_pixel
        case "pytorch_half_pixel":
            return select(size > 1, half_pixel, 0.0)
        case "tf_half_pixel_for_nn":
            return _quotient(i + 0.5, scale)
        case "align_corners":
            return _quotient(i * cast(length - 1, "float32"), tirx.max(size - 1, 1))
        case "half_pixel_symmetric":
            width = cast(length, "float32")
            return width * 0.5 * (1.0 - _quotient(size, scale * width)) + half_pixel
    raise ValueError(f"the coordinate_transformation_mode {transformation} is not supported")


def _rounded(rounding: str, position: Expr, scale: Expr) -> Expr:
    match rounding:
        case "floor":
            return tirx.floor(position)
        case "ceil":
            return tirx.ceil(position)
        case "round_prefer_floor":
            return tirx.ceil(position - 0.5)
        case "round_prefer_ceil":
            return tirx.floor(position + 0.5)
        case "simple":  # onnxruntime's name for the rule before opset 11.
            return select(scale < 1, tirx.ceil(position), tirx.floor(position))
    raise ValueError(f"the nearest_mode {rounding} is not supported")


def _taps(method: _Method, position: Expr, length: Expr) -> list[tuple[Expr, Expr]]:
    """The pixels around a position, with their weights."""
    left = tirx.floor(position)
    t, a = position - left, method.cubic_a
    if method.mode == "linear":
        return [(left, 1.0 - t), (left + 1.0, t)]
    # Keys' cubic convolution kernel, at distances from 1 to 2 and from 0 to 1.
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (1.0 + t, 2.0 - t)]
    near = [((a + 2) * d - (a + 3)) * d * d + 1.0 for d in (t, 1.0 - t)]
    taps = [(left + float(step), weight) for step, weight in enumerate((far[0], *near, far[1]), -1)]
    if not method.exclude_outside:
        return taps
    taps = [(i, select(tirx.all(i >= 0, i < cast(length, "float32")), weight, 0.0)) for i, weight in taps]
    total = sum(weight for _, weight in taps)
    return [(i, weight / total) for i, weight in taps]
