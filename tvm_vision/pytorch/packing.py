"""Any call of a public function as the arguments of one PyTorch schema. `torch.compile` traces `Packed.add`."""

import ast
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

SCHEMA = "(Tensor[] tensors, SymInt[] integers, Scalar[] reals, str layout) -> Tensor[]"


class Packed:
    """The tensors and numbers of a call, which may change from one run of a graph to the next."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []

    def add(self, value: Any) -> str:
        """Takes in a value, and returns its layout: a Python literal that says how to put it together again."""
        if value is None or isinstance(value, bool | str):
            return f"('literal', {value!r})"
        if isinstance(value, torch.Tensor):
            self.tensors.append(value.detach())
            return "('tensor',)"
        if isinstance(value, np.ndarray):
            self.tensors.append(torch.from_numpy(value))
            return "('numpy',)"
        if isinstance(value, int):
            self.integers.append(value)
            return "('integer',)"
        if isinstance(value, float):
            self.reals.append(value)
            return "('real',)"
        if isinstance(value, torch.dtype):
            return self.add(str(value).removeprefix("torch."))
        if isinstance(value, type):
            return self.add(value.__name__)
        if isinstance(value, list | tuple):
            return "('sequence', " + "".join([self.add(item) + ", " for item in value]) + ")"
        if isinstance(value, dict):
            return "('mapping', " + self.add(list(value.items())) + ")"
        kind = type(value)
        if not hasattr(kind, "__attrs_attrs__"):
            raise TypeError(f"expected tensors, numbers, strings and lists of them, got {kind.__name__}")
        fields = {field.name: getattr(value, field.name) for field in kind.__attrs_attrs__}
        return f"('record', {kind.__module__!r}, {kind.__name__!r}, {self.add(fields)})"


def unpack(packed: Sequence[Any], to_numpy: Callable[[torch.Tensor], np.ndarray]) -> Any:
    """The value that was added, from the arguments of the schema."""
    tensors, integers, reals, layout = packed
    sources = {"tensor": iter(tensors), "integer": map(int, integers), "real": map(float, reals)}

    def build(kind: str, *parts: Any) -> Any:
        match kind:
            case "literal":
                return parts[0]
            case "numpy":
                return to_numpy(build("tensor"))[()]
            case "sequence":
                return tuple(build(*part) for part in parts)
            case "mapping":
                return dict(build(*parts[0]))
            case "record":
                return getattr(importlib.import_module(parts[0]), parts[1])(**build(*parts[2]))
        return next(sources[kind])

    return build(*_parsed(layout))


_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)
