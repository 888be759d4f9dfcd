"""Exact, fast detection operators for CUDA and CPU, written in Apache TVM.

Names are imported on first use, so that the command line and `tvm_vision.reference` start without TVM. Type
checkers read them from `__init__.pyi`.
"""

import importlib
import pkgutil
import sys
from typing import Any

from . import moved  # noqa: F401
from .lifetime import uninterrupted

__version__ = "0.2.0"

_SUBMODULES = [module.name for module in pkgutil.iter_modules(__path__)]


def _enable_tvms_gpu() -> None:
    if "tvm" in sys.modules:
        importlib.import_module(".compiler.nvrtc", __name__).load_cuda_runtime()


def __getattr__(name: str) -> Any:
    with uninterrupted():
        _enable_tvms_gpu()
        if name in _SUBMODULES:
            return importlib.import_module(f".{name}", __name__)
        public = importlib.import_module(".public", __name__)
    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(public, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_SUBMODULES, "__version__"]


_enable_tvms_gpu()
