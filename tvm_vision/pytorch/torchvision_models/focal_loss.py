"""RetinaNet's sigmoid focal loss, with an alpha of 0.25 and a gamma of 2.

Let z be a logit, negated where its class is the anchor's own, and p its sigmoid. Let a be alpha for the own class, and
1 - alpha for the others. Then

    loss = a * p^2 * softplus(z)
    d loss / d z = a * p^2 * (p + (1 - p) * 2 * softplus(z))

The logits are as large as the finest features, so both are computed together and in place, with no one-hot targets.
"""

from typing import Any

import torch
from torch.nn import functional

_ALPHA = 0.25


class FocalLoss(torch.autograd.Function):
    """The weighted sum over logits [B, N, C]. `labels`, `is_positive` and `weights` are [B, N]."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, labels: torch.Tensor, is_positive: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        own = _OwnClass(labels[..., None], is_positive[..., None])
        signed = own.scale(logits.to(weights.dtype, copy=True), -1)
        entropy = functional.softplus(signed)
        probability = signed.sigmoid_()
        focus = (probability * ((1 - _ALPHA) * weights)[..., None]).mul_(probability)
        own.scale(focus, _ALPHA / (1 - _ALPHA))
        loss = (focus * entropy).sum()
        if ctx.needs_input_grad[0]:
            slope = entropy.mul_(2).lerp_(entropy.new_ones(()), probability).mul_(focus)
            ctx.save_for_backward(own.scale(slope, -1))
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.saved_tensors[0] * gradient, None, None, None


class _OwnClass:
    """The entries of [B, N, C] that are a positive anchor's own class."""

    def __init__(self, labels: torch.Tensor, is_positive: torch.Tensor) -> None:
        self._labels = labels
        self._is_positive = is_positive

    def scale(self, values: torch.Tensor, factor: float) -> torch.Tensor:
        """In place."""
        entries = values.gather(2, self._labels)
        return values.scatter_(2, self._labels, (entries * factor).where(self._is_positive, entries))
