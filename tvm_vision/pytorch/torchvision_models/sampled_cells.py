"""An RPN head's outputs at the sampled cells, which are all that its losses read.

The gradient is 0 at all other cells. torchvision's default head sees 3 x 3 cells, so it can run again on those patches
alone, and then needs no backward pass over the whole feature maps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tvm_vision.api.training.steps import gather_patches, gather_patches_backward

from .parts import has_hooks
from .selection import of_one_type
from .two_stage import Outputs

_PATCH_CELLS = 9


def outputs_at(
    cells: torch.Tensor, head: Any, features: Sequence[torch.Tensor], outputs: Outputs
) -> list[torch.Tensor]:
    """Logits [B, S, A] and deltas [B, S, 4A] at cells [B, S], where `outputs` are the head's on the whole maps."""
    all_cells = sum(level.shape[2] * level.shape[3] for level in features)
    if cells.shape[1] * _PATCH_CELLS <= all_cells and _is_default(head):
        return _on_patches(head, features, cells)
    return [_gathered(levels, cells) for levels in outputs]


def _gathered(levels: Sequence[torch.Tensor], cells: torch.Tensor) -> torch.Tensor:
    joined = torch.cat([level.flatten(2) for level in levels], 2)
    return joined.gather(2, cells[:, None].expand(-1, joined.shape[1], -1)).mT


def _on_patches(head: Any, features: Sequence[torch.Tensor], cells: torch.Tensor) -> list[torch.Tensor]:
    hidden = _as_linear(head.conv[0][0], _Patches.apply(cells, *of_one_type(features))).relu()
    return [_as_linear(layer, hidden) for layer in (head.cls_logits, head.bbox_pred)]


def _as_linear(convolution: nn.Conv2d, patches: torch.Tensor) -> torch.Tensor:
    return functional.linear(patches, convolution.weight.flatten(1), convolution.bias)


def _is_default(head: Any) -> bool:
    """Whether it is an `RPNHead` of depth 1, with nothing replaced and no hook."""
    if type(head).__name__ != "RPNHead":
        return False
    modules = list(head.modules())
    kinds = [type(module).__name__ for module in modules[1:]]
    return (
        kinds == ["Sequential", "Conv2dNormActivation", "Conv2d", "ReLU", "Conv2d", "Conv2d"]
        and all(map(_is_unchanged, modules))
        and _is_plain(head.conv[0][0], 3)
        and _is_plain(head.cls_logits, 1)
        and _is_plain(head.bbox_pred, 1)
    )


def _is_unchanged(module: nn.Module) -> bool:
    is_watched = has_hooks(module) or module._backward_hooks or module._backward_pre_hooks
    source = getattr(module.forward, "__globals__", {}).get("__name__", "")
    return not is_watched and source.startswith(("torch.nn.modules.", "torchvision.models."))


def _is_plain(layer: nn.Module, side: int) -> bool:
    """Whether it is a dense convolution over `side` x `side` cells, which keeps the size of a map by zero padding."""
    if type(layer) is not nn.Conv2d:
        return False
    geometry = layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.groups, layer.padding_mode
    return geometry == ((side, side), (side // 2, side // 2), (1, 1), (1, 1), 1, "zeros")


class _Patches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cells: torch.Tensor, *features: torch.Tensor) -> torch.Tensor:
        ctx.grids = [level.shape[2:] for level in features]
        ctx.save_for_backward(cells)
        return gather_patches(features, cells)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (cells,) = ctx.saved_tensors
        return None, *gather_patches_backward(gradient.unflatten(2, (-1, _PATCH_CELLS)), cells, ctx.grids)
