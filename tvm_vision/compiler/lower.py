"""Lowering: a definition and a schedule become one function.

That function takes (arguments..., results..., scratch). It allocates nothing, so a call can be captured in a CUDA
graph, and calls on different streams share no state.
"""

import functools
import inspect
import threading
from typing import Any

import attrs
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.ir import Call

from tvm_vision.language import definition, ir
from tvm_vision.language.definition import Inputs, Results
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, product, substitute
from tvm_vision.language.stages import is_inlined, stages_behind
from tvm_vision.lifetime import Terminated, uninterrupted
from tvm_vision.ops import DEFINITIONS
from tvm_vision.runtime.signature import SCRATCH_DTYPE, Parameter, Range, Requirement, RowRequirement, Signature
from tvm_vision.schedules.base import TargetSchedule
from tvm_vision.schedules.cpu import CpuSchedule

from .formulas import formula
from .nvrtc import load_cuda_runtime
from .variant import Variant

_ALIGNMENT = 128
_BUILDER = threading.RLock()
"""Programs are written by one thread at a time."""

load_cuda_runtime()  # We may be the first to import TVM, and the program may go on to use its GPU tensors.
# An interrupt may be raised where TVM calls back into Python. TVM makes a RuntimeError of a type that it does not know.
tvm_ffi.register_error(KeyboardInterrupt)
tvm_ffi.register_error(Terminated)


@attrs.frozen(eq=False)
class Lowered:
    function: tirx.PrimFunc
    signature: Signature
    temporaries: tuple[Expr, ...] = ()
    """The sizes of the arrays within the scratch array, in the variables of `function`."""
    requirements: tuple[definition.Requirement, ...] = ()


def defaults(operator: str) -> dict[str, Any]:
    """An operator's structural options, with their default values."""
    return {name: parameter.default for name, parameter in option_parameters(operator).items()}


