"""The CUDA schedule."""

from collections.abc import Iterator
from typing import ClassVar

import attrs
from tvm import s_tir, tirx

from tvm_vision.ops.cascade import CascadeHits
from tvm_vision.ops.definition import Tabulate
from tvm_vision.ops.expr import Expr
from tvm_vision.ops.grouping import Group
from tvm_vision.ops.haar import HaarFeatures
from tvm_vision.ops.hog import Descriptors, Hits, Scores
from tvm_vision.ops.hog_blocks import Blocks
from tvm_vision.ops.integral import Integral, TiltedIntegral
from tvm_vision.ops.pyramid import Pyramid
from tvm_vision.ops.region import Region
from tvm_vision.ops.sorting import Sort
from tvm_vision.ops.stumps import BestSplits
from tvm_vision.ops.suppression import MergeClasses, Suppress, SuppressClasses

from ..base import TargetSchedule
from ..grouping import group
from ..tables import tabulate
from . import cascade, classes, haar, hog, hog_blocks, integral, merge, pyramid, region, sort, stumps, suppress, threads
from .rewrites import rewrite

_THREADS = 256
_SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227, "sm_110": 227}


@attrs.frozen
class CudaSchedule(TargetSchedule):
    arch: str

    programs: ClassVar = {
        Pyramid: pyramid.pyramid,
        Group: lambda request, schedule: group(request, schedule.each),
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
        SuppressClasses: classes.suppress_classes,
        MergeClasses: merge.merge_classes,
        Region: region.region,
        Tabulate: tabulate,
    }

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return _SHARED_KIB.get(self.arch.rstrip("af"), 99) * 1024

    def each(self, count: Expr) -> Iterator[Expr]:
        return threads.each(count, _THREADS)

    def place(self, schedule: s_tir.Schedule, loops: list[s_tir.schedule.LoopRV]) -> None:
        outer, inner = schedule.split(schedule.fuse(*loops), [None, _THREADS])
        schedule.bind(outer, "blockIdx.x")
        schedule.bind(inner, "threadIdx.x")

    def finish(self, body: tirx.Stmt) -> tirx.Stmt:
        return rewrite(body)
