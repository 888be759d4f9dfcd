"""The public names. Each operator is its function from `api`, which steps aside when PyTorch has to see the call."""

import functools
from collections.abc import Callable
from typing import Any

from .api import OPERATORS
from .api.cascade.detect import PackedCascade
from .api.cascade.haar import haar_feature_set
from .api.checks import needs_gradient
from .api.hog.params import HogParams
from .api.kinds import is_differentiable
from .api.untraced import has_mode, is_compiling, is_jit_tracing, is_making_fx
from .compiler.tools import BuildError
from .detect.cascade import Cascade, cascade_detect
from .detect.cascade.training import train_cascade
from .detect.hog import hog_detect, load_hog
from .detect.models import Detector, Found
from .detect.onnx_model import OnnxDetector
from .families import Preprocessing
from .results import (
    Assignment,
    CascadeBoxes,
    Detections,
    HogBoxes,
    Poses,
    Proposals,
    Rescored,
    Segments,
    Sorted,
    Stumps,
)
from .runtime import load
from .runtime.place import NeedsDispatcher
from .tuning.calls import SettingsUsed, settings_used, tune
from .tuning.outcome import TuningOutcome

__all__ = [
    "Assignment",
    "BuildError",
    "Cascade",
    "Detections",
    "HogParams",
    "Poses",
    "Proposals",
    "Rescored",
    "Segments",
    "Sorted",
    "Stumps",
]
__all__ += ["cascade_detect", "haar_feature_set", "hog_detect", "load", "load_hog", "train_cascade"]
__all__ += ["CascadeBoxes", "HogBoxes", "PackedCascade"]
__all__ += ["Detector", "Found", "OnnxDetector", "Preprocessing"]
__all__ += ["SettingsUsed", "TuningOutcome", "settings_used", "tune"]
__all__ += list(OPERATORS)


def _visible_to_pytorch(function: Callable[..., Any]) -> Callable[..., Any]:
    """A direct call takes a fraction of the dispatcher's time, so it is made unless something watches or needs more."""
    name, first_name = function.__name__, function.__code__.co_varnames[0]
    has_gradient = is_differentiable(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not (
            is_compiling()
            or is_jit_tracing()
            or (has_mode(None) and is_making_fx())
            or (has_gradient and needs_gradient(arguments[0] if arguments else options.get(first_name)))
        ):
            try:
                return function(*arguments, **options)
            except NeedsDispatcher:
                pass
        from tvm_vision.pytorch import dispatch

        return dispatch(name, function, arguments, options)

    # PyTorch counts recompilations by code object, so each function needs its own. Pickle finds it by its module.
    call.__code__, call.__module__ = call.__code__.replace(co_name=name), __package__  # type: ignore[attr-defined]
    return call


globals().update({name: _visible_to_pytorch(function) for name, function in OPERATORS.items()})
