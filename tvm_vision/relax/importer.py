"""TVM's ONNX importer, made to take exports as they come. It is a subclass, so TVM's own tables stay untouched.

A node is folded if its inputs are known (`folding`). Otherwise it is ours if it sorts or suppresses, or has symbolic
sizes that TVM would lose (`dynamic`). All others go to TVM's converters.
"""

import math
import os
from typing import Any

import numpy as np
import onnx
import onnx_ir
import tvm
from onnx_ir.passes import common as passes
from tvm import relax, tirx
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, onnx_input
from tvm.target import Target

from tvm_vision.api.sort import sorting

from . import dynamic
from .calls import shape_of
from .folding import fold, is_symbolic, known
from .place import RelaxPlace
from .suppression import all_class_nms

_BROADCASTING = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor"),
}
_NEED_SIZES = {"ConstantOfShape", "Pad", "Reshape"}
"""TVM cannot take their sizes from a tensor."""
_SIZED_AT_RUN_TIME = {"relax.dynamic_strided_slice", "relax.unique"}
"""TVM compiles its other operators only if it knows the result's shape."""


class NodeError(ValueError):
    """Its message names the node that cannot be imported."""


def import_model(model: onnx.ModelProto | str | os.PathLike[str], target: Target, shapes: dict[str, Any]) -> Any:
    if not isinstance(model, onnx.ModelProto):
        model = onnx.load(model)
    if unknown := set(shapes) - {value.name for value in model.graph.input}:
        raise ValueError(f"shapes: the model has no input called {min(unknown)!r}")
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)
    importer = _Importer(_anonymous_shapes(model.graph) | shapes, target)
    try:
        return relax.transform.DeadCodeElimination()(importer.from_onnx(_tidied(model), opset))
    except NodeError:
        importer.bb._end_block()  # Or TVM prints a warning about it.
        raise


def _tidied(model: onnx.ModelProto) -> onnx.GraphProto:
    """The nodes that the outputs need, each once and after those that it reads, with functions written out."""
    tidy = onnx_ir.from_proto(model)
    steps = passes.TopologicalSortPass(), passes.InlinePass(), passes.CommonSubexpressionEliminationPass()
    for step in (*steps, passes.RemoveUnusedNodesPass()):
        step.call(tidy)
    return onnx_ir.to_proto(tidy.graph)


def _anonymous_shapes(graph: onnx.GraphProto) -> dict[str, list[Any]]:
    """The shapes of inputs, if any size has neither a value nor a name: TVM would take all such sizes to be equal."""
    dims = {v.name: v.type.tensor_type.shape.dim for v in graph.input if v.type.tensor_type.HasField("shape")}
    if all(dim.dim_value > 0 or dim.dim_param for shape in dims.values() for dim in shape):
        return {}
    symbols: dict[str, tirx.Var] = {}

    def size(dim: Any, fallback: str) -> Any:
        name = dim.dim_param or fallback
        return dim.dim_value if dim.dim_value > 0 else symbols.setdefault(name, tirx.Var(name, "int64"))

    return {name: [size(dim, f"{name}_{axis}") for axis, dim in enumerate(shape)] for name, shape in dims.items()}


