"""A signature's size formulas on Relay's shapes, in which a size may be unknown until the graph runs."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import relay, te, tir

from tvm_vision.runtime.signature import SCRATCH_DTYPE, Signature, evaluate

Shape = tuple[int | None, ...]
"""None is a dynamic size, which Relay calls `Any`."""

_OPERATIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    # Both branches of a conditional are evaluated, and the one that is not taken may divide by zero.
    ast.FloorDiv: lambda a, b: a // _select(b, b, 1),
    ast.Mod: lambda a, b: a % _select(b, b, 1),
    ast.Eq: tir.EQ,
    ast.NotEq: tir.NE,
    ast.Lt: tir.LT,
    ast.LtE: tir.LE,
    ast.Gt: tir.GT,
    ast.GtE: tir.GE,
    ast.USub: operator.neg,
    ast.Not: lambda a: _select(a, 0, 1),
    ast.And: lambda a, b: _select(a, b, 0),
    ast.Or: lambda a, b: _select(a, 1, b),
    ast.IfExp: lambda condition, yes, no: _select(condition, yes, no),
    "min": tir.min,
    "max": tir.max,
}


class TensorType(NamedTuple):
    shape: Shape
    dtype: str

    @classmethod
    def of(cls, tensor: Any) -> "TensorType":
        """From anything of TVM's that has a shape and an element type."""
        return cls(tuple(int(size) if isinstance(size, tir.IntImm) else None for size in tensor.shape), tensor.dtype)

    def to_relay(self) -> relay.TensorType:
        return relay.TensorType([relay.Any() if size is None else size for size in self.shape], self.dtype)


def output_types(signatures: Sequence[Signature], arguments: Sequence[Any]) -> list[TensorType]:
    """Checks a call, and gives the types of its results and of a scratch array that is enough for every signature."""
    known = signatures[0].check(arguments)
    results = [TensorType(_known_sizes(result.shape or (), known), result.dtype) for result in signatures[0].results]
    lengths = _known_sizes([signature.scratch for signature in signatures], known)
    longest = None if None in lengths else max(length or 0 for length in lengths)
    return [*results, TensorType((longest,), SCRATCH_DTYPE)]


def output_shapes(signatures: Sequence[Signature], arguments: Sequence[Any]) -> list[te.Tensor]:
    """Relay's shape function for the same outputs. In `arguments`, a tensor's shape stands in for the tensor."""
    origins = {name: origin for signature in signatures for name, origin in signature.symbols().items()}
    # Relay inlines the shape of a constant, which an extern stage could not read.
    given = _vector([arguments[i] if axis is None else arguments[i](axis) for i, axis in origins.values()])
    scratch = functools.reduce("max({}, {})".format, [signature.scratch for signature in signatures])
    shapes = [*(result.shape or () for result in signatures[0].results), (scratch,)]

    def program(ins: Sequence[tir.Buffer], outs: Sequence[tir.Buffer]) -> tir.Stmt:
        builder = tir.ir_builder.create()
        evaluator = _Evaluator(builder, {name: ins[0].vload(i) for i, name in enumerate(origins)})
        for out, shape in zip(outs, shapes, strict=True):
            for axis, formula in enumerate(shape):
                builder.emit(out.vstore(axis, evaluator.value(ast.parse(formula, mode="eval").body)))
        return builder.get()

    ranks = [(len(shape),) for shape in shapes]
    return te.extern(ranks, [given], program, name="shapes", dtype=["int64"] * len(ranks))


def _known_sizes(formulas: Sequence[str], known: dict[str, int]) -> Shape:
    sizes: list[int | None] = []
    for formula in formulas:
        try:
            sizes.append(evaluate(formula, known))
        except NameError:
            sizes.append(None)
    return tuple(sizes)


class _Evaluator:
    """Emits each distinct step of the formulas once, into a variable of its own.

    As one expression, a formula for scratch memory keeps TVM's simplifier busy for a minute. Conditions are int64 like
    everything else, because a formula may use one as a number.
    """

    def __init__(self, builder: Any, symbols: Mapping[str, tir.PrimExpr]) -> None:
        self._builder = builder
        self._symbols = symbols
        self._steps: dict[str, tir.PrimExpr] = {}

    def value(self, node: ast.expr) -> tir.PrimExpr:
        match node:
            case ast.Name(name):
                return self._symbols[name]
            case ast.Constant(number):
                return _int64(number)
        operation, operands = _parts(node)
        if (key := ast.dump(node)) not in self._steps:
            result = _OPERATIONS[operation](*map(self.value, operands))
            variable = self._builder.allocate("int64", 1, "step")
            variable[0] = _int64(result)
            self._steps[key] = variable[0]
        return self._steps[key]


def _parts(node: ast.expr) -> tuple[Any, Sequence[ast.expr]]:
    """A key of `_OPERATIONS`, and the operands."""
    match node:
        case ast.IfExp(condition, yes, no):
            return ast.IfExp, [condition, yes, no]
        case ast.Call(ast.Name(name), operands):
            return name, operands
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return type(sign), [left, right]
        case ast.BoolOp(word, operands):
            return type(word), operands
        case ast.UnaryOp(prefix, operand):
            return type(prefix), [operand]
    raise ValueError(f"{ast.unparse(node)!r} is not a size formula")


def _select(condition: tir.PrimExpr, yes: Any, no: Any) -> tir.PrimExpr:
    return tir.Select(tir.NE(condition, _int64(0)), _int64(yes), _int64(no))


def _int64(value: Any) -> tir.PrimExpr:
    return tir.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def _vector(sizes: Sequence[Any]) -> te.Tensor:
    def size(axis: tir.Var) -> tir.PrimExpr:
        value = _int64(0)
        for position, own in enumerate(sizes):
            value = tir.if_then_else(axis == position, _int64(own), value)
        return value

    return te.compute([len(sizes)], size, "sizes")
