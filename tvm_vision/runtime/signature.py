"""A compiled operator's parameters, and the sizes of what a call has to allocate."""

import ast
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

SCRATCH_DTYPE = "int64"
MAX_ELEMENTS = 2_000_000_000
"""Kernels index with 32 bits, and leave room for a tile that reaches past the end."""

Shape = tuple[int, ...]

_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.UnaryOp, ast.USub, ast.Load)
_LOGIC = (ast.IfExp, ast.BoolOp, ast.boolop, ast.Not, ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_FUNCTIONS = {"min": min, "max": max}


class Parameter(NamedTuple):
    name: str
    dtype: str
    shape: tuple[str, ...] | None
    """A formula for each axis, or None for a scalar. A bare name is a size that an argument supplies."""


class Signature(NamedTuple):
    """The compiled function takes the arguments, then the results, then the scratch array."""

    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    scratch: str
    """The length of the scratch array."""
    temporaries: tuple[str, ...]
    """The sizes of the arrays within it."""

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


class Plan(NamedTuple):
    """What one call needs."""

    results: list[tuple[Shape, str]]
    """The shape and type of each."""
    scratch: tuple[Shape, str]
    has_empty_array: bool


class Planner:
    """Evaluates a signature's formulas."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._symbols = signature, signature.symbols()
        groups = [result.shape or () for result in signature.results] + [(signature.scratch,), signature.temporaries]
        self._evaluate = _compile(list(self._symbols), groups)

    def __call__(self, sizes: Sequence[Any]) -> Plan:
        """The plan, from each argument's shape or integer value."""
        for argument, size in zip(self._signature.arguments, sizes, strict=True):
            if argument.shape is not None:
                if len(size) != len(argument.shape):
                    raise ValueError(f"{argument.name}: expected shape [{', '.join(argument.shape)}], got {list(size)}")
                check_size(argument.name, size)
        values = [sizes[number] if axis is None else sizes[number][axis] for number, axis in self._symbols.values()]
        *shapes, scratch, temporaries = self._evaluate(*values)
        for result, shape in zip(self._signature.results, shapes, strict=True):
            check_size(f"the result {result.name}", shape)
        check_size("the working memory for these sizes", [max(temporaries, default=0)])
        results = [(shape, result.dtype) for shape, result in zip(shapes, self._signature.results, strict=True)]
        has_empty_array = any(isinstance(shape, tuple) and 0 in shape for shape in (*sizes, *shapes))
        return Plan(results, (scratch, SCRATCH_DTYPE), has_empty_array)


def check_size(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS or max(shape, default=0) > MAX_ELEMENTS:
        raise ValueError(f"{name}: expected at most {MAX_ELEMENTS:,} elements, got shape {list(shape)}")


def _compile(names: list[str], groups: list[tuple[str, ...]]) -> Callable[..., tuple[Shape, ...]]:
    """A function from the names' values to a tuple for each group of formulas. Only integer arithmetic gets through."""
    for formula in (formula for group in groups for formula in group):
        for node in ast.walk(ast.parse(formula, mode="eval").body):
            if not (
                isinstance(node, _ARITHMETIC + _LOGIC)
                or (isinstance(node, ast.Constant) and type(node.value) is int)
                or (isinstance(node, ast.Name) and (node.id in names or node.id in _FUNCTIONS))
                or (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _FUNCTIONS)
            ):
                raise ValueError(f"{formula!r} is not a formula of {', '.join(names)}")
    if not all(name.isidentifier() for name in names):
        raise ValueError(f"{names} are not all names")
    tuples = "".join("(" + "".join(f"({formula})," for formula in group) + ")," for group in groups)
    return eval(f"lambda {', '.join(names)}: ({tuples})", {"__builtins__": _FUNCTIONS})
