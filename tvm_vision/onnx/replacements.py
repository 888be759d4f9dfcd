"""Which of our operators takes the place of a node, and with what arguments.

A standard node that is malformed, or has attributes that we do not implement, is left to onnxruntime.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.signature import Signature, evaluate

from .graphs import Site, Types

OUR_DOMAIN = "tvm_vision"
"""`domain.DOMAIN`. That module imports TVM, which a model without our nodes does not need once it is cached."""
STANDARD_DOMAINS = ("", "ai.onnx")
_FLOATS = {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.FLOAT16: "float16"}
_MOST_AXES = 6
_MOST_SAMPLES = 1024


class Replacement(NamedTuple):
    passes: tuple[Variant, ...]
    """One variant, or two if the host needs a count from the first to allocate the results of the second."""
    arguments: Sequence[str | np.generic]
    """Those of the first pass: the name of a value in the graph, or a constant scalar."""
    result_types: Sequence[onnx.TypeProto] = ()
    """Where ONNX's shape inference has not given them."""


def is_ours(node: onnx.NodeProto) -> bool:
    return node.domain == OUR_DOMAIN


def standard_operators(is_gpu_only: bool, replace_roi_align: bool) -> set[str]:
    """Those to replace. On the CPU, onnxruntime's TopK is faster than ours for many short rows.

    RoiAlign has to be asked for. Its sums round differently, and TF32 layers after it turn that into other detections.
    """
    on_gpu = {"TopK", "RoiAlign"} if replace_roi_align else {"TopK"}
    return {"NonMaxSuppression", *(on_gpu if is_gpu_only else ())}


def is_candidate(node: onnx.NodeProto, standard: Collection[str]) -> bool:
    return is_ours(node) or (node.domain in STANDARD_DOMAINS and node.op_type in standard)


def needs_types(node: onnx.NodeProto) -> bool:
    """Of a candidate: whether its variant depends on the element type or the rank of an input."""
    return not is_ours(node) and node.op_type != "NonMaxSuppression"


def replacement_for(site: Site, opset: int) -> Replacement | None:
    """For a candidate. `opset` is the model's version of the standard domain."""
    if is_ours(site.node):
        return _our_node(site)
    return _STANDARD[site.node.op_type](site, opset)


def _our_node(site: Site) -> Replacement:
    from tvm_vision.compiler.lower import interface

    from . import domain

    node = site.node
    try:
        variant, arguments = domain.read_node(node)
    except ValueError as error:
        raise ValueError(f"the {node.op_type} node {node.name or ', '.join(node.output)!r}: {error}") from None
    signature = interface(variant)
    pairs = zip(arguments, signature.arguments, strict=True)
    scalars = [a if isinstance(a, str) else np.dtype(domain.scalar_input_type(p)).type(a) for a, p in pairs]
    return Replacement((variant,), scalars, _result_types(signature, arguments, site.types))


def _result_types(signature: Signature, arguments: Sequence[Any], types: Types) -> list[onnx.TypeProto]:
    """With every size that follows from the constant scalars and from the declared shapes of the inputs."""
    known = {}
    for symbol, (number, axis) in signature.symbols().items():
        argument = arguments[number]
        if not isinstance(argument, str):
            known[symbol] = argument
        elif axis is not None and argument in types:
            dims = types[argument].tensor_type.shape.dim
            if axis < len(dims) and dims[axis].dim_value > 0:
                known[symbol] = dims[axis].dim_value

    def size(formula: str) -> int | None:
        try:
            return evaluate(formula, known)
        except NameError:
            return None

    return [_tensor_type(result.dtype, [*map(size, result.shape or ())]) for result in signature.results]


