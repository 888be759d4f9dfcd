"""Recognizing the parts of a model whose work we do. They are known by name, so torchvision is never imported."""

import functools
import math
import sys
from typing import Any

_DENSE_STEPS = "forward", "eager_outputs", "postprocess_detections"
_REPLACED = {
    "GeneralizedRCNN": ("forward", "eager_outputs"),
    "RetinaNet": _DENSE_STEPS,
    "FCOS": _DENSE_STEPS,
    "SSD": _DENSE_STEPS,
    "RegionProposalNetwork": ("forward", "filter_proposals", "_get_top_n_idx"),
    "RoIHeads": ("forward", "postprocess_detections"),
    "MultiScaleRoIAlign": ("forward",),
    "LevelMapper": ("__call__",),
    "AnchorGenerator": ("forward",),
    "DefaultBoxGenerator": ("forward",),
    "BoxCoder": ("decode", "decode_single"),
    "BoxLinearCoder": ("decode",),
}
"""Each class's methods that we never call. Training replaces more, and checks those with `require_stock`."""


def recognize(path: str, part: Any, *kinds: str) -> str:
    """Which of torchvision's classes a part behaves as. If it is none of `kinds`, an error."""
    kind = kind_of(path, part, *kinds)
    require_stock(path, part, kind, *_REPLACED[kind])
    if has_hooks(part):
        raise ValueError(f"{path}: has a forward hook, which would never be called")
    return kind


def kind_of(path: str, part: Any, *kinds: str) -> str:
    """As `recognize`, for a part that may override methods."""
    kind = _base_name(part.__class__, kinds)
    if kind is None:
        raise TypeError(f"{path}: expected torchvision's {' or '.join(kinds)}, got {type(part).__name__}")
    return kind


def require_stock(path: str, part: Any, kind: str, *methods: str) -> None:
    """An error unless these methods, whose work we do, are those of torchvision's class `kind`."""
    for method in methods:
        if not is_stock(part, method):
            raise TypeError(f"{path}: expected {kind}'s own `{method}`, but this {type(part).__name__} has another")


def require_unpatched(module: str, *functions: str) -> None:
    """The same for the functions of a module in `torchvision.models.detection`."""
    name = f"torchvision.models.detection.{module}"
    for function in functions:
        if not is_stock(sys.modules[name], function):
            raise TypeError(f"{name}.{function}: has been replaced, and the replacement would never be called")


def is_stock(part: Any, method: str) -> bool:
    """Whether a method is torchvision's code. A subclass, the instance or a patch of the class may override it."""
    return getattr(getattr(part, method), "__globals__", {}).get("__name__", "").startswith("torchvision.")


def has_hooks(part: Any) -> bool:
    attributes = vars(part)
    return bool(attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"))


def coding_of(path: str, coder: Any, *kinds: str) -> tuple[str, tuple[float, ...]]:
    """The `coding` and `weights` that decode as a box coder does."""
    if recognize(path, coder, *kinds) == "BoxLinearCoder":
        if not coder.normalize_by_size:
            raise ValueError(f"{path}: expected normalize_by_size=True, got False")
        return "distances", (1, 1, 1, 1)
    if coder.bbox_xform_clip != math.log(1000 / 16):
        raise ValueError(f"{path}: expected a bbox_xform_clip of log(1000 / 16), got {coder.bbox_xform_clip}")
    weights = tuple(map(float, coder.weights))
    if len(weights) != 4 or not min(weights) > 0:
        raise ValueError(f"{path}.weights: expected four positive numbers, got {coder.weights!r}")
    return "deltas", weights


@functools.lru_cache(maxsize=256)
def _base_name(own: type, kinds: tuple[str, ...]) -> str | None:
    names = (base.__name__ for base in own.__mro__ if base.__module__.startswith("torchvision."))
    return next((name for name in names if name in kinds), None)
