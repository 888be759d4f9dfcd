"""What the CUDA and CPU schedules have in common: answering requests, and the hooks that lowering calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import attrs
from tvm import s_tir, tirx

from tvm_vision.ops.definition import Request
from tvm_vision.ops.expr import Expr

Config = TypeVar("Config")
Result = TypeVar("Result")


@attrs.frozen
class TargetSchedule(ABC):
    """Turns a definition's stages and requests into loops and kernels for one kind of target."""

    programs: ClassVar[Mapping[type, Callable[[Any, Any], Any]]]
    """For each type of request, the function that answers it, given the request and the schedule."""

    configs: tuple[Any, ...] = attrs.field(default=(), kw_only=True)
    """Settings that replace the defaults, at most one of each class."""

    def config(self, kind: type[Config]) -> Config:
        return next((config for config in self.configs if isinstance(config, kind)), kind())

    def __call__(self, request: Request[Result]) -> Result:
        program = self.programs.get(type(request))
        return program(request, self) if program else request.compute()

    @abstractmethod
    def each(self, count: Expr) -> Iterator[Expr]:
        """In a program, a loop whose iterations are independent and spread over the hardware."""

    @abstractmethod
    def place(self, schedule: s_tir.Schedule, loops: list[s_tir.schedule.LoopRV]) -> None:
        """The default rule: spreads the spatial loops of an ordinary `te.compute` stage over the hardware."""

    @abstractmethod
    def finish(self, body: tirx.Stmt) -> tirx.Stmt:
        """Rewrites the scheduled body so that this target's compiler keeps the arithmetic as it was defined."""
