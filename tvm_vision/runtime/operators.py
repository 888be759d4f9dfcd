"""Compiled operators, ready to call."""

import os
from pathlib import Path
from typing import Any

from .fit import Gpu
from .manifest import Entry, Manifest, describe_targets
from .module import Module
from .place import ArrayPlace, Runner
from .places import place_of

_INT32 = 2**31 - 1


class Operator:
    """An entry of a folder, with its library for each target.

    Calling it allocates the results where the first argument lives, and runs the library that fits that device.
    """

    def __init__(self, folder: Path, *builds: Entry) -> None:
        self._modules = [Module(folder, entry) for entry in builds]
        self.signature = builds[0].signature
        self._runners: dict[ArrayPlace, Runner] = {}

    @property
    def function(self) -> Any:
        """The first library's `main`, a `tvm_ffi.Function` of the arguments, the results and the scratch array."""
        return self._modules[0].functions["main"]

    def __call__(self, *arguments: Any, **named: Any) -> list[Any]:
        parameters = self.signature.arguments
        names = [parameter.name for parameter in parameters]
        if len(arguments) > len(names) or set(named) != set(names[len(arguments) :]):
            raise TypeError(f"expected the arguments {', '.join(names)}")
        given = [*arguments, *(named[name] for name in names[len(arguments) :])]
        place = place_of(given[0], names[0])
        for i, parameter in enumerate(parameters):
            if parameter.shape is None:
                given[i] = _scalar(parameter.name, given[i], is_integer="int" in parameter.dtype)
                continue
            given[i], dtype = place.take(parameter.name, given[i])
            if dtype != parameter.dtype:
                raise TypeError(f"{parameter.name}: this module was compiled for {parameter.dtype}, got {dtype}")
        if place not in self._runners:
            self._runners[place] = self.runner(place)
        return self._runners[place].run(given)

    def runner(self, place: ArrayPlace) -> Runner:
        return self.choose(place.gpu).runner(place)

    def choose(self, index: int | None) -> Module:
        """The library for the CUDA device with this number, or for the CPU."""
        gpu = None if index is None else Gpu.at(index)
        for module in self._modules:
            if module.entry.needs.are_met(module.entry.target, gpu):
                return module
        builds = [module.entry for module in self._modules]
        device = f"cuda:{index} ({gpu})" if gpu else "the CPU"
        raise ValueError(f"{builds[0].operator} was not compiled for {device}, only for {describe_targets(builds)}")


def load(folder: str | os.PathLike[str]) -> dict[str, Operator]:
    """The operators in a folder that `tvm-vision compile` wrote, by name.

    Args:
        folder: The one that holds the manifest. A `ManifestError` says what is wrong with it.
    """
    return {name: Operator(Path(folder), *builds) for name, builds in Manifest.read(Path(folder)).builds.items()}


def _scalar(name: str, value: Any, is_integer: bool) -> int | float:
    try:
        return max(min(value.__index__(), _INT32), -_INT32) if is_integer else value.__float__()
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name}: expected {'an integer' if is_integer else 'a number'}, got {value!r}") from None
