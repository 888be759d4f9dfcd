"""The nodes of an ONNX graph that can be worked out while it is imported: those on constants and on sizes.

A value that is known by then is a NumPy array. If it depends on a symbolic size, it is an array of objects, which are
integers and int64 expressions.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import tirx

from tvm_vision.language.expr import cast

_DATA_INPUTS = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"), slice(1)),
    **dict.fromkeys(("Squeeze", "Tile", "Transpose", "Unsqueeze"), slice(1)),
    **{"Concat": slice(None), "Where": slice(1, None)},
}
"""These operators only move the elements of some inputs about."""
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": tirx.truncdiv},
    **{"Min": tirx.min, "Max": tirx.max},
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    **{"Equal": tirx.EQ, "Less": tirx.LT, "LessOrEqual": tirx.LE, "Greater": tirx.GT, "GreaterOrEqual": tirx.GE},
}
_MOST_SIZE = 1 << 40


def fold(node: onnx.NodeProto, inputs: Sequence[np.ndarray | None], opset: int) -> list[np.ndarray] | None:
    """A node's outputs from its known inputs, or None if it has to stay in the graph."""
    if not any(map(is_symbolic, inputs)):
        return _evaluate(node, inputs, opset)
    name, first = node.op_type, np.asarray(inputs[0])
    if name in _DATA_INPUTS:
        return _moved(node, list(inputs), opset)
    if name == "Cast" and onnx.helper.get_node_attr_value(node, "to") == onnx.TensorProto.INT64:
        return [first]
    if name == "Neg":
        return [known(-first)]
    if name == "ReduceProd" and first.ndim == 1:
        (model,) = _evaluate(node, [np.ones(first.shape, "int64"), *inputs[1:]], opset) or [first]
        return [known(np.prod(first)).reshape(model.shape)] if model.size == 1 else None
    if function := _ARITHMETIC.get(name) or _COMPARISONS.get(name):
        each = np.frompyfunc(lambda a, b: function(cast(a, "int64"), cast(b, "int64")), 2, 1)
        result = known(functools.reduce(each, inputs))
        return [result] if name in _ARITHMETIC else None if is_symbolic(result) else [result.astype(bool)]
    return None


def is_symbolic(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def known(sizes: Any) -> np.ndarray:
    """Integers and expressions as an array, which is of int64 if no symbol is left in them."""
    array = np.asarray(np.frompyfunc(simplified, 1, 1)(np.array(sizes, object)), object)
    return array.astype("int64") if all(isinstance(size, int) for size in array.flat) else array


def simplified(size: Any) -> Any:
    """An `int` if it is one for all values of its symbols, which are sizes and so never negative."""
    if not tvm.ir.is_prim_expr(size):
        return int(size)
    analyzer = tvm.sym.Analyzer()
    for symbol in tirx.analysis.undefined_vars(size):
        analyzer.update(symbol, tvm.sym.ConstIntBound(0, _MOST_SIZE))
    size = analyzer.simplify(size)
    return int(size) if isinstance(size, tirx.IntImm) else size


def _moved(node: onnx.NodeProto, inputs: list[Any], opset: int) -> list[np.ndarray] | None:
    """Runs the node on the elements' positions in a table."""
    table: list[Any] = []
    for i in range(len(inputs))[_DATA_INPUTS[node.op_type]]:
        elements = inputs[i]
        inputs[i] = len(table) + np.arange(elements.size).reshape(elements.shape)
        table += elements.flat
    if any(map(is_symbolic, inputs)) or (positions := _evaluate(node, inputs, opset)) is None:
        return None
    return [known(np.array(table, object)[position]) for position in positions]


def _evaluate(node: onnx.NodeProto, inputs: Sequence[np.ndarray | None], opset: int) -> list[np.ndarray] | None:
    if node.domain or node.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")):
        return None
    # One name may stand for two inputs, which `_moved` gives different values.
    alone = onnx.NodeProto()
    alone.CopyFrom(node)
    alone.input[:] = [name and f"input {i}" for i, name in enumerate(node.input)]
    given = {name: value for name, value in zip(alone.input, inputs, strict=True) if name}
    # The evaluator heeds the opset only for a graph.
    ends = ([onnx.ValueInfoProto(name=name) for name in names] for names in (given, node.output))
    graph = onnx.helper.make_graph([alone], "folded", *ends)
    try:
        with np.errstate(all="ignore"):
            outputs = ReferenceEvaluator(graph, opsets={"": opset}).run(None, given)
    except Exception:  # It lacks some cases, and the converter has the better message for a bad node.
        return None
    return [np.asarray(o) for o in outputs] if all(isinstance(o, np.ndarray | np.generic) for o in outputs) else None
