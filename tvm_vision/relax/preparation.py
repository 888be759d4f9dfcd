"""An ONNX model in the form that the importer reads: sorted, without functions or dead nodes, and in a recent opset."""

from typing import Any

import onnx
import onnx_ir
from onnx_ir.passes import common as passes
from tvm import tirx

from tvm_vision.onnx import domain

OLDEST_OPSET = 18
"""Older models are converted to it. PyTorch's exporter writes this one, and later ones only add to its operators."""
_FIRST_MODERN_RESIZE = 11


class NodeError(ValueError):
    """A node that cannot be imported."""

    @classmethod
    def of(cls, node: onnx.NodeProto, cause: object) -> "NodeError":
        called = repr(node.name) if node.name else f"that gives {node.output[0]!r}"
        return cls(f"cannot import the {node.op_type} node {called}: {cause}")


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OLDEST_OPSET)


def input_shapes(graph: onnx.GraphProto) -> dict[str, list[Any]]:
    """Sizes of one name share a symbol. TVM would take all unnamed sizes to be equal, and names for formulas."""
    symbols: dict[str, tirx.Var] = {}

    def size(dim: Any, fallback: str) -> Any:
        name = dim.dim_param or fallback
        is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
        return dim.dim_value if is_fixed else symbols.setdefault(name, tirx.Var(name, "int64"))

    dims = {v.name: v.type.tensor_type.shape.dim for v in graph.input if v.type.tensor_type.HasField("shape")}
    return {name: [size(dim, f"{name}_{axis}") for axis, dim in enumerate(shape)] for name, shape in dims.items()}


def prepared(model: onnx.ModelProto, shapes: dict[str, Any]) -> onnx.ModelProto:
    """A copy, whose inputs have the `shapes` given."""
    domain.check_version(model)
    tidy, opset = onnx_ir.from_proto(model), opset_of(model)
    steps = passes.TopologicalSortPass(), passes.InlinePass(), passes.CommonSubexpressionEliminationPass()
    for step in (*steps, passes.RemoveUnusedNodesPass()):
        step.call(tidy)
    for node in tidy.graph.all_nodes():
        _check_node(node, opset)
        for output in node.outputs:
            output.shape = None  # It may be stale, or belong to other `shapes`.
    for value in tidy.graph.inputs:
        if value.name in shapes:
            value.shape = onnx_ir.Shape([size if isinstance(size, int) else None for size in shapes[value.name]])
    tidy.ir_version = max(tidy.ir_version, 4)  # Before that, every initializer had to be an input too.
    model = onnx_ir.to_proto(tidy)
    return model if opset >= OLDEST_OPSET else _upgraded(model, opset)


def _check_node(node: onnx_ir.Node, opset: int) -> None:
    """For the faults that ONNX's version converter reports without a node's name."""
    if not node.domain and not onnx.defs.has(node.op_type, opset):
        raise NodeError.of(onnx_ir.to_proto(node), f"opset {opset} has no such operator")
    for value in filter(None, node.inputs):
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise NodeError.of(onnx_ir.to_proto(node), f"nothing gives {value.name!r}")


def _upgraded(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"cannot convert the model from opset {opset} to {OLDEST_OPSET}: {error}") from error
    if opset >= _FIRST_MODERN_RESIZE:
        return model
    # The converter leaves Upsample and Resize-10 with the later defaults, which sample other pixels.
    upgraded = onnx_ir.from_proto(model)
    for node in upgraded.graph.all_nodes():
        if node.op_type == "Resize":
            node.attributes.add(onnx_ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(onnx_ir.AttrString("nearest_mode", "simple"))
    return onnx_ir.to_proto(upgraded)
