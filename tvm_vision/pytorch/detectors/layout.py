"""What depends only on the shape of a batch, and so is worked out once."""

import copy
import math
from types import SimpleNamespace
from typing import Any

import torch


class Layout:
    def __init__(self, tallest: int) -> None:
        self._tallest = tallest
        self._anchors: torch.Tensor | None = None

    def anchors(self, generator: Any, batch: torch.Tensor, features: list[torch.Tensor]) -> torch.Tensor:
        """[N, 4], from the model's own generator, and never in half precision."""
        if self._anchors is None:
            dtype = torch.promote_types(features[0].dtype, torch.float32)
            grids = [level.new_empty((0, *level.shape[-2:]), dtype=dtype) for level in features]
            one_image = SimpleNamespace(tensors=batch[:1], image_sizes=[batch.shape[-2:]])
            # A generator converts the tables that it holds, so a copy does the work.
            self._anchors = copy.copy(generator).forward(one_image, grids)[0].to(dtype)
        return self._anchors

    def scales(self, features: list[torch.Tensor]) -> list[float]:
        """For each level, the power of two that is nearest to its height over that of the tallest image."""
        return [2.0 ** round(math.log2(level.shape[-2] / self._tallest)) for level in features]
