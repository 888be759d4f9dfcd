"""What the CUDA and CPU schedules have in common: dispatching requests, and the hooks that lowering calls."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import attrs
from tvm import s_tir, tirx

from tvm_vision.language.definition import Request
from tvm_vision.language.expr import Expr

Config = TypeVar("Config")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[[Any, Any], Any])


@attrs.frozen
class TargetSchedule(ABC):
    """Turns a definition's stages and requests into loops and kernels for one kind of target."""

    programs: ClassVar[dict[type, Callable[[Any, Any], Any]]]
    """The target's own function `(request, schedule) -> result` for a type of request. Others use `compute`."""

    settings: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict, kw_only=True, hash=False)
    """Values from a tuning log, by the name of a config class and then of its field."""
    _consulted: dict[Any, None] = attrs.field(factory=dict, kw_only=True, eq=False)

    @classmethod
    def program(cls, request: type[Request]) -> Callable[[Function], Function]:
        """A decorator that registers a function as this target's program for one type of request."""

        def register(function: Function) -> Function:
            cls.programs[request] = function
            return function

        return register

    def config(self, kind: type[Config]) -> Config:
        """A config with this schedule's `settings` applied. A value that is not in its `search_space` is ignored."""
        self._consulted[kind] = None
        values = {}
        for field, logged in self.settings.get(kind.__name__, {}).items():
            if known := [
                value for value in getattr(kind, "search_space", {}).get(field, ()) if _as_json(value) == logged
            ]:
                values[field] = known[0]
            else:
                warnings.warn(
                    f"a tuning log's {kind.__name__}.{field} = {logged!r} is unknown, and ignored", stacklevel=1
                )
        return kind(**values)

    def changes(self) -> list[tuple[str, str, Any]]:
        """After lowering: (class, field, value) for each non-default value in the search spaces that were consulted."""
        return [
            (kind.__name__, field, _as_json(value))
            for kind in self._consulted
            for field, values in getattr(kind, "search_space", {}).items()
            for value in values
            if value != getattr(kind(), field)
        ]

    def __call__(self, request: Request[Result]) -> Result:
        program = self.programs.get(type(request))
        return program(request, self) if program else request.compute(self)

    @abstractmethod
    def each(self, count: Expr, is_small: Expr = None) -> Iterator[Expr]:
        """A loop of independent iterations, run in parallel."""

    @abstractmethod
    def parallelize(self, schedule: s_tir.Schedule, loops: list[s_tir.schedule.LoopRV]) -> None:
        """The default `s_tir` rule: parallelizes the spatial loops of an ordinary `te.compute` stage."""

    @abstractmethod
    def finish(self, body: tirx.Stmt) -> tirx.Stmt:
        """Rewrites the scheduled body so that this target's compiler keeps the arithmetic as it was defined."""


def _as_json(value: Any) -> Any:
    """A config's value as JSON has it."""
    if attrs.has(type(value)):
        value = attrs.astuple(value, recurse=False)
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value
