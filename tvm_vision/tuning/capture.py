"""Saving the calls that a function makes, so that other processes can repeat them."""

import ctypes
import hashlib
import os
import pickle
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from tvm_vision.api.call import Launch, watched
from tvm_vision.compiler.cache import entry_folder, load_or_build
from tvm_vision.compiler.logs import size_of
from tvm_vision.compiler.targets import Target
from tvm_vision.compiler.tunables import Change, changes
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime import driver
from tvm_vision.runtime.place import ArrayPlace, dtype_name


class Tracker(NamedTuple):
    """TVM's RPC tracker, and the key and target of the servers to ask it for."""

    host: str
    port: int
    key: str
    target: Target


@attrs.frozen(eq=False)
class Workload:
    """One call of one module."""

    name: str
    variant: Variant
    """The variant with the default settings."""
    elements: int
    arguments: Path
    """A pickle of NumPy arrays and numbers."""
    witness: Path
    """The folder of the module that ran the call. Candidates have to reproduce its result."""
    gpu: int | None
    """The index of the GPU that it ran on, or None for the CPU."""
    target: Target
    """What to tune it for."""
    device: str

    @property
    def changes(self) -> list[Change]:
        return changes(self.variant, self.target)


def capture(function: Callable[[], object], name: str, folder: Path, tracker: Tracker | None) -> list[Workload]:
    """The calls that have something to tune, or else the first. With no `name`, each is named after its arguments."""
    found: dict[tuple[Any, ...], Workload] = {}

    def save(launch: Launch) -> None:
        place = launch.place
        elements = size_of(launch.arguments)
        variant = attrs.evolve(launch.variant, settings={})
        # Calls whose sizes have the same bit length share their settings, so the first represents them all.
        if not elements or (key := (variant, launch.target, elements.bit_length())) in found:
            return
        arguments = [_on_host(place, value) if hasattr(value, "shape") else value for value in launch.arguments]
        data = pickle.dumps(arguments)
        digest = hashlib.sha256(str(variant).encode() + data).hexdigest()[:8]
        (folder / digest).write_bytes(data)
        shapes = " ".join("x".join(map(str, value.shape)) for value in arguments if hasattr(value, "shape"))
        if launch.precompiled:
            load_or_build(launch.variant, launch.target)  # The witness has to be in the cache.
        found[key] = Workload(
            name or f"{variant.operator} {shapes} #{digest}",
            variant,
            elements,
            folder / digest,
            entry_folder(launch.variant, launch.target),
            place.gpu,
            *((tracker.target, tracker.key) if tracker else (launch.target, _device_name(place))),
        )

    with watched(save):
        function()
    if not found:
        raise ValueError("function: it called no operator on arrays that have elements, so there is nothing to tune")
    kept = [workload for workload in found.values() if workload.changes] or list(found.values())[:1]
    if not name or len(kept) == 1:
        return kept
    return [attrs.evolve(w, name=f"{name}, call {i} ({w.variant.operator})") for i, w in enumerate(kept, 1)]


def _on_host(place: ArrayPlace, array: Any) -> np.ndarray:
    """A contiguous copy on the host. It is made from the raw address, because no library exports bfloat16 to NumPy."""
    if isinstance(array, np.ndarray):
        return array.copy()
    array = place.compact("an argument", array)
    copy = np.empty(tuple(array.shape), dtype_name(array.dtype))
    if not copy.size:
        return copy
    if place.gpu is None:
        data: bytes | bytearray = ctypes.string_at(place.address(array), copy.nbytes)
    else:
        data = driver.download(place.gpu, place.address(array), copy.nbytes, place.stream())
    return np.frombuffer(data, copy.dtype).reshape(copy.shape)


def _device_name(place: ArrayPlace) -> str:
    return f"{platform.machine()}, {os.cpu_count()} cores" if place.gpu is None else driver.device_name(place.gpu)
