"""What a CUDA graph has frozen of its layers: their attributes, hooks and submodules, and where their tensors are."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_TABLES = operator.attrgetter("__dict__", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_VALUES = operator.methodcaller("values")
_ADDRESS = operator.methodcaller("data_ptr")


class Snapshot:
    """It keeps the tensors' memory alive. Every call compares it, so that is done in flat loops that run in C."""

    def __init__(self, layers: Sequence[torch.nn.Module]) -> None:
        self._layers = list(layers)
        modules = {module: None for layer in layers if isinstance(layer, torch.nn.Module) for module in layer.modules()}
        self._tables = [table for module in modules for table in _TABLES(module)]
        self._lengths = list(map(len, self._tables))
        self._filled = list(itertools.compress(self._tables, self._lengths))
        self._values = list(self._current_values())
        self._tensors = [value for value in self._values if _has_address(value)]
        self._memory = [tensor.detach() for tensor in self._tensors]
        self._addresses = list(map(_ADDRESS, self._tensors))

    def matches(self, layers: Sequence[torch.nn.Module]) -> bool:
        """Whether nothing has been assigned, added or moved since. Values may have changed in place."""
        return (
            list(layers) == self._layers
            and list(map(len, self._tables)) == self._lengths
            and all(map(operator.is_, self._current_values(), self._values))
            and list(map(_ADDRESS, self._tensors)) == self._addresses
        )

    def _current_values(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(_VALUES, self._filled))


def _has_address(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not torch.nn.parameter.is_lazy(value)
