"""What TVM's ONNX converters get wrong. A correction rewrites a node's inputs or attributes, or refuses the node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax

from tvm_vision.api.graph import GraphArray

from .attributes import Attributes
from .calls import constant_value, has_shape, shape_of
from .dynamic import agree, never_empty
from .place import RelaxPlace

ACCUMULATING = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "CumSum", "Einsum", "Gemm", "GlobalAveragePool"),
    *("GlobalLpPool", "GridSample", "GroupNormalization", "InstanceNormalization", "LRN", "LayerNormalization"),
    *("LogSoftmax", "LpPool", "MatMul", "ReduceL1", "ReduceL2", "ReduceLogSum"),
    *("ReduceLogSumExp", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Resize", "Softmax"),
}
"""TVM would add their terms up in float16, where 2048 + 1 is 2048. They are computed in float32."""
_LARGEST_SHAPE_INPUT = 64

Inputs = list[Any]


def correct(place: RelaxPlace, name: str, inputs: Inputs, attrs: Attributes) -> None:
    if correction := _CORRECTIONS.get(name):
        correction(place, inputs, attrs)


def check_types(node: onnx.NodeProto, schema: onnx.defs.OpSchema, inputs: Inputs, outputs: Sequence[Any]) -> None:
    """Refuses results of another type or shape than ONNX's own shape inference gives."""
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    if not all(map(has_shape, [*given.values(), *outputs])):
        return
    types = {name: _onnx_type(value) for name, value in given.items()}
    data = {name: onnx.numpy_helper.from_array(v.value.numpy()) for name, v in given.items() if _is_small_constant(v)}
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    for name, output in zip(node.output, outputs, strict=False):
        if name in inferred and _conflict(found := _onnx_type(output).tensor_type, inferred[name].tensor_type):
            expected, got = map(onnx.helper.printable_type, (inferred[name], onnx.TypeProto(tensor_type=found)))
            raise ValueError(f"TVM would give {name!r} as {got}, where ONNX has {expected}")


def _conflict(found: Any, expected: Any) -> bool:
    if expected.elem_type not in (0, found.elem_type):
        return True
    if not expected.HasField("shape"):
        return False
    pairs = zip(found.shape.dim, expected.shape.dim, strict=False)
    known = [(a.dim_value, b.dim_value) for a, b in pairs if a.HasField("dim_value") and b.HasField("dim_value")]
    return len(found.shape.dim) != len(expected.shape.dim) or any(a != b for a, b in known)


def _is_small_constant(value: relax.Expr) -> bool:
    is_constant = isinstance(value, tvm.ir.GenericConst) and str(value.ty.dtype) in ("int64", "float32")
    return is_constant and np.prod(shape_of(value)) <= _LARGEST_SHAPE_INPUT


def _onnx_type(tensor: relax.Expr) -> onnx.TypeProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(str(tensor.ty.dtype)))
    return onnx.helper.make_tensor_type_proto(element, [n if isinstance(n, int) else None for n in shape_of(tensor)])