def _tensor_type(dtype: str, shape: Sequence[int | None]) -> onnx.TypeProto:
    name = {"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype, dtype.upper())
    return onnx.helper.make_tensor_type_proto(getattr(onnx.TensorProto, name), shape)


def _non_max_suppression(site: Site, opset: int) -> Replacement | None:
    attributes = _attributes(site.node, center_point_box=0)
    inputs = _inputs(site.node, required=2, optional=3, outputs=1)
    if attributes is None or inputs is None or attributes["center_point_box"] not in (0, 1):
        return None
    boxes, scores, limit, iou_threshold, score_threshold = inputs
    thresholds = iou_threshold or np.float32(0), score_threshold or np.float32(0), np.int64(bool(score_threshold))
    arguments = [boxes, scores, limit or np.int64(0), *thresholds, np.int64(attributes["center_point_box"])]
    return Replacement((Variant("onnx_nms"), Variant("onnx_nms_rows")), arguments, [_tensor_type("int64", [None, 3])])


def _top_k(site: Site, opset: int) -> Replacement | None:
    """With `sorted=0` the order is onnxruntime's own, which we could not reproduce."""
    has_k_input = opset >= 10
    attributes = _attributes(site.node, axis=-1, largest=1, sorted=1, **({} if has_k_input else {"k": 0}))
    inputs = _inputs(site.node, required=1 + has_k_input, optional=0, outputs=2)
    if attributes is None or inputs is None or attributes["sorted"] != 1:
        return None
    dtype, rank = _float_type_and_rank(site, inputs[0])
    if not (dtype and rank <= _MOST_AXES and -rank <= attributes["axis"] < rank):
        return None
    k = inputs[1] if has_k_input else np.int64(attributes["k"])
    variant = Variant("onnx_topk", {"dtype": dtype, "rank": rank, "axis": attributes["axis"] % rank})
    return Replacement((variant,), [inputs[0], k, np.int64(attributes["largest"] == 1)])


def _roi_align(site: Site, opset: int) -> Replacement | None:
    attributes = _attributes(
        site.node,
        coordinate_transformation_mode=b"half_pixel" if opset >= 16 else b"output_half_pixel",
        mode=b"avg",
        output_height=1,
        output_width=1,
        sampling_ratio=0,
        spatial_scale=1.0,
    )
    inputs = _inputs(site.node, required=3, optional=0, outputs=1)
    if attributes is None or inputs is None or attributes["mode"] != b"avg":
        return None
    dtype = _float_type_and_rank(site, inputs[0])[0] or _float_type_and_rank(site, inputs[1])[0]
    if not (dtype and 0 <= attributes["sampling_ratio"] <= _MOST_SAMPLES):
        return None
    grid = [np.int64(attributes[name]) for name in ("output_height", "output_width", "sampling_ratio")]
    is_aligned = np.int64(attributes["coordinate_transformation_mode"] == b"half_pixel")
    arguments: list[str | np.generic] = [*inputs, np.float32(attributes["spatial_scale"]), *grid, is_aligned]
    return Replacement((Variant("onnx_roi_align", {"dtype": dtype}),), arguments)


_STANDARD = {"NonMaxSuppression": _non_max_suppression, "TopK": _top_k, "RoiAlign": _roi_align}


def _attributes(node: onnx.NodeProto, **defaults: Any) -> dict[str, Any] | None:
    """None if one of them is unknown, or of another type than its default."""
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    is_known = all(name in defaults and type(value) is type(defaults[name]) for name, value in given.items())
    return defaults | given if is_known else None


def _inputs(node: onnx.NodeProto, required: int, optional: int, outputs: int) -> list[str] | None:
    """With "" for each that is left out. None if the node has too few or too many inputs or outputs."""
    inputs = [*node.input, *[""] * (required + optional - len(node.input))]
    is_whole = len(inputs) == required + optional and all(inputs[:required]) and len(node.output) == outputs
    return inputs if is_whole else None


def _float_type_and_rank(site: Site, name: str) -> tuple[str | None, int]:
    """The type is None unless it is a float that we replace, and the rank is 0 if it is not known."""
    tensor = site.types.get(name, onnx.TypeProto()).tensor_type
    return _FLOATS.get(tensor.elem_type), len(tensor.shape.dim)
