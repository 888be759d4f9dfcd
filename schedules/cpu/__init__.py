"""The CPU schedule."""

from collections.abc import Iterator
from typing import ClassVar

import attrs
import tvm_ffi
from tvm import s_tir, tirx

from tvm_vision.ops.cascade import CascadeHits
from tvm_vision.ops.definition import Tabulate
from tvm_vision.ops.expr import Expr, dtype_of, substitute
from tvm_vision.ops.grouping import Group
from tvm_vision.ops.haar import HaarFeatures
from tvm_vision.ops.hog import Descriptors, Hits, Scores
from tvm_vision.ops.hog_blocks import Blocks
from tvm_vision.ops.integral import Integral, TiltedIntegral
from tvm_vision.ops.pyramid import Pyramid
from tvm_vision.ops.sorting import Sort
from tvm_vision.ops.stumps import BestSplits
from tvm_vision.ops.suppression import MergeClasses, Suppress, SuppressClasses

from .. import ir
from ..base import TargetSchedule
from ..grouping import group
from ..tables import tabulate
from . import cascade, haar, hog, hog_blocks, integral, pyramid, sort, stumps, suppress


@attrs.frozen
class CpuSchedule(TargetSchedule):
    programs: ClassVar = {
        Pyramid: pyramid.pyramid,
        Group: lambda request, _: group(request, ir.loop),
        Blocks: hog_blocks.blocks,
        Descriptors: hog.descriptors,
        Scores: hog.scores,
        Hits: hog.hits,
        Integral: integral.integral,
        TiltedIntegral: integral.tilted_integral,
        HaarFeatures: haar.haar_features,
        BestSplits: stumps.best_splits,
        CascadeHits: cascade.cascade_hits,
        Sort: sort.sort,
        Suppress: suppress.suppress,
        SuppressClasses: suppress.suppress_classes,
        MergeClasses: suppress.merge_classes,
        Tabulate: tabulate,
    }

    def each(self, count: Expr) -> Iterator[Expr]:
        return ir.parallel(count)

    def place(self, schedule: s_tir.Schedule, loops: list[s_tir.schedule.LoopRV]) -> None:
        # The innermost loop stays whole, for LLVM to vectorise.
        schedule.parallel(schedule.fuse(*loops[: max(len(loops) - 1, 1)]))

    def finish(self, body: tirx.Stmt) -> tirx.Stmt:
        return _on_stack(tvm_ffi.structural_map(body, (tirx.Mul, _unfused)))


def _on_stack(body: tirx.Stmt) -> tirx.Stmt:
    """On the CPU, TVM puts a small array on the stack only if its scope is the global one."""
    moved = {}

    def move(allocation: tirx.AllocBuffer) -> None:
        buffer = allocation.buffer
        moved[buffer] = tirx.decl_buffer(buffer.ty.shape, str(buffer.ty.dtype), buffer.name, layout=None)

    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, move))
    return substitute(body, moved)


def _unfused(product: Expr) -> Expr:
    """Both TVM and LLVM would otherwise join a float product and the sum that it feeds."""
    dtype = dtype_of(product)
    return tirx.call_llvm_pure_intrin(dtype, "llvm.arithmetic.fence", product) if dtype.startswith("float") else product
