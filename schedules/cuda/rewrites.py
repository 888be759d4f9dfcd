"""The last pass over a CUDA program: it preserves IEEE rounding, and emits selects without branches."""

import math
import struct
from functools import partial
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from tvm_vision.language.expr import Expr, dtype_of

_ROUNDED = {"float32": "__f{}_rn", "float64": "__d{}_rn"}
_CHOOSE = "template <class A, class B> __device__ inline auto choose(bool c, A a, B b) { return c ? a : b; }\n"


def rewrite(body: tirx.Stmt) -> tirx.Stmt:
    """Only kernels are rewritten: the host has none of CUDA's intrinsics."""
    return tvm_ffi.structural_map(body, [(tirx.For, _scheduled_kernel), (tirx.AttrStmt, _hand_written_kernel)])


def _with_exact_rounding(kernel: tirx.Stmt) -> tirx.Stmt:
    rules = [
        (tirx.Mul, partial(_rounded, "mul")),
        (tirx.Div, partial(_rounded, "div")),
        (tirx.FloatImm, _exact_constant),
        (ir.Call, _math),
    ]
    return tvm_ffi.structural_map(kernel, rules)


def _rounded(operation: str, node: Expr) -> Expr:
    """nvcc never fuses or approximates these intrinsics, not even under the fast math that stock TVM asks for."""
    if (dtype := dtype_of(node)) not in _ROUNDED:
        return node
    return tirx.call_pure_extern(dtype, _ROUNDED[dtype].format(operation), node.a, node.b)


def _exact_constant(constant: tirx.FloatImm) -> Expr:
    """TVM writes a float64 with 15 decimal places. One that needs more is given by its bits."""
    value = constant.value
    if dtype_of(constant) != "float64" or math.isnan(value) or float(f"{value:.15f}") == value:
        return constant
    return tirx.reinterpret("float64", tirx.const(*struct.unpack("q", struct.pack("d", value)), "int64"))


def _math(call: ir.Call) -> Expr:
    name = call.op.name
    dtype = dtype_of(call)
    if name == "tirx.address_of" and dtype == "uint64":
        return tirx.call_pure_extern(dtype, "(size_t)", tirx.address_of(call.args[0]))
    if name == "tirx.sqrt":
        return tirx.call_pure_extern(dtype, _ROUNDED[dtype].format("sqrt"), *call.args)
    if name == "tirx.fma":
        return tirx.call_pure_extern(dtype, "fmaf" if dtype == "float32" else "fma", *call.args)
    if name == "tirx.sigmoid" and dtype == "float32":
        denominator = tirx.call_pure_extern(dtype, "__expf", -call.args[0]) + 1
        return tirx.call_pure_extern(dtype, "__fdividef", tirx.const(1, dtype), denominator)
    return call


def _scheduled_kernel(loop: tirx.For) -> tirx.Stmt:
    """Skips the launch of an empty grid, for which TVM would run one block."""
    is_grid = loop.thread_binding is not None and loop.thread_binding.thread_tag == "blockIdx.x"
    return tirx.IfThenElse(loop.extent > 0, _with_exact_rounding(loop), None) if is_grid else loop


def _hand_written_kernel(scope: tirx.AttrStmt) -> tirx.Stmt:
    """Turns selects into `?:`. TVM would write an `if`, across which nvcc moves no load, so loads could not overlap."""
    if scope.attr_key != "hand_threaded":
        return scope
    return tvm_ffi.structural_map(_with_exact_rounding(scope), [(tirx.Select, _select), (ir.Call, _either_load)])


def _choose(condition: Expr, yes: Expr, no: Expr, dtype: Any) -> Expr:
    return cuda_func_call("choose", condition, yes, no, source_code=_CHOOSE, return_type=dtype)


def _select(node: tirx.Select) -> Expr:
    return _choose(node.condition, node.true_value, node.false_value, dtype_of(node))


def _either_load(call: ir.Call) -> Expr:
    """A choice between loads of global memory becomes one load, from a choice of addresses."""
    if call.op.name != "prim.if_then_else":
        return call
    yes, no = map(_address, call.args[1:])
    if yes is None or no is None:
        return call
    return tirx.call_extern(dtype_of(call), "*", _choose(call.args[0], yes, no, yes.ty))


def _address(value: Expr) -> Expr | None:
    if isinstance(value, ir.TensorLoad) and value.source.scope() == "global":
        return tirx.address_of(value)
    is_either = isinstance(value, ir.Call) and value.op.name == "tirx.call_extern" and value.args[0].value == "*"
    return value.args[1] if is_either else None
