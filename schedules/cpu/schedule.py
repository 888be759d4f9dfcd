"""The CPU schedule."""

from collections.abc import Iterator
from typing import ClassVar

import attrs
import tvm_ffi
from tvm import s_tir, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, as_expr, dtype_of, substitute

from ..base import TargetSchedule
from .workers import serial_or_parallel


@attrs.frozen
class CpuSchedule(TargetSchedule):
    programs: ClassVar = {}

    def each(self, count: Expr, is_small: Expr = None) -> Iterator[Expr]:
        return serial_or_parallel(as_expr(count), is_small, ir.loop(count), ir.parallel(count))

    def parallelize(self, schedule: s_tir.Schedule, loops: list[s_tir.schedule.LoopRV]) -> None:
        # The innermost loop stays whole, for LLVM to vectorize.
        schedule.parallel(schedule.fuse(*loops[: max(len(loops) - 1, 1)]))

    def finish(self, body: tirx.Stmt) -> tirx.Stmt:
        return _on_stack(tvm_ffi.structural_map(body, [(tirx.Mul, _unfused), ((tirx.Add, tirx.Sub), _wrapping)]))


def _on_stack(body: tirx.Stmt) -> tirx.Stmt:
    """Gives local arrays the "global" scope, the only one in which TVM puts a small array on the CPU's stack."""
    moved = {}

    def move(allocation: tirx.AllocBuffer) -> None:
        buffer = allocation.buffer
        moved[buffer] = tirx.decl_buffer(buffer.ty.shape, str(buffer.ty.dtype), buffer.name, layout=None)

    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, move))
    return substitute(body, moved)


def _unfused(product: Expr) -> Expr:
    """Fences a float product, which TVM and LLVM would otherwise contract with the following sum into an FMA."""
    dtype = dtype_of(product)
    if not dtype.startswith("float"):
        return _wrapping(product)
    return tirx.call_llvm_pure_intrin(dtype, "llvm.arithmetic.fence", product)


def _wrapping(node: Expr) -> Expr:
    """Makes uint32 arithmetic wrap. TVM marks it `nuw`, which lets LLVM assume that it never does.

    It is done in 64 bits and truncated, which LLVM turns back into the 32-bit instruction without that mark.
    """
    dtype = dtype_of(node)
    if not dtype.startswith("uint32"):
        return node
    wide = dtype.replace("uint32", "int64" if isinstance(node, tirx.Sub) else "uint64")
    return tirx.Cast(dtype, type(node)(tirx.Cast(wide, node.a), tirx.Cast(wide, node.b)))
