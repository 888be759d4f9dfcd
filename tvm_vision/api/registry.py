"""The public functions that are one call of a module, and so can be part of any graph."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(function: Function) -> Function:
    """A decorator that exposes a function in `tvm_vision`, Relax, Relay and PyTorch, which reads its annotations."""
    if OPERATORS.setdefault(function.__name__, function) is not function:
        raise ValueError(f"there is already a public function called {function.__name__!r}")
    return function
