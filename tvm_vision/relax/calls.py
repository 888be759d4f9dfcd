"""One call of an operator in a Relax graph.

With a target, it is a `call_tir` of the function that a direct call runs, with the scratch array as one more result.
Without, it is a `tvm_vision.call`, which becomes that `call_tir` when `tvm.compile` legalizes the graph.
"""

import ast
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target

from tvm_vision.compiler.logs import size_of
from tvm_vision.compiler.lower import Lowered, lower
from tvm_vision.compiler.settings import tuned
from tvm_vision.compiler.targets import Cpu, Cuda
from tvm_vision.compiler.variant import Variant
from tvm_vision.language.expr import Expr, cast, dtype_of
from tvm_vision.runtime.signature import MAX_ELEMENTS, Parameter

from .sizes import Sizes

PENDING = "tvm_vision.call"
OPAQUE = 8
"""The `op_pattern` of a function that nothing is fused with."""


def make_call(
    builder: relax.BlockBuilder, variant: Variant, arguments: Sequence[Any], target: Target | None
) -> relax.Call:
    """The call, whose value is a tuple of the results and the scratch array."""
    kind = Cpu() if target is None else _kind_of(target)
    described = list(map(_described, arguments))
    lowered = _lowered(variant if target is None else tuned(variant, str(kind), size_of(described)), kind)
    signature = lowered.signature
    signature.check(described)
    values = [relax.prim_value(a + 0) if isinstance(a, int | float) else a for a in arguments]
    sizes = Sizes(lowered.function, [shape_of(value) if _is_tensor(value) else value for value in values])
    results = [parameter.ty for parameter in lowered.function.params[len(values) :]]
    types = [relax.TensorType(list(map(sizes, r.shape)), str(r.dtype), values[0].ty.vdevice) for r in results]
    if target is None:
        settings = {"operator": variant.operator, "options": repr(variant.options)}
        return relax.Call(tvm.ir.Op.get(PENDING), values, settings, [relax.TupleType(types[:-1])])
    values = list(map(_converted, signature.arguments, values))
    return relax.call_tir(builder.add_func(lowered.function, f"vision_{variant.operator}"), values, types)


def resolve(builder: relax.BlockBuilder, call: relax.Call, target: Target | None) -> relax.Expr:
    """What a `tvm_vision.call` is on a target."""
    variant = Variant(str(call.attrs["operator"]), ast.literal_eval(call.attrs["options"]))
    if target is None:
        raise ValueError(f"{variant.operator} needs a target: legalize inside `with target:`, or after UseVisionOps")
    results = builder.emit(make_call(builder, variant, call.args, target))
    return relax.Tuple([relax.TupleGetItem(results, i) for i in range(len(results.ty.fields) - 1)])


def has_shape(value: Any) -> bool:
    """Whether it is a tensor with a number or an expression for each size."""
    return isinstance(getattr(getattr(value, "ty", None), "shape", None), relax.ShapeExpr)


def shape_of(tensor: relax.Expr) -> tuple[Any, ...]:
    return tuple(int(size) if isinstance(size, tirx.IntImm) else size for size in tensor.ty.shape.values)


def constant_value(tensor: relax.Expr) -> Any:
    """The one number in a constant, or None for a tensor that is computed."""
    return tensor.value.numpy().item() if isinstance(tensor, tvm.ir.GenericConst) else None


def refusal(condition: Expr, message: str) -> tirx.Stmt:
    """A host statement that raises a `ValueError` if the condition holds."""
    # TVM would use an asserted condition in every later simplification, which doubles the time to compile.
    error = tirx.AssertStmt(cast(0, "bool"), tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(message)])
    return tirx.IfThenElse(condition, error, None)


def _is_tensor(argument: Any) -> bool:
    return isinstance(getattr(argument, "ty", None), relax.TensorType)


def _described(argument: Any) -> Any:
    """An argument as a signature's checks read it."""
    if _is_tensor(argument):
        return SimpleNamespace(shape=shape_of(argument))
    return argument.value if isinstance(argument, tirx.IntImm) else argument


def _kind_of(target: Target) -> Cpu | Cuda:
    if target.kind.name not in ("cuda", "llvm"):
        raise ValueError(f"target: expected a cuda or llvm target, got {target.kind.name}")
    return Cuda(str(target.attrs["arch"])) if target.kind.name == "cuda" else Cpu()


@functools.cache
def _lowered(variant: Variant, target: Cpu | Cuda) -> Lowered:
    """The function is marked so that TVM's graph passes neither schedule it nor fuse it."""
    lowered = lower(variant, target.schedule())
    function = _guarded(lowered, variant.operator).without_attr("global_symbol")
    return Lowered(function.with_attrs({"tirx.is_scheduled": True, "op_pattern": OPAQUE}), lowered.signature)


def _converted(parameter: Parameter, value: Any) -> Expr:
    if parameter.shape is not None:
        return value
    if "int" in parameter.dtype and dtype_of(value) == "int64":
        value = tirx.max(tirx.min(value, MAX_ELEMENTS), -MAX_ELEMENTS)
    return cast(value, parameter.dtype)


def _guarded(lowered: Lowered, operator: str) -> tirx.PrimFunc:
    """Adds the checks of `Signature.check` that symbolic sizes put off until the graph runs."""
    function = lowered.function
    sizes = Sizes(function, [p.ty.shape if tirx.is_buffer_var(p) else p for p in function.params])
    arrays = [parameter for parameter in function.params[:-1] if tirx.is_buffer_var(parameter)]
    extents = [*(sizes.elements(array.ty.shape) for array in arrays), *map(sizes, lowered.temporaries)]
    is_too_large = functools.reduce(tirx.max, extents) > MAX_ELEMENTS
    checks = [refusal(is_too_large, f"{operator}: expected arrays of at most {MAX_ELEMENTS:,} elements")]
    for holds, message, _ in lowered.requirements:
        checks.append(refusal(tirx.Not(sizes(holds)), f"{operator}: {message.replace('{}', '?')}"))
    # Relax expects a function's body to be one block.
    root = s_tir.SBlock([], [], [], "call", tirx.SeqStmt([*checks, function.body]))
    return function.with_body(s_tir.SBlockRealize([], True, root))


for _key, _value in {
    "FPurity": True,
    "FInferType": lambda call, builder: call.ty_args[0],
    "FLegalize": lambda builder, call: resolve(builder, call, Target.current(allow_none=True)),
}.items():
    tvm.ir.register_op_attr(PENDING, _key, _value)