def _explicit_pads(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    """TVM's `auto_pad` rounds SAME_LOWER the wrong way, and ignores dilations in places."""
    if (mode := attrs.get("auto_pad")) not in (b"SAME_UPPER", b"SAME_LOWER"):
        return
    sizes = shape_of(inputs[0])[2:]
    kernel = attrs.get("kernel_shape") or shape_of(inputs[1])[2:]
    strides, dilations = (attrs.get(name, [1] * len(sizes)) for name in ("strides", "dilations"))
    totals = []
    for size, width, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        if stride > 1 and not isinstance(size, int):
            raise ValueError("auto_pad with a stride needs a fixed input size")
        last_step = (size - 1) % stride + 1 if stride > 1 else 1
        totals.append(max((width - 1) * dilation + 1 - last_step, 0))
    smaller = [total // 2 for total in totals]
    larger = [total - total // 2 for total in totals]
    attrs.update(auto_pad=b"NOTSET", pads=smaller + larger if mode == b"SAME_UPPER" else larger + smaller)


def _never_empty_sum(place: RelaxPlace, inputs: Inputs, axes: Sequence[tuple[int, int]]) -> None:
    """TVM leaves an empty sum unwritten, so one that may be empty gets a term of 0. `axes` are (input, axis)."""
    if not any(isinstance(size := shape_of(inputs[i])[axis], int) and size for i, axis in axes):
        for i, axis in axes:
            inputs[i] = never_empty(place, place.array(inputs[i]), [axis], 0)


def _mat_mul(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    _never_empty_sum(place, inputs, [(0, -1), (1, -min(len(shape_of(inputs[1])), 2))])


def _gemm(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    _never_empty_sum(place, inputs, [(0, 0 if attrs.get("transA") else 1), (1, 1 if attrs.get("transB") else 0)])


def _einsum(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    terms, arrow, kept = attrs["equation"].decode().replace(" ", "").partition("->")
    axes_by_label: dict[str, list[tuple[int, int]]] = {}
    for i, term in enumerate(terms.split(",")):
        first, _, last = term.partition("...")
        for axis, label in (*enumerate(first), *enumerate(last, -len(last))):
            axes_by_label.setdefault(label, []).append((i, axis))
    for label, axes in axes_by_label.items():
        if label not in kept if arrow else len(axes) > 1:
            _never_empty_sum(place, inputs, axes)


def _inference_only(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    if attrs.get("training_mode"):
        raise ValueError("training mode is not supported")


def _dropout(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    if len(inputs) > 2 and inputs[2] is not None and constant_value(inputs[2]) is not False:
        raise ValueError("training mode is not supported")


def _layer_normalization(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    """TVM takes the axes to normalize from the rank of the scale."""
    if len(shape_of(inputs[1])) != len(shape_of(inputs[0])[attrs.get("axis", -1) :]):
        raise ValueError("a scale that is broadcast over the normalized axes is not supported")


def _average_pool(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    if attrs.get("ceil_mode") and attrs.get("count_include_pad") and max(attrs.get("dilations", [1])) > 1:
        raise ValueError("dilations are not supported with both ceil_mode and count_include_pad")
    _explicit_pads(place, inputs, attrs)


def _bit_shift(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    """TVM leaves other shifts undefined."""
    amounts = inputs[1].value.numpy() if isinstance(inputs[1], tvm.ir.GenericConst) else None
    if amounts is None or not ((amounts >= 0) & (amounts < 8 * amounts.itemsize)).all():
        raise ValueError("only a constant shift of less than the type's width is supported")


def _unsupported(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    raise ValueError("this operator is not supported")


def _lp_pool(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    if attrs.get("ceil_mode"):
        raise ValueError("ceil_mode is not supported")
    _explicit_pads(place, inputs, attrs)


def _mod(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    if "float" in str(inputs[0].ty.dtype) and not attrs.get("fmod"):
        raise ValueError("floats are supported only with fmod=1")


def _pad(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    if isinstance(inputs[1], tvm.ir.GenericConst) and (inputs[1].value.numpy() < 0).any():
        raise ValueError("negative pads are supported only with a constant value")


def _rms_normalization(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    if attrs.get("axis", -1) % len(shape_of(inputs[0])) == 0:
        raise ValueError("normalizing over all axes is not supported")


def _unique(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    if len(shape_of(inputs[0])) > 1 and "axis" not in attrs:
        inputs[0] = place.builder.emit(relax.op.flatten(inputs[0]))


def _split_to_sequence(place: RelaxPlace, inputs: Inputs, attrs: Attributes) -> None:
    """TVM makes parts of one given length as equal as it can, where ONNX leaves the remainder to the last."""
    if len(inputs) == 1 or shape_of(inputs[1]) != () or (length := constant_value(inputs[1])) is None:
        return
    size = shape_of(inputs[0])[attrs.get("axis", 0)]
    if isinstance(size, int) and size > length:
        inputs[1] = relax.const([min(length, size - start) for start in range(0, size, length)], "int64")


def _pow(place: RelaxPlace, attrs: Attributes, base: GraphArray, exponent: GraphArray) -> relax.Expr:
    """Under CUDA's fast math, a float32 power of a negative base is NaN."""
    if "float" not in base.dtype:
        raise ValueError(f"a base of {base.dtype} is not supported")
    if not exponent.shape and constant_value(exponent.value) == 2:
        return relax.op.multiply(base.value, base.value)
    wide = "float64" if place.is_cuda else base.dtype
    operands = (place.astype(array, wide).value for array in agree(place, [base, exponent]))
    return place.astype(place.array(relax.op.power(*operands)), base.dtype).value


def _dynamic_quantize(place: RelaxPlace, attrs: Attributes, x: GraphArray) -> relax.Expr:
    """TVM divides by a scale of 0 where the input is all zeros."""
    op, emit = relax.op, place.builder.emit
    zero, one, levels = (relax.const(value, x.dtype) for value in (0, 1, 255))
    low = emit(op.minimum(op.min(x.value), zero))
    width = emit(op.maximum(op.max(x.value), zero) - low)
    scale = emit(op.where(op.equal(width, zero), one, width / levels))
    zero_point = emit(op.astype(op.round(op.clip(op.negative(low) / scale, 0, 255)), "uint8"))
    return relax.Tuple([op.quantize(x.value, scale, zero_point, axis=0, out_dtype="uint8"), scale, zero_point])


CONVERTERS: dict[str, Callable[..., relax.Expr]] = {"DynamicQuantizeLinear": _dynamic_quantize, "Pow": _pow}
"""These take the place of TVM's."""
_CORRECTIONS: dict[str, Callable[[RelaxPlace, Inputs, Attributes], None]] = {
    **dict.fromkeys(("Conv", "MaxPool"), _explicit_pads),
    # TVM has com.microsoft's Attention under the name of ONNX's, and normalizes with no epsilon.
    **dict.fromkeys(("Attention", "MeanVarianceNormalization"), _unsupported),
    "AveragePool": _average_pool,
    "BatchNormalization": _inference_only,
    "BitShift": _bit_shift,
    "Dropout": _dropout,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LayerNormalization": _layer_normalization,
    "LpPool": _lp_pool,
    "MatMul": _mat_mul,
    "Mod": _mod,
    "Pad": _pad,
    "RMSNormalization": _rms_normalization,
    "SplitToSequence": _split_to_sequence,
    "Unique": _unique,
}
