"""A folder of compiled operators, with the public functions' interface on Relay expressions."""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relay

from tvm_vision.api import OPERATORS
from tvm_vision.api.graph import GraphArray, GraphPlace
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.elf import THIS_HOST
from tvm_vision.runtime.manifest import Manifest
from tvm_vision.runtime.signature import Signature

from .bridge import Bridge
from .functions import register
from .shapes import TensorType


class Library:
    """`library.proposal(...)` is `tvm_vision.proposal(...)` on Relay expressions, and so for each operator in it.

    `library[name]` is one entry of the manifest, which takes the arguments that are listed there.
    """

    def __init__(self, folder: Path) -> None:
        manifest = Manifest.read(folder)
        register(folder, manifest)
        self.folder = folder
        self.host = manifest.host
        self.targets = manifest.targets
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
        for bridge in self._bridges.values():
            is_variant = bridge.entry.serves(variant.operator, variant.options)
            if is_variant and len(bridge.entry.signature.arguments) == argument_count:
                return bridge
        command = ["tvm-vision", "compile", f"{variant.unique_name()}={variant.word()}"]
        command += [word for target in self.targets for word in ("--target", target)]
        command += [] if self.host == THIS_HOST else ["--host", self.host]
        command += ["-o", str(self.folder)]
        raise ValueError(f"{self.folder} lacks this variant of {variant.operator}: add it with {shlex.join(command)}")


def load(folder: str | os.PathLike[str]) -> Library:
    """Registers the operators in a folder. A process has to do so before it builds or runs a graph with them."""
    return Library(Path(folder))


class RelayPlace(GraphPlace):
    """In the shape of one of its arrays, None is a dynamic size."""

    noun = "a Relay tensor"

    def __init__(self, library: Library) -> None:
        super().__init__()
        self._library = library

    def wrap(self, value: Any) -> Any:
        """The public functions compute with sizes, so they need static ones."""
        if not isinstance(value, relay.Expr):
            return value
        inferred = relay.transform.InferTypeLocal(value)
        if relay.ty.is_dynamic(inferred):
            raise ValueError(f"an argument: expected a static shape, got {inferred}")
        return GraphArray(self, value, *TensorType.of(inferred))

    def signature(self, variant: Variant, argument_count: int) -> Signature:
        return self._library.find(variant, argument_count).entry.signature

    def emit(self, variant: Variant, arguments: Sequence[Any]) -> list[GraphArray]:
        bridge = self._library.find(variant, len(arguments))
        *types, _ = bridge.output_types(arguments)
        results = bridge(*(argument.value if isinstance(argument, GraphArray) else argument for argument in arguments))
        return [GraphArray(self, result, *own) for result, own in zip(results, types, strict=True)]

    def from_numpy(self, values: np.ndarray) -> GraphArray:
        return GraphArray(self, relay.const(values, values.dtype.name), values.shape, values.dtype.name)

    def reshape(self, array: GraphArray, shape: Sequence[Any]) -> GraphArray:
        if tuple(shape) == array.shape:
            return array
        sizes = [-1 if size is None else size for size in shape]
        if sizes.count(-1) > 1:
            raise ValueError(f"expected at most one dynamic size, got the shape {list(array.shape)}")
        return GraphArray(self, relay.reshape(array.value, sizes, allowzero=True), tuple(shape), array.dtype)

    def transpose(self, array: GraphArray, axes: Sequence[int]) -> GraphArray:
        if list(axes) == sorted(axes):
            return array
        return GraphArray(self, relay.transpose(array.value, axes), tuple(array.shape[i] for i in axes), array.dtype)

    def cast(self, array: GraphArray, dtype: str) -> GraphArray:
        return array if array.dtype == dtype else GraphArray(self, relay.cast(array.value, dtype), array.shape, dtype)

    def trim(self, array: GraphArray, count: GraphArray) -> GraphArray:
        """The graph executor has no data-dependent sizes, so every row stays. Those past the count hold -1."""
        return self.reshape(array, array.shape[1:])
