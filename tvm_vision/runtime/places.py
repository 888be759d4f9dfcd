"""Finding the place of an array."""

import sys
from collections.abc import Callable
from typing import Any

from .libraries import CuPyPlace, NumPyPlace, TorchPlace, TvmPlace
from .place import Array, ArrayPlace, NeedsDispatcher

_LIBRARIES: list[tuple[str, str, Callable[[Any], ArrayPlace]]] = [
    ("numpy", "ndarray", lambda device: NumPyPlace()),
    ("torch", "Tensor", TorchPlace),
    ("cupy", "ndarray", CuPyPlace),
    ("tvm_ffi", "Tensor", TvmPlace),
]
_places: dict[tuple[Any, Any], ArrayPlace] = {}
"""By library and device, and again by the type of array and device."""


def place_of(array: Array, name: str) -> Any:
    """The `Place` of an argument, which messages call `name`. A list is on the host, with NumPy's arrays."""
    try:
        device = array.device
        return _places[type(array), getattr(device, "id", device)]
    except (KeyError, AttributeError, TypeError):
        return _find(array, name)


def register_library(module: str, kind: str, make: Callable[[Any], ArrayPlace]) -> None:
    """Adds the arrays of the class `kind` in `module`. `make` gives the place of a device."""
    _LIBRARIES.append((module, kind, make))


def _find(array: Array, name: str) -> Any:
    if hasattr(array, "graph_place"):
        return array.graph_place
    if isinstance(array, list | tuple) and "numpy" in sys.modules:
        array = sys.modules["numpy"].empty(0)
    for library, kind, make in _LIBRARIES:
        if sys.modules.get(library) and isinstance(array, base := getattr(sys.modules[library], kind)):
            if getattr(type(array), "__torch_dispatch__", None) is not getattr(base, "__torch_dispatch__", None):
                raise NeedsDispatcher(f"{name}: expected a tensor with memory of its own, got a {type(array).__name__}")
            device = getattr(array.device, "id", array.device)
            place = _places.get((library, device)) or _places.setdefault((library, device), make(device))
            return _places.setdefault((type(array), device), place)
    raise TypeError(f"{name}: expected a NumPy, PyTorch, CuPy or TVM array, got {type(array).__name__}")
