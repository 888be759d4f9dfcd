"""The ONNX nodes that become our operators: NonMaxSuppression, TopK, RoiAlign, and those of our own domain."""

import math
from collections.abc import Callable
from typing import Any

import onnx
from tvm import relax, tirx

from tvm_vision.api.graph import GraphArray, Node
from tvm_vision.api.rcnn import rois
from tvm_vision.api.sort import sorting
from tvm_vision.compiler.lower import interface
from tvm_vision.language.expr import bits_of, cast
from tvm_vision.onnx import domain
from tvm_vision.options import compute_type
from tvm_vision.runtime.signature import Parameter

from . import dynamic
from .attributes import Attributes
from .calls import constant_value
from .folding import is_symbolic, known, simplified
from .indexing import in_range
from .place import RelaxPlace
from .suppression import all_class_nms


def _non_max_suppression(place: RelaxPlace, attrs: Attributes, *inputs: GraphArray | None) -> relax.Expr:
    # With no score threshold every score passes, for which kernels take NaN.
    defaults = None, None, 0, 0.0, math.nan
    values = [
        given.value if given else default for given, default in zip((*inputs, *[None] * 3), defaults, strict=False)
    ]
    rows, count = all_class_nms(place, values, centred=bool(attrs.get("center_point_box")))
    return place.reshape(rows, [place.number(count), 3]).value


def _top_k(place: RelaxPlace, attrs: Attributes, x: GraphArray, k: list[Any]) -> relax.Expr:
    """The result is sorted whatever `sorted` says, which ONNX allows."""
    axis, (count,) = attrs.get("axis", -1), k
    is_valid = simplified(tirx.all(cast(count, "int64") >= 0, cast(count, "int64") <= x.shape[axis]))
    if not (isinstance(is_valid, int) or place.is_cuda):
        fault = f"{attrs.described}: k is negative, or past the length of its axis"
        given = place.array(dynamic.tensor_of(place, known(k)))
        count = place.number(in_range(place, given, [x.shape[axis] + 1], fault, may_be_negative=False))
    elif isinstance(is_valid, int) and not is_valid:
        raise ValueError(f"k: expected at most {x.shape[axis]}, the length of axis {axis % len(x.shape)}, got {count}")
    return relax.Tuple([result.value for result in sorting.topk(x, count, axis, largest=attrs.get("largest", 1))])


def _roi_align(
    place: RelaxPlace, attrs: Attributes, x: GraphArray, boxes: GraphArray, images: GraphArray
) -> relax.Expr:
    """TVM's shifts half-pixel boxes twice, and takes another maximum than ONNX."""
    if attrs.get("mode", b"avg") != b"avg":
        raise ValueError("only the mode avg is supported")
    fault = f"{attrs.described}: a batch index is out of range"
    images = in_range(place, images, [x.shape[0]], fault, may_be_negative=False)
    columns = [place.reshape(images, [images.shape[0], 1]), boxes]
    columns = dynamic.agree(place, [place.astype(array, compute_type(boxes.dtype)) for array in columns], but=-1)
    return rois.roi_align(
        x,
        place.array(relax.op.concat([array.value for array in columns], 1)),
        (attrs.get("output_height", 1), attrs.get("output_width", 1)),
        attrs.get("spatial_scale", 1.0),
        attrs.get("sampling_ratio", 0),
        aligned=attrs.get("coordinate_transformation_mode", b"half_pixel") == b"half_pixel",
    ).value


def domain_node(place: RelaxPlace, node: onnx.NodeProto, values: dict[str, Any]) -> list[relax.Expr]:
    """The results of a node of our own domain. `values` has its inputs by name."""
    variant, arguments = domain.read_node(node)
    arguments = [
        _argument(place, parameter, values[argument]) if isinstance(argument, str) else argument
        for parameter, argument in zip(interface(variant).arguments, arguments, strict=True)
    ]
    return [result.value for result in Node(place, variant).run(arguments)]


def _argument(place: RelaxPlace, parameter: Parameter, value: Any) -> Any:
    is_scalar = parameter.shape is None
    if is_scalar and is_symbolic(value):
        return value.item()
    array = place.array(dynamic.tensor_of(place, value) if is_symbolic(value) else value)
    if array.dtype != (expected := domain.scalar_input_type(parameter) if is_scalar else parameter.dtype):
        raise TypeError(f"{parameter.name}: expected {expected}, got {array.dtype}")
    if not is_scalar:
        return array
    return _read_scalar(place, array) if (number := constant_value(array.value)) is None else number


def _read_scalar(place: RelaxPlace, scalar: GraphArray) -> Any:
    """Synchronizes. Relax reads only integers from a tensor, so a float goes as its bits."""
    if scalar.dtype == "int64":
        return dynamic.read(place, place.reshape(scalar, [1]).value).item()
    bits = bits_of(scalar.dtype)
    halves = relax.op.memory.view(scalar.value, [bits // 16], "uint16")
    parts = place.numbers(place.astype(place.array(halves), "int64"), bits // 16)
    whole = sum(part << (16 * i) for i, part in enumerate(parts))
    return tirx.reinterpret(scalar.dtype, cast(whole, f"int{bits}"))


CONVERTERS: dict[str, Callable[..., relax.Expr]] = {
    "NonMaxSuppression": _non_max_suppression,
    "RoiAlign": _roi_align,
    "TopK": _top_k,
}
SIZE_INPUTS = {"TopK": (1,)}
