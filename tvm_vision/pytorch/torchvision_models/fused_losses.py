"""A class loss and a box loss from one call of ours, as one node of autograd's graph."""

from collections.abc import Callable
from typing import Any

import torch

from .selection import of_one_type


def fused_losses(
    function: Callable[..., list[torch.Tensor]], logits: torch.Tensor, deltas: torch.Tensor, *arguments: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """`function(logits, deltas, *arguments)` gives the two losses, each [1], and then the gradient of each."""
    return _FusedLosses.apply(function, arguments, *of_one_type([logits, deltas]))


class _FusedLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, arguments: tuple[Any, ...], logits: torch.Tensor, deltas: torch.Tensor) -> Any:
        class_loss, box_loss, for_logits, for_deltas = function(logits, deltas, *arguments)
        ctx.save_for_backward(for_logits, for_deltas.view_as(deltas))
        ctx.set_materialize_grads(False)
        return class_loss.squeeze_(), box_loss.squeeze_()  # Autograd would forbid changing a view in place.

    @staticmethod
    def backward(ctx: Any, *weights: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """The gradients are scaled before autograd rounds them to half precision, as loss scaling needs."""
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph: the losses of an accelerated model have no second derivative")
        pairs = zip(ctx.saved_tensors, weights, strict=True)
        return None, None, *(None if weight is None else gradient * weight for gradient, weight in pairs)
