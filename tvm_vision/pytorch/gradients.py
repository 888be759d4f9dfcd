"""The autograd formulas of the differentiable operators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tvm_vision.api import checks

_LEVEL_OPTIONS = "sampling_ratio", "aligned", "canonical_scale", "canonical_level"


class Formula(NamedTuple):
    """An operator is differentiable in its first argument, through its first result."""

    remember: Callable[[Any, dict[str, Any], Any], None]
    """Takes autograd's context, the arguments by name, and the results."""
    backward: Callable[[Any, torch.Tensor], Any]


def _remember_order(ctx: Any, given: dict[str, Any], results: tuple[torch.Tensor, ...]) -> None:
    ctx.shape = given["x"].shape
    ctx.axis = given["axis"] if given["dim"] is None else given["dim"]
    ctx.save_for_backward(results[1])


def _unsort(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
    """Each value's gradient goes back to where the value came from."""
    return gradient.new_zeros(ctx.shape).scatter(ctx.axis, ctx.saved_tensors[0].long(), gradient)


def _remember_level(ctx: Any, given: dict[str, Any], pooled: torch.Tensor) -> None:
    _remember_levels(ctx, given | {"features": [given["input"]], "scales": [float(given["spatial_scale"])]}, pooled)


def _remember_levels(ctx: Any, given: dict[str, Any], _: torch.Tensor) -> None:
    """The features are not kept. Their gradients get their layout, which the layers before them expect."""
    features = given["features"]
    finest = features[0]
    is_channels_last = not finest.is_contiguous() and finest.is_contiguous(memory_format=torch.channels_last)
    ctx.options = {
        "batch_size": finest.shape[0],
        "heights": [level.shape[2] for level in features],
        "widths": [level.shape[3] for level in features],
        "scales": given["scales"],
        "layout": "NHWC" if is_channels_last else "NCHW",
        **{name: given[name] for name in _LEVEL_OPTIONS if name in given},
    }
    boxes = given["boxes"]
    ctx.save_for_backward(*(boxes if isinstance(boxes, list | tuple) else [boxes]))


def _unpool_level(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
    return _unpool_levels(ctx, gradient)[0]


def _unpool_levels(ctx: Any, gradient: torch.Tensor) -> list[torch.Tensor]:
    checks.detached("the gradient of RoIAlign", gradient)
    levels = torch.ops.tvm_vision.roi_align_backward.default(gradient, list(ctx.saved_tensors), **ctx.options)
    return [level.permute(0, 3, 1, 2) if ctx.options["layout"] == "NHWC" else level for level in levels]


FORMULAS = {
    "multiscale_roi_align": Formula(_remember_levels, _unpool_levels),
    "roi_align": Formula(_remember_level, _unpool_level),
    "sort": Formula(_remember_order, _unsort),
    "topk": Formula(_remember_order, _unsort),
}
