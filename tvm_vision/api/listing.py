"""A short Python function, put together a line at a time. Straight code runs several times faster than a loop would."""

import functools
import itertools
from collections.abc import Callable
from typing import Any


class Listing:
    """The body runs if all `conditions` hold. Values enter by `bind`, so listings that are alike share their code."""

    def __init__(self, *parameters: str) -> None:
        self.conditions: list[str] = []
        self.body: list[str] = []
        self.values: dict[str, Any] = {}
        self._parameters, self._numbers = parameters, itertools.count()

    def bind(self, value: Any) -> str:
        """A name for a value."""
        name = self.variable()
        self.values[name] = value
        return name

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def assign(self, formula: str) -> str:
        """Adds a line to the body, and returns the name of its result."""
        name = self.variable()
        self.body.append(f"{name} = {formula}")
        return name

    def function(self) -> Callable[..., Any]:
        source = (
            f"def close({', '.join(self.values)}):\n"
            f"    def listing({', '.join(self._parameters)}):\n"
            f"        if {' and '.join(self.conditions)}: {'; '.join(self.body)}\n"
            f"    return listing"
        )
        return _compile(source)(*self.values.values())


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> Callable[..., Callable[..., Any]]:
    names: dict[str, Any] = {}
    exec(source, names)
    return names["close"]
