"""TVM's ONNX importer, made to be right or to refuse. It is a subclass, so TVM's own tables stay untouched.

A model is first brought to a recent opset (`preparation`). A node whose inputs are known is folded (`folding`). Ours
are the nodes that take sizes (`dynamic`, `resize`), that index (`indexing`) or reduce (`reductions`), and that sort,
suppress or pool boxes (`vision_nodes`). All others go to TVM's converters, with `corrections`. A node is refused if its
converter ignored an attribute (`attributes`), or gave a result of another type or shape than ONNX infers.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, onnx_input
from tvm.target import Target

from tvm_vision.onnx import domain

from . import corrections, dynamic, indexing, reductions, vision_nodes
from .attributes import Attributes
from .calls import has_shape, shape_of
from .folding import fold, is_symbolic, known
from .place import RelaxPlace
from .preparation import NodeError, input_shapes, opset_of, prepared
from .resize import resize

_CONVERTERS: dict[str, Callable[..., relax.Expr | None]] = {
    **corrections.CONVERTERS,
    **dynamic.CONVERTERS,
    **indexing.CONVERTERS,
    **reductions.CONVERTERS,
    **vision_nodes.CONVERTERS,
    "Resize": resize,
}
_SIZE_INPUTS = {**dynamic.SIZE_INPUTS, **reductions.SIZE_INPUTS, **vision_nodes.SIZE_INPUTS, "Resize": range(2, 4)}
"""The inputs that a converter takes as lists of numbers and expressions. It takes the others as arrays."""
_BROADCASTING = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Max", "Mean", "Min", "Mod", "Mul", "Or", "Sub", "Sum", "Where", "Xor"),
}
_CONTRIB_OPERATORS = {("com.microsoft", name) for name in ("BiasGelu", "FastGelu", "Gelu")}
"""TVM goes by an operator's name, whatever its domain. These are the ones that it knows outside ONNX's own."""
_SIZED_AT_RUN_TIME = {"relax.unique"}
"""TVM compiles its other operators only if it knows the result's shape."""


