"""The parts of an operator's definition.

A definition is a function `(inputs, schedule, **options) -> {name: te.Tensor}`. Its options are structural: each
combination is compiled to a separate module. Sizes and thresholds are run-time values, declared through `inputs`. Work
for which a target may have a hand-written kernel, such as a sort, is passed to `schedule` as a `Request`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from tvm import te, tirx

from tvm_vision.options import Access

from .expr import Expr, as_expr, select

Result = TypeVar("Result")
Results = dict[str, te.Tensor]
Definition = Callable[..., Results]

DEFINITIONS: dict[str, Definition] = {}
"""Every operator's definition, by name."""


def register(definition: Definition) -> Definition:
    """A decorator that registers a definition as an operator, named after the function."""
    if DEFINITIONS.get(definition.__name__):
        raise ValueError(f"there is already an operator called {definition.__name__!r}")
    DEFINITIONS[definition.__name__] = definition
    return definition


class Requirement(NamedTuple):
    """A condition on sizes. Its message has a `{}` for each of the values."""

    holds: Expr
    message: str
    values: tuple[Expr, ...]


class RowRequirement(NamedTuple):
    """A condition on the contents of tables, for each `row` below `rows`. Its message has a `{}` for the row."""

    holds: Expr
    message: str
    row: tirx.Var
    rows: Expr


class ScalarTable:
    """Scalar arguments indexed like a tensor [rows, columns]. The column has to be a compile-time constant."""

    def __init__(self, numbers: Sequence[Expr], columns: int) -> None:
        self._numbers = numbers
        self.shape = (len(numbers) // columns, columns)

    def __getitem__(self, index: tuple[Expr, int]) -> Expr:
        row, column = index
        value, *others = self._numbers[column :: self.shape[1]]
        for number, other in enumerate(others, 1):
            value = select(row == number, other, value)
        return value


class Inputs:
    """Collects an operator's arguments, in calling order, and the conditions that a call has to satisfy."""

    def __init__(self) -> None:
        self.arguments: list[te.Tensor | tirx.Var] = []
        self.requirements: list[Requirement] = []
        self.row_requirements: list[RowRequirement] = []
        self.access: dict[str, Access] = {}
        self.labels: dict[str, str] = {}
        self.strides: dict[str, list[tirx.Var]] = {}
        """The strides of each "strided" tensor, in elements, for a program that computes its own addresses."""
        self.ranges: dict[str, tuple[float | None, float | None, bool]] = {}
        """Each scalar's minimum, its maximum, and whether it may be NaN."""
        self._sizes: dict[str, tirx.Var] = {}

    def tensor(
        self, name: str, shape: Sequence[str | Expr], dtype: str, access: Access = "compact", *, label: str = ""
    ) -> te.Tensor:
        """A tensor argument. A string in `shape` names a symbolic size, which is equal wherever that name is used.

        `label` is its name in error messages, if the public function calls it something else.
        """
        extents = [self._sizes.setdefault(n, tirx.Var(n, "int32")) if isinstance(n, str) else n for n in shape]
        self.arguments.append(te.placeholder(extents, dtype, name))
        self.access[name] = access
        self.labels[name] = label
        if access == "strided":
            self.strides[name] = [tirx.Var(f"{name}_stride{axis}", "int32") for axis in range(len(shape))]
        return self.arguments[-1]

    def table(
        self,
        name: str,
        rows: str | int,
        columns: int,
        dtype: str | None,
        scalar_type: str,
        label: str = "",
        *,
        least: float | None = None,
    ) -> "te.Tensor | ScalarTable":
        """A small constant table. Without a `dtype` each number is a scalar argument, which saves a copy to the GPU.

        In that case a symbolic `rows` means one row.
        """
        if dtype:
            return self.tensor(name, [rows, columns], dtype, "constant", label=label)
        count = columns if isinstance(rows, str) else rows * columns
        return ScalarTable([self.scalar(f"{name}_{i}", scalar_type, least) for i in range(count)], columns)

    def require(self, holds: Expr, message: str, *values: Expr) -> None:
        """Refuses calls whose sizes do not meet a condition."""
        self.requirements.append(Requirement(as_expr(holds), message, tuple(map(as_expr, values))))

    def require_rows(self, rows: Expr, holds: Callable[[Expr], Expr], message: str) -> None:
        """Refuses calls unless `holds(row)` for each row below `rows`. It may read compact tensor arguments.

        The host can check only tables in its own memory, so the definition also has to request `CheckTables`.
        """
        row = tirx.Var("row", "int32")
        self.row_requirements.append(RowRequirement(as_expr(holds(row)), message, row, as_expr(rows)))

    def scalar(
        self, name: str, dtype: str, least: float | None = None, most: float | None = None, *, allows_nan: bool = False
    ) -> tirx.Var:
        """A scalar argument. A call is refused if it is outside the inclusive range, or NaN without `allows_nan`."""
        self.arguments.append(tirx.Var(name, dtype))
        self.ranges[name] = least, most, allows_nan
        return self.arguments[-1]

    def count(self, name: str, at_most: Expr = None, least: int = 0) -> Expr:
        """An integer argument that sizes a result. It is also clamped, because a graph calls `main` unchecked."""
        count = tirx.max(self.scalar(name, "int32", least), 0)
        return count if at_most is None else tirx.min(count, at_most)


class Request(ABC, Generic[Result]):
    """A piece of work that a target may implement in its own way, such as a sort. `compute` defines the result."""

    @abstractmethod
    def compute(self, schedule: "Schedule") -> Result:
        """The portable implementation, used on any target that has no program for this request.

        It consists of `te.compute` stages, of other requests, or of an `ir.Program` inside `schedule.each`.
        """


class Schedule(Protocol):
    """What a definition can ask of the target that it is being built for."""

    def __call__(self, request: Request[Result]) -> Result:
        """The request's result, from the target's own program if it has one, else from `request.compute`."""

    def each(self, count: Expr, is_small: Expr = None) -> Iterator[Expr]:
        """The outermost loop of an `ir.Program`. Its iterations may run in parallel, in any order.

        Where `is_small` holds, a CPU runs them on the calling thread, because starting a thread would take longer.
        """


Let = Callable[[Expr], Expr]
"""Evaluates an expression once, as `ir.let` does, so that a formula which uses it many times stays small."""
