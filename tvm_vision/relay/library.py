"""A folder of compiled operators, with the public functions' interface on Relay expressions."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relay

from tvm_vision.api import OPERATORS
from tvm_vision.api.graph import GraphArray, GraphPlace
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.manifest import Manifest
from tvm_vision.runtime.signature import Signature

from .bridge import Bridge, static_shape
from .functions import register

_DEFAULT_OPTIONS = {"multi_label": True, "class_dtype": None, "has_num_classes": False, "channels_last": False}
"""The values of options that a call, or an entry of release 0.1.0, does not mention."""


class Library:
    """`library.proposal(...)` is `tvm_vision.proposal(...)` on Relay expressions, and so for each operator in it.

    `library[name]` is one entry of the manifest, which takes the arguments that are listed there.
    """

    def __init__(self, folder: Path) -> None:
        manifest = Manifest.read(folder)
        register(folder, manifest)
        self.folder, self.targets = folder, manifest.targets
        self.target = self.targets[0]
        self._bridges = {name: Bridge(manifest, name) for name in manifest.builds}
        self.operators = sorted({entry.operator for entry in manifest.entries.values()})

    def __getitem__(self, name: str) -> Bridge:
        return self._bridges[name]

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if operator not in OPERATORS:
            raise AttributeError(f"tvm_vision has no operator {operator!r}")
        return lambda *arguments, **options: RelayPlace(self).trace(OPERATORS[operator], arguments, options)

    def find(self, variant: Variant, argument_count: int) -> Bridge:
        """The entry for a variant. An option that the call leaves out may add arguments, hence their count."""
        options = json.loads(json.dumps(variant.options))
        wanted = _DEFAULT_OPTIONS | options
        for bridge in self._bridges.values():
            entry, own = bridge.entry, _DEFAULT_OPTIONS | bridge.entry.options
            is_same = entry.operator == variant.operator and own | wanted == own
            if is_same and len(entry.signature.arguments) == argument_count:
                return bridge
        settings = ",".join(f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in options.items())
        word = f"{variant.operator}_{len(self._bridges)}={variant.operator}:{settings.replace(' ', '')}"
        targets = " ".join(f"--target {target}" for target in self.targets)
        command = f"tvm-vision compile '{word}' {targets} -o '{self.folder}'"
        raise ValueError(f"{self.folder} lacks this form of {variant.operator}: add it with {command}")


def load(folder: str | os.PathLike[str]) -> Library:
    """Registers the operators in a folder. A process has to do so before it builds or runs a graph with them."""
    return Library(Path(folder))


class RelayPlace(GraphPlace):
    noun = "a Relay tensor"

    def __init__(self, library: Library) -> None:
        super().__init__()
        self._library = library

    def wrap(self, value: Any) -> Any:
        if not isinstance(value, relay.Expr):
            return value
        kind = relay.transform.InferTypeLocal(value)
        return GraphArray(self, value, static_shape("an argument", kind), kind.dtype)

    def signature(self, variant: Variant, argument_count: int) -> Signature:
        return self._library.find(variant, argument_count).entry.signature

    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        values = [argument.value if isinstance(argument, GraphArray) else argument for argument in arguments]
        return list(map(self.wrap, self._library.find(variant, len(values))(*values)))

    def from_numpy(self, values: np.ndarray) -> GraphArray:
        return self.wrap(relay.const(values, values.dtype.name))

    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray:
        is_same = tuple(shape) == array.shape
        return array if is_same else self.wrap(relay.reshape(array.value, tuple(shape), allowzero=True))

    def trim(self, array: GraphArray, count: GraphArray) -> GraphArray:
        """The graph executor has no sizes that depend on data, so every row stays. Those past the count hold -1."""
        return self.reshape(array, array.shape[1:])
