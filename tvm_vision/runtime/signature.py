"""A compiled operator's parameters, what it requires of them, and the sizes of what a call has to allocate."""

import ast
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

SCRATCH_DTYPE = "int64"
MAX_ELEMENTS = 2_000_000_000
"""Kernels index with 32 bits, and leave a margin for a tile that reaches past the end."""

Shape = tuple[int, ...]

_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.UnaryOp, ast.USub, ast.Load)
_LOGIC = (ast.IfExp, ast.BoolOp, ast.boolop, ast.Not, ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_FUNCTIONS = {"min": min, "max": max}


class Range(NamedTuple):
    """The values that a scalar may have. The defaults allow any, as libraries compiled without ranges do."""

    least: float | None = None
    most: float | None = None
    allows_nan: bool = True

    def check(self, name: str, value: float) -> None:
        if value != value and not self.allows_nan:
            raise ValueError(f"{name}: expected a number, got nan")
        if self.least is not None and value < self.least:
            raise ValueError(f"{name}: expected at least {self.least}, got {value}")
        if self.most is not None and value > self.most:
            raise ValueError(f"{name}: expected at most {self.most}, got {value}")


class Parameter(NamedTuple):
    name: str
    dtype: str
    shape: tuple[str, ...] | None
    """A formula for each axis, or None for a scalar. A bare name is a size that an argument supplies."""
    access: str = "compact"
    """A tensor may also be "strided", or a "constant": finite numbers that may come from the host."""
    label: str = ""
    range: Range = Range()

    @property
    def called(self) -> str:
        """What messages call it."""
        return self.label or self.name


class Requirement(NamedTuple):
    """A formula that has to hold, and a message with a `{}` for each further formula."""

    holds: str
    message: str
    values: tuple[str, ...]


class RowRequirement(NamedTuple):
    """A formula on the contents of tables, which a module's host code checks for each `row` below `rows`."""

    holds: str
    message: str
    """It has a `{}` for the row."""
    rows: str


class Plan(NamedTuple):
    """The shapes and types of what `main` has to be given after a call's arguments."""

    results: list[tuple[Shape, str]]
    scratch: tuple[Shape, str]


class Signature(NamedTuple):
    """The compiled function takes the arguments, then the results, then the scratch array."""

    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    scratch: str
    """The length of the scratch array."""
    temporaries: tuple[str, ...]
    """The sizes of the arrays within it."""
    requirements: tuple[Requirement, ...] = ()
    row_requirements: tuple[RowRequirement, ...] = ()
    """Only the compiler needs these, so they are not read back from a manifest."""

    def symbols(self) -> dict[str, tuple[int, int | None]]:
        """Where each name in the formulas gets its value: an argument's number, and an axis unless it is scalar."""
        found: dict[str, tuple[int, int | None]] = {}
        for number, argument in enumerate(self.arguments):
            if argument.shape is None and "int" in argument.dtype:
                found[argument.name] = number, None
            for axis, size in enumerate(argument.shape or ()):
                if size.isidentifier():
                    found.setdefault(size, (number, axis))
        return found

    def check(self, arguments: Sequence[Any]) -> dict[str, int]:
        """Raises what is wrong with a call's sizes, and returns the symbols' values. A graph's symbols pass."""
        known: dict[str, int] = {}
        for parameter, argument in zip(self.arguments, arguments, strict=True):
            if parameter.shape is None:
                if isinstance(argument, int | float):
                    parameter.range.check(parameter.called, argument)
                known |= {parameter.name: int(argument)} if isinstance(argument, int) else {}
                continue
            check_shape(parameter.called, argument.shape, [_expected(size, known) for size in parameter.shape])
            check_size(parameter.called, argument.shape)
            sizes = zip(parameter.shape, argument.shape, strict=True)
            known = {name: size for name, size in sizes if name.isidentifier() and type(size) is int} | known
            self._check_requirements(known)
        self._check_requirements(known)
        for result in self.results:
            check_size(f"the result {result.name}", [_expected(size, known) for size in result.shape or ()])
        for size in self.temporaries:
            check_size("the working memory for these sizes", [_expected(size, known)])
        return known

    def plan(self, arguments: Sequence[Any]) -> Plan:
        """Checks a call whose sizes are all known."""
        known = self.check(arguments)
        results = [(tuple(evaluate(size, known) for size in r.shape or ()), r.dtype) for r in self.results]
        return Plan(results, ((evaluate(self.scratch, known),), SCRATCH_DTYPE))

    def allocation(self, allocators: Sequence[Callable[..., Any] | None]) -> Callable[[Sequence[Any]], list[Any]]:
        """A function of the arguments that checks nothing, and gives `allocator(*shape)` or None for each result."""
        shapes = [result.shape or () for result in self.results]
        sizes = {size: size if size.isalnum() else f"_{i}" for i, size in enumerate(itertools.chain(*shapes))}
        used = {name for size in sizes for name in _compile(size).co_names}
        steps = [
            f"{name} := _[{number}]" + f".shape[{axis}]" * (axis is not None)
            for name, (number, axis) in self.symbols().items()
            if name in used
        ]
        steps += [f"{name} := ({size})" for size, name in sizes.items() if name != size]
        names = {f"_new{i}": allocator for i, allocator in enumerate(allocators)}
        results = [
            f"_new{i}({', '.join(map(sizes.__getitem__, shape))})" if allocators[i] else "None"
            for i, shape in enumerate(shapes)
        ]
        steps.append(f"[{', '.join(results)}]")
        return eval(f"lambda _: ({', '.join(steps)},)[-1]", {"__builtins__": _FUNCTIONS, **names})

    def validate(self) -> None:
        """For one that was read from a file: its formulas have to be integer arithmetic on its symbols."""
        formulas = [size for parameter in self.arguments + self.results for size in parameter.shape or ()]
        formulas += [self.scratch, *self.temporaries, *(f for r in self.requirements for f in (r.holds, *r.values))]
        known = {*self.symbols(), *_FUNCTIONS}
        for formula in formulas:
            if unknown := set(_compile(formula).co_names) - known:
                raise ValueError(f"{formula!r} has the unknown name {min(unknown)!r}")

    def _check_requirements(self, known: dict[str, int]) -> None:
        for holds, message, values in self.requirements:
            if not _expected(holds, known):
                parts = zip(message.split("{}"), [*(_expected(value, known) for value in values), ""], strict=False)
                raise ValueError("".join(f"{text}{value}" for text, value in parts))


def evaluate(formula: str, values: dict[str, Any]) -> Any:
    return eval(_compile(formula), {"__builtins__": _FUNCTIONS}, values)


def differ(size: Any, wanted: Any) -> bool:
    """Sizes in a graph may be symbols. Those are compared when the graph runs."""
    return type(size) is int and type(wanted) is int and size != wanted


def check_shape(name: str, found: Sequence[Any], expected: Sequence[Any]) -> None:
    """In `expected`, a string stands for any size."""
    if len(found) != len(expected) or any(map(differ, found, expected)):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, expected))}], got {list(found)}")


def check_size(name: str, shape: Sequence[Any]) -> None:
    if all(isinstance(size, int) for size in shape) and max(math.prod(shape), *shape, 0) > MAX_ELEMENTS:
        raise ValueError(f"{name}: expected at most {MAX_ELEMENTS:,} elements, got shape {list(shape)}")


def _expected(formula: str, known: dict[str, int]) -> int | str:
    """Its value if that is known, and otherwise a letter for it."""
    with contextlib.suppress(NameError):
        return evaluate(formula, known)
    return formula[0].upper() if formula.isidentifier() else "?"


@functools.lru_cache(maxsize=4096)
def _compile(formula: str) -> Any:
    tree = ast.parse(formula, mode="eval")
    for node in ast.walk(tree.body):
        if not (
            isinstance(node, (*_ARITHMETIC, *_LOGIC, ast.Name))
            or (isinstance(node, ast.Constant) and type(node.value) is int)
            or (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _FUNCTIONS)
        ):
            raise ValueError(f"{formula!r} is not a formula")
    return compile(tree, "<formula>", "eval")
