"""Which `te` stages are written to memory, and which are inlined where they are read."""

import operator
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from .expr import STORED, Expr, cast, dtype_of, substitute

_ON_CONSTANTS = {tirx.EQ: operator.eq, tirx.LT: operator.lt, tirx.FloorMod: operator.mod}


def is_inlined(tensor: te.Tensor) -> bool:
    """True for an elementwise stage, unless its definition asks for it to be stored."""
    op = tensor.op
    return isinstance(op, te.ComputeOp) and not op.reduce_axis and op.tag != STORED


def stored(tensor: te.Tensor) -> te.Tensor:
    """Materializes an inlined stage, so that its formula is not evaluated again at every read."""
    if not is_inlined(tensor):
        return tensor
    return te.compute(tensor.shape, lambda *index: tensor[index], f"stored_{tensor.name}", STORED)


def inline_stages(node: Any) -> tuple[Any, list[te.Tensor]]:
    """`node` with reads of inlined stages replaced by their formulas, and the tensors that it still reads."""
    inputs: dict[te.Tensor, None] = {}
    formulas: dict[te.Tensor, Expr] = {}

    def expand(call: ir.Call) -> Expr:
        if call.op.name != "te.tensor_load":
            return call
        tensor, *indices = call.args
        if not is_inlined(tensor):
            inputs[tensor] = None
            return call
        if tensor not in formulas:
            formulas[tensor] = tvm_ffi.structural_map(tensor.op.body[tensor.value_index], (ir.Call, expand))
        axes = zip(tensor.op.axis, indices, strict=True)
        formula = substitute(formulas[tensor], {axis.var: cast(index, "int32") for axis, index in axes})
        return _fold_branches(formula) if any(isinstance(index, tirx.IntImm) for index in indices) else formula

    return tvm_ffi.structural_map(node, (ir.Call, expand)), list(inputs)


def _fold_branches(formula: Expr) -> Expr:
    """Folds the branches that a constant index rules out. TVM's own passes would take seconds to do that."""

    def fold_constants(node: Expr) -> Expr:
        is_constant = isinstance(node.a, tirx.IntImm) and isinstance(node.b, tirx.IntImm)
        return cast(int(_ON_CONSTANTS[type(node)](node.a.value, node.b.value)), dtype_of(node)) if is_constant else node

    def taken_branch(node: Expr, condition: Expr, yes: Expr, no: Expr) -> Expr:
        return (yes if condition.value else no) if isinstance(condition, tirx.IntImm) else node

    rules = [
        (tuple(_ON_CONSTANTS), fold_constants),
        (tirx.Select, lambda node: taken_branch(node, node.condition, node.true_value, node.false_value)),
        (ir.Call, lambda node: taken_branch(node, *node.args) if node.op.name == "prim.if_then_else" else node),
    ]
    return tvm_ffi.structural_map(formula, rules)


def stages_behind(results: list[te.Tensor]) -> list[te.Tensor]:
    """`results` and every stage that they depend on, in topological order."""
    found: dict[te.Tensor, None] = {}

    def visit(tensor: te.Tensor) -> None:
        op = tensor.op
        if tensor not in found and not isinstance(op, te.PlaceholderOp):
            for source in op.input_tensors:
                visit(source)
            found.update(dict.fromkeys(op.output(i) for i in range(op.num_outputs)))

    for result in results:
        visit(result)
    return list(found)
