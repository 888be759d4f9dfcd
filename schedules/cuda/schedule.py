"""The CUDA schedule."""

from collections.abc import Iterator
from typing import ClassVar

import attrs
from tvm import s_tir, tirx

from tvm_vision.language.expr import Expr

from ..base import TargetSchedule
from .device import Device
from .primitives import launch
from .rewrites import rewrite

_THREADS = 256


@attrs.frozen
class CudaSchedule(TargetSchedule):
    arch: str
    multiprocessors: int | None = attrs.field(default=None, validator=attrs.validators.optional(attrs.validators.gt(0)))
    """The SM count of the GPU that will run the code. By default, that of a common GPU of the architecture."""

    programs: ClassVar = {}

    @property
    def device(self) -> Device:
        typical = Device.typical(self.arch)
        return attrs.evolve(typical, multiprocessors=self.multiprocessors or typical.multiprocessors)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return self.device.shared_bytes

    def each(self, count: Expr, is_small: Expr = None) -> Iterator[Expr]:
        return launch.each(count, _THREADS)

    def parallelize(self, schedule: s_tir.Schedule, loops: list[s_tir.schedule.LoopRV]) -> None:
        outer, inner = schedule.split(schedule.fuse(*loops), [None, _THREADS])
        schedule.bind(outer, "blockIdx.x")
        schedule.bind(inner, "threadIdx.x")

    def finish(self, body: tirx.Stmt) -> tirx.Stmt:
        return rewrite(body)
