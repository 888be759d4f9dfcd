"""What a detector needs in one call, besides its tensors."""

from collections.abc import Callable, Sequence

import torch

from tvm_vision.pytorch.cuda_graphs import Tensors

from .anchors import Anchors, Generator


class Context:
    def __init__(self, cached_anchors: Callable[..., Anchors], tallest: int, is_padded: bool) -> None:
        self.tallest = tallest
        """The greatest height of the resized images."""
        self.is_padded = is_padded
        """Whether the heads run on a fixed number of boxes, so that nothing synchronizes."""
        self._cached_anchors = cached_anchors
        self._anchors: Anchors | None = None
        """A CUDA graph keeps its context, so these last as long as it does."""

    def anchors(self, generator: Generator, batch: torch.Tensor, features: Sequence[torch.Tensor]) -> torch.Tensor:
        """[N, 4], and never in half precision."""
        if self._anchors is None:
            grids = tuple(level.shape[-2:] for level in features)
            dtype = torch.promote_types(features[0].dtype, torch.float32)
            self._anchors = self._cached_anchors(generator, batch.shape[-2:], grids, dtype, features[0].device)
        return self._anchors()


def by_name(features: torch.Tensor | Tensors) -> Tensors:
    """A backbone's feature maps."""
    return {"0": features} if isinstance(features, torch.Tensor) else features