def import_model(model: onnx.ModelProto | str | os.PathLike[str], target: Target, shapes: dict[str, Any]) -> Any:
    if not isinstance(model, onnx.ModelProto):
        model = onnx.load(model)
    if unknown := set(shapes) - {value.name for value in model.graph.input}:
        raise ValueError(f"shapes: the model has no input called {min(unknown)!r}")
    importer = _Importer(input_shapes(model.graph) | shapes, target)
    model = prepared(model, shapes)
    try:
        return relax.transform.DeadCodeElimination()(importer.from_onnx(model.graph, opset_of(model)))
    except NodeError:
        importer.bb._end_block()  # Or TVM prints a warning about it.
        raise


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
                self._nodes |= dict(zip(node.output, map(self._settled, self._results_of(node)), strict=False))
            except NodeError:
                raise
            except Exception as error:  # TVM's converters raise all kinds.
                raise NodeError.of(node, error) from error
        return [self._nodes[output.name] for output in graph.output]

    def _results_of(self, node: onnx.NodeProto) -> list[Any]:
        if node.domain == domain.DOMAIN:
            return vision_nodes.domain_node(self._place, node, self._nodes)
        if node.domain and (node.domain, node.op_type) not in _CONTRIB_OPERATORS:
            raise ValueError(f"this operator of the domain {node.domain} is not supported")
        values: list[Any] = [self._nodes[source] if source else None for source in node.input]
        attrs = Attributes(node)
        if node.op_type == "If":
            return self._branch(values[0], attrs)
        if node.op_type in ("Shape", "Size"):
            shape = values[0].shape if is_symbolic(values[0]) else self._place.array(values[0]).shape
            return [known(math.prod(shape) if node.op_type == "Size" else shape[attrs.get("start") : attrs.get("end")])]
        if all(map(_is_known, values)) and (folded := fold(node, list(map(_array, values)), self.opset)):
            return folded
        results = self._converted(node.op_type, values, attrs)
        if any(node.output[len(results) :]):
            raise ValueError(f"its output {max(node.output[len(results) :])!r} is not supported")
        schema = None if node.domain else onnx.defs.get_schema(node.op_type)
        attrs.check_all_were_read(schema)
        if schema:
            corrections.check_types(node, schema, values, results)
        return results

    def _converted(self, name: str, values: list[Any], attrs: Attributes) -> list[Any]:
        if name in corrections.ACCUMULATING and _is_float16(values[0]):
            wide = [self._cast(value, "float32") if _is_float16(value) else value for value in values]
            first, *others = self._converted(name, wide, attrs)
            return [self._cast(first, "float16"), *others]
        if (result := self._convert_ourselves(name, values, attrs)) is None:
            inputs = self._agreeing(name, list(map(self._expression, values)), attrs)
            corrections.correct(self._place, name, inputs, attrs)
            result = self._convert_operator(name, onnx_input(inputs), attrs, self.opset)
        if "Optional" in name or not isinstance(result.ty, relax.TupleType):
            return [result]
        if not isinstance(result, relax.Tuple):
            result = self.bb.emit(result)
            result = self.bb.normalize(relax.Tuple([result[i] for i in range(len(result.ty.fields))]))
        return [result] if "Sequence" in name else list(result.fields)

    def _convert_ourselves(self, name: str, values: list[Any], attrs: Attributes) -> relax.Expr | None:
        """None for a node that is left to TVM."""
        if name not in _CONVERTERS or (name == "Range" and not any(map(is_symbolic, values))):
            return None
        arguments = [
            None if value is None
            else self._numbers(value) if i in _SIZE_INPUTS.get(name, ()) else self._place.array(self._expression(value))
            for i, value in enumerate(values)
        ]  # fmt: skip
        result = _CONVERTERS[name](self._place, attrs, *arguments)
        return None if result is None else self.bb.normalize(result)

    def _numbers(self, value: Any) -> list[Any]:
        return (_array(value) if _is_known(value) else dynamic.read(self._place, value)).ravel().tolist()

    def _cast(self, tensor: relax.Expr, dtype: str) -> relax.Expr:
        return self._place.astype(self._place.array(tensor), dtype).value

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
        is_unsized = isinstance(operator, tvm.ir.Op) and not has_shape(value)
        if is_unsized and operator.has_attr("FLegalize") and operator.name not in _SIZED_AT_RUN_TIME:
            raise ValueError("the shape of its result is known only at run time")
        array = self._place.array(value)
        if dynamic.is_empty(array.shape) and not _is_known(value):
            return dynamic.empty(self._place, array.shape, array.dtype)
        return array.value

    def _expression(self, value: Any) -> Any:
        return dynamic.tensor_of(self._place, value) if is_symbolic(value) else value

    def _branch(self, condition: Any, attrs: Attributes) -> list[Any]:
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
        outer = self._nodes
        self._nodes = dict(outer)
        self._parse_graph_initializers(branch)
        self.bb._begin_binding_block()
        outputs = self.bb.emit(relax.Tuple(list(map(self._expression, self._outputs_of(branch)))))
        body = self.bb.normalize(relax.SeqExpr([self.bb._end_block()], outputs))
        self._nodes = outer
        tensors = list(relax.analysis.free_vars(body))
        symbols = list(relax.analysis.free_symbolic_vars(relax.Function(tensors, body, relax.AnyType())))
        function = relax.Function([relax.Var("sizes", relax.ShapeType(symbols)), *tensors], body)
        return self.bb.add_func(relax.utils.copy_with_new_vars(function), "branch")(relax.ShapeExpr(symbols), *tensors)

    def _agreeing(self, name: str, inputs: list[Any], attrs: Attributes) -> list[Any]:
        if name == "Concat":
            arrays = list(map(self._place.array, inputs))
            rank = len(arrays[0].shape)
            axis = attrs["axis"] % rank - rank
            return [array.value for array in dynamic.agree(self._place, arrays, axis)]
        if name in _BROADCASTING and any(map(_has_symbolic_shape, inputs)):
            return [array.value for array in dynamic.agree(self._place, list(map(self._place.array, inputs)))]
        return inputs


def _is_known(value: Any) -> bool:
    return value is None or isinstance(value, np.ndarray | tvm.ir.GenericConst)


def _array(value: Any) -> Any:
    return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else value


def _is_float16(value: Any) -> bool:
    return isinstance(value, relax.Expr) and str(getattr(value.ty, "dtype", "")) == "float16"


def _has_symbolic_shape(tensor: relax.Expr) -> bool:
    return has_shape(tensor) and not all(isinstance(size, int) for size in shape_of(tensor))
