"""Compiled operators, ready to call."""

import functools
import os
from pathlib import Path
from typing import Any

import tvm_ffi

from .manifest import FILE_NAME, Entry, Manifest, ManifestError, checksum
from .places import Place, place_of
from .signature import Plan, Planner


class Operator:
    """One compiled module. Calling it allocates the results where the first argument lives, and returns them."""

    def __init__(self, folder: Path, entry: Entry) -> None:
        path = folder / entry.library
        if not os.path.isfile(path) or checksum(path) != entry.sha256:
            raise ManifestError(f"{path} is missing, or is not the library that the manifest describes")
        try:
            self._plan = functools.lru_cache(maxsize=256)(Planner(entry.signature))
        except (ValueError, SyntaxError, RecursionError) as error:
            raise ManifestError(f"cannot read {folder / FILE_NAME}: {error}") from error
        self.signature = entry.signature
        self.function: tvm_ffi.Function = tvm_ffi.load_module(str(path.absolute()))["main"]
        """Takes the arguments, the results and the scratch array, and allocates nothing."""
        # Thresholds do not change any size, so they are kept out of the plan's key.
        self._roles = [
            "shape" if p.shape is not None else "value" if "int" in p.dtype else None for p in self.signature.arguments
        ]

    def __call__(self, *arguments: Any, **named: Any) -> list[Any]:
        parameters = self.signature.arguments
        names = [parameter.name for parameter in parameters]
        if len(arguments) > len(names) or set(named) != set(names[len(arguments) :]):
            raise TypeError(f"expected the arguments {', '.join(names)}")
        given = [*arguments, *(named[name] for name in names[len(arguments) :])]
        place = place_of(given[0], names[0])
        for i, parameter in enumerate(parameters):
            if parameter.shape is not None:
                given[i], dtype = place.take(parameter.name, given[i])
                if dtype != parameter.dtype:
                    raise TypeError(f"{parameter.name}: this module was compiled for {parameter.dtype}, got {dtype}")
        return self.run(place, given)

    def plan(self, arguments: Any) -> Plan:
        """What `function` has to be given after these arguments."""
        roles = zip(self._roles, arguments, strict=True)
        return self._plan(tuple([a.shape if role == "shape" else role and a for role, a in roles]))

    def run(self, place: Place, arguments: Any) -> list[Any]:
        """A call whose arrays `place` has already taken."""
        plan = self.plan(arguments)
        results = [place.empty(shape, dtype) for shape, dtype in plan.results]
        values = *arguments, *results, place.scratch(*plan.scratch)
        place.launch(self.function, [place.stand_in(value) for value in values] if plan.has_empty_array else values)
        return results


def load(folder: str | os.PathLike[str]) -> dict[str, Operator]:
    """The operators in a folder that `tvm-vision compile` wrote, by name."""
    return {name: Operator(Path(folder), entry) for name, entry in Manifest.read(Path(folder)).entries.items()}