class _Importer(ONNXGraphImporter):
    _nodes: dict[str, Any]
    """Each value by name: a Relax expression, or an array of symbolic sizes."""

    def __init__(self, shapes: dict[str, Any], target: Target) -> None:
        super().__init__(shapes, "float32", sanitize=False)
        self._place = RelaxPlace(self.bb, target)

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        """An operator that TVM lacks may yet be folded."""

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        outputs = map(self._expression, self._outputs_of(graph))
        self._nodes |= dict(zip([output.name for output in graph.output], outputs, strict=True))

    def _outputs_of(self, graph: onnx.GraphProto) -> list[Any]:
        for node in graph.node:
            try:
                self._nodes |= dict(zip(node.output, map(self._settled, self._convert(node)), strict=False))
            except NodeError:
                raise
            except Exception as error:  # TVM's converters raise all kinds.
                cause = f"nothing gives {error}" if set(node.input) - {"", *self._nodes} else error
                called = repr(node.name) if node.name else f"that gives {node.output[0]!r}"
                raise NodeError(f"cannot import the {node.op_type} node {called}: {cause}") from error
        return [self._nodes[output.name] for output in graph.output]

    def _convert(self, node: onnx.NodeProto) -> list[Any]:
        values: list[Any] = [self._nodes[source] if source else None for source in node.input]
        name = node.op_type
        if name == "If":
            return self._branch(values[0], self._parse_attr(node.attribute))
        if name in ("Shape", "Size"):
            attrs = self._parse_attr(node.attribute)
            shape = values[0].shape if is_symbolic(values[0]) else self._place.array(values[0]).shape
            return [known(math.prod(shape) if name == "Size" else shape[attrs.get("start") : attrs.get("end")])]
        if all(map(_is_known, values)) and (folded := fold(node, list(map(_array, values)), self.opset)):
            return folded
        attrs = self._parse_attr(node.attribute) | {"tvm_custom": {"name": node.name, "num_outputs": len(node.output)}}
        if (result := self._convert_dynamic(name, values, attrs)) is None:
            inputs = self._agreeing(name, list(map(self._expression, values)), attrs)
            result = self._convert_operator(name, onnx_input(inputs), attrs, self.opset)
        if "Sequence" in name or "Optional" in name or not isinstance(result.ty, relax.TupleType):
            return [result]
        if isinstance(result, relax.Tuple):
            return list(result.fields)
        result = self.bb.emit(result)
        return [result[i] for i in range(len(result.ty.fields))]

    def _settled(self, value: Any) -> Any:
        """A node's output as it is kept. A tensor gets a symbol for each size that has none."""
        if isinstance(value, np.ndarray):
            return value if is_symbolic(value) else relax.const(value, value.dtype.name)
        if isinstance(value, relax.ShapeExpr):
            return self._settled(known(list(value.values)))
        if not isinstance(value, relax.Expr):
            return value
        value = self.bb.normalize(value)
        if not isinstance(value.ty, relax.TensorType) or value.ty.ndim < 0:
            return value
        operator: Any = getattr(value, "op", None)
        is_unsized = isinstance(operator, tvm.ir.Op) and not isinstance(value.ty.shape, relax.ShapeExpr)
        if is_unsized and operator.has_attr("FLegalize") and operator.name not in _SIZED_AT_RUN_TIME:
            raise ValueError("the shape of its result is known only at run time")
        return self._place.array(value).value

    def _expression(self, value: Any) -> Any:
        return dynamic.tensor_of(self._place, value) if is_symbolic(value) else value

    def _branch(self, condition: Any, attrs: dict[str, Any]) -> list[Any]:
        """TVM would run both branches."""
        branches = attrs["then_branch"], attrs["else_branch"]
        if _is_known(condition):
            self._parse_graph_initializers(chosen := branches[not _array(condition).item()])
            return self._outputs_of(chosen)
        condition = self.bb.emit(relax.op.reshape(condition, ()))
        result = self.bb.emit(relax.If(condition, *map(self._call_of, branches)))
        return [result[i] for i in range(len(result.ty.fields))]

    def _call_of(self, branch: onnx.GraphProto) -> relax.Call:
        """A branch is a function of its own: after an `If`, TVM would reuse memory that only one branch allocates."""
        outer, self._nodes = self._nodes, dict(self._nodes)
        self._parse_graph_initializers(branch)
        self.bb._begin_binding_block()
        outputs = self.bb.emit(relax.Tuple(list(map(self._expression, self._outputs_of(branch)))))
        self._nodes, body = outer, self.bb.normalize(relax.SeqExpr([self.bb._end_block()], outputs))
        tensors = list(relax.analysis.free_vars(body))
        symbols = list(relax.analysis.free_symbolic_vars(relax.Function(tensors, body, relax.AnyType())))
        function = relax.Function([relax.Var("sizes", relax.ShapeType(symbols)), *tensors], body)
        return self.bb.add_func(relax.utils.copy_with_new_vars(function), "branch")(relax.ShapeExpr(symbols), *tensors)

    def _convert_dynamic(self, name: str, values: list[Any], attrs: dict[str, Any]) -> relax.Expr | None:
        if name not in dynamic.CONVERTERS:
            return None
        convert, size_inputs = dynamic.CONVERTERS[name]
        computed = [i for i, value in enumerate(values) if i in size_inputs and not _is_known(value)]
        if computed and name in _NEED_SIZES:
            values = [dynamic.read(self._place, v) if i in computed else v for i, v in enumerate(values)]
        elif computed or not any(map(_has_symbols, values)):
            return None
        arguments = [
            None if value is None
            else _array(value).ravel().tolist() if i in size_inputs else self._place.array(self._expression(value))
            for i, value in enumerate(values)
        ]  # fmt: skip
        result = convert(self._place, attrs, *arguments)
        return None if result is None else self.bb.normalize(result)

    def _agreeing(self, name: str, inputs: list[Any], attrs: dict[str, Any]) -> list[Any]:
        if name == "Concat":
            arrays = list(map(self._place.array, inputs))
            rank = len(arrays[0].shape)
            axis = attrs["axis"] % rank - rank
            # TVM cannot schedule an empty tensor for CUDA. Left out here, the nodes that make it are dead code.
            filled = [a for a in arrays if not isinstance(a.shape[axis], int) or a.shape[axis]] or arrays
            return [array.value for array in dynamic.agree(self._place, filled, axis)]
        if name in _BROADCASTING and any(map(_has_symbols, inputs)):
            return [array.value for array in dynamic.agree(self._place, list(map(self._place.array, inputs)))]
        return inputs

    def _convert_operator(self, name: str, inputs: list[Any], attrs: dict[str, Any], opset: int) -> relax.Expr:
        if name == "NonMaxSuppression":
            return self._suppress(inputs, attrs)
        if name == "TopK":
            return self._topk(inputs, attrs)
        if name == "NonZero":
            return dynamic.non_zero(self._place, self._place.array(inputs[0]))
        if name in ("Gather", "Compress"):
            data, chosen = map(self._place.array, inputs)
            if name == "Gather":
                return dynamic.gather(self._place, data, chosen, attrs.get("axis", 0))
            return dynamic.compress(self._place, data, chosen, attrs.get("axis"))
        return super()._convert_operator(name, inputs, attrs, opset)

    def _suppress(self, inputs: list[Any], attrs: dict[str, Any]) -> relax.Expr:
        # With no score threshold every score passes, for which kernels take NaN.
        settings = [default if inputs[i] is None else inputs[i] for i, default in enumerate((0, 0.0, math.nan), 2)]
        centred = bool(attrs.get("center_point_box"))
        rows, count = all_class_nms(self._place, [inputs[0], inputs[1], *settings], centred=centred)
        return self._place.reshape(rows, [self._place.number(count), 3]).value

    def _topk(self, inputs: list[Any], attrs: dict[str, Any]) -> relax.Expr:
        """The result is sorted whatever `sorted` says, which ONNX allows."""
        k = attrs["k"] if "k" in attrs else self._place.count(self._place.single(inputs[1], "int64"))
        results = sorting.topk(self._place.array(inputs[0]), k, attrs.get("axis", -1), largest=attrs.get("largest", 1))
        return self.bb.normalize(relax.Tuple([result.value for result in results]))


def _is_known(value: Any) -> bool:
    return value is None or isinstance(value, np.ndarray | tvm.ir.GenericConst)


def _array(value: Any) -> Any:
    return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else value


def _has_symbols(value: Any) -> bool:
    if value is None or is_symbolic(value):
        return value is not None
    is_shaped = isinstance(getattr(value.ty, "shape", None), relax.ShapeExpr)
    return is_shaped and not all(isinstance(size, int) for size in shape_of(value))