def option_parameters(operator: str) -> dict[str, inspect.Parameter]:
    if operator not in DEFINITIONS:
        raise ValueError(f"unknown operator {operator!r}: expected one of {', '.join(DEFINITIONS)}")
    parameters = inspect.signature(DEFINITIONS[operator]).parameters.values()
    return {parameter.name: parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def lower(variant: Variant, schedule: TargetSchedule) -> Lowered:
    inputs = Inputs()
    schedule = attrs.evolve(schedule, settings=variant.settings)
    with uninterrupted(), _BUILDER:
        results = DEFINITIONS[variant.operator](inputs, schedule, **variant.options)
        returned = set(results.values())
        stages = stages_behind(list(results.values()))
        temporaries = [t for t in stages if t not in returned and not is_inlined(t)]
        function = te.create_prim_func([*inputs.arguments, *results.values(), *temporaries])
        if any(isinstance(stage.op, te.ComputeOp) for stage in stages):
            function = _schedule_stages(function, schedule)
        function = function.with_body(schedule.finish(_truncate_divisions(_bare_bfloat16_addresses(function.body))))
        function, scratch = _share_scratch(_loosen_parameters(function, inputs), len(temporaries))
    sizes = tuple(product(*t.shape) for t in temporaries)
    formulas = tuple(dict.fromkeys(map(formula, sizes)))
    signature = _signature(inputs, results)._replace(scratch=formula(scratch), temporaries=formulas)
    return Lowered(function, signature, sizes, tuple(inputs.requirements))


def consult(variant: Variant, schedule: TargetSchedule) -> list[tuple[str, str, Any]]:
    """The `changes` of the configs that a new schedule reads for a variant."""
    with uninterrupted(), _BUILDER:
        DEFINITIONS[variant.operator](Inputs(), schedule, **variant.options)
    return schedule.changes()


@functools.cache
def interface(variant: Variant) -> Signature:
    """The part of a signature that is the same on every target: all but the scratch array."""
    inputs = Inputs()
    with uninterrupted(), _BUILDER:
        return _signature(inputs, DEFINITIONS[variant.operator](inputs, CpuSchedule(), **variant.options))


def _signature(inputs: Inputs, results: Results) -> Signature:
    def argument(value: te.Tensor | tirx.Var) -> Parameter:
        plain = _describe(value.name, value)
        return plain._replace(
            access=inputs.access.get(plain.name, "compact"),
            label=inputs.labels.get(plain.name, ""),
            range=Range(*inputs.ranges.get(plain.name, ())),
        )

    return Signature(
        arguments=tuple(map(argument, inputs.arguments)),
        results=tuple(_describe(name, result) for name, result in results.items()),
        scratch="1",
        temporaries=(),
        requirements=tuple(
            Requirement(formula(holds), message, tuple(map(formula, values)))
            for holds, message, values in inputs.requirements
        ),
        row_requirements=tuple(
            RowRequirement(formula(holds), message, formula(rows))
            for holds, message, _, rows in inputs.row_requirements
        ),
    )


def _describe(name: str, value: te.Tensor | tirx.Var) -> Parameter:
    shape = tuple(map(formula, value.shape)) if isinstance(value, te.Tensor) else None
    return Parameter(str(name), dtype_of(value), shape)


def _schedule_stages(function: tirx.PrimFunc, target: TargetSchedule) -> tirx.PrimFunc:
    """Inlines each `te.compute` stage, or spreads its loops over the hardware. Programs have done that themselves."""
    schedule = s_tir.Schedule(function)
    stored = set(function.params)
    for stage in schedule.get_child_blocks(schedule.get_sblock("root")):
        block = schedule.get(stage)
        if block.iter_vars and block.writes[0].source not in stored:
            schedule.compute_inline(stage)
        elif block.iter_vars:
            loops = schedule.get_loops(stage)
            spatial = sum(a.iter_type == a.DataPar for a in block.iter_vars)
            target.parallelize(schedule, loops[:spatial])
            if loops[spatial:]:  # TVM would start the sum in the loop's first iteration, which an empty loop lacks.
                schedule.decompose_reduction(stage, loops[spatial])
    return schedule.mod["main"]


def _truncate_divisions(body: tirx.Stmt) -> tirx.Stmt:
    """Operands are never negative, so the sign corrections that TVM adds to `//` and `%` would be wasted."""

    def rewrite(node: Expr) -> Expr:
        is_shift = isinstance(node.b, tirx.IntImm) and node.b.value.bit_count() == 1
        truncate = tirx.truncdiv if isinstance(node, tirx.FloorDiv) else tirx.truncmod
        return node if is_shift else truncate(node.a, node.b)

    return tvm_ffi.structural_map(body, ((tirx.FloorDiv, tirx.FloorMod), rewrite))


def _bare_bfloat16_addresses(body: tirx.Stmt) -> tirx.Stmt:
    """Where a target lacks bfloat16, TVM widens every load of one, even a load whose address is all that is wanted."""

    def rewrite(store: tirx.BufferStore) -> tirx.Stmt:
        call = store.value
        if not isinstance(call, Call) or call.op.name != "tirx.address_of" or dtype_of(call.args[0]) != "bfloat16":
            return store
        if not all(isinstance(i, tirx.IntImm) and i.value == 0 for i in call.args[0].indices):
            return store
        with ir.aside() as statements:
            bits = ir.at_address("bits", call.args[0].source.data, "uint16")
            ir.include(tirx.BufferStore(store.buffer, ir.address(bits[0]), store.indices))
        return statements.get()

    return tvm_ffi.structural_map(body, (tirx.BufferStore, rewrite))


def _loosen_parameters(function: tirx.PrimFunc, inputs: Inputs) -> tirx.PrimFunc:
    """Drops TVM's assumption that arrays are compact and 64-byte aligned. Callers align only to one element."""
    arguments = zip(function.params, inputs.arguments, strict=False)
    strides = {parameter: inputs.strides.get(argument.name) for parameter, argument in arguments}
    buffers = [parameter for parameter in function.params if tirx.is_buffer_var(parameter)]
    return substitute(function, {buffer: _loosened(buffer, buffer.ty.shape, strides.get(buffer)) for buffer in buffers})


def _loosened(buffer: tirx.Buffer, shape: list[Expr], strides: list[tirx.Var] | None = None) -> tirx.Buffer:
    dtype, name = str(buffer.ty.dtype), buffer.name
    return tirx.decl_buffer(shape, dtype, name, strides=strides, data_alignment=bits_of(dtype) // 8, layout=None)


def _share_scratch(function: tirx.PrimFunc, count: int) -> tuple[tirx.PrimFunc, Expr]:
    """Replaces the last `count` parameters by parts of one array, and returns its length."""
    word = bits_of(SCRATCH_DTYPE) // 8
    split = len(function.params) - count
    parameters, temporaries = list(function.params)[:split], list(function.params)[split:]
    sizes = [product(*buffer.ty.shape, bits_of(str(buffer.ty.dtype)) // 8) for buffer in temporaries]
    lengths = [tirx.ceildiv(size, _ALIGNMENT) * (_ALIGNMENT // word) for size in sizes]
    total = sum(lengths, cast(1, "int64"))  # Never empty, so that it always has an address.
    scratch = tirx.decl_buffer([total], SCRATCH_DTYPE, "scratch", data_alignment=word, layout=None)
    with ir.aside() as body:
        # A pointer moves on from part to part, because TVM takes seconds to simplify a sum of all the lengths.
        rest = scratch
        parts = {}
        for buffer, length in zip(temporaries, lengths, strict=True):
            parts[buffer] = _loosened(buffer, [ir.host_let(extent) for extent in buffer.ty.shape])
            ir.alias(parts[buffer], rest[0])
            start, rest = rest[length], _loosened(scratch, [1])
            ir.alias(rest, start)
        ir.include(substitute(function.body, parts))
    return tirx.PrimFunc([*parameters, scratch], body.get(), attrs=function.attrs), total
