"""The inputs of one training step, as `GeneralizedRCNNTransform` prepares them, but with no synchronization."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvm_vision.api.training.steps import mask_targets
from tvm_vision.pytorch.cuda_graphs import Tensors

from .anchors import Anchors, Generator, shifted_cells
from .context import Context, by_name
from .images import Constants, overrides_forward, preprocess, unpacked
from .parts import is_stock
from .targets import Targets, checked_targets


class Step:
    targets: Targets
    """They are ready once `features` has been called."""

    def __init__(
        self,
        transform: Any,
        images: list[torch.Tensor],
        targets: Any,
        fields: Sequence[str],
        constants: Constants,
        cached_anchors: Callable[..., Anchors],
    ) -> None:
        targets = checked_targets(targets, images, fields)
        self.constant = constants.on(images[0].device)
        self._is_transformed = _needs_own_transform(transform, images, targets, fields)
        if self._is_transformed:
            image_list, targets = transform(images, targets)
            self._batch, self._resized_hw = unpacked(image_list)
            zooms = [(1.0, 1.0)] * len(images)
        else:
            self._batch, self._resized_hw = preprocess(transform, images, self.constant)
            pairs = zip(self._resized_hw, images, strict=True)
            zooms = [(width / image.shape[2], height / image.shape[1]) for (height, width), image in pairs]
        self.dtype = torch.promote_types(self._batch.dtype, torch.float32)
        """That of boxes and losses, which is never half precision."""
        self._given, self._zooms = targets, zooms
        self.tallest = max(height for height, _ in self._resized_hw)
        self._context = Context(cached_anchors, self.tallest, is_padded=False)

    @property
    def sizes(self) -> torch.Tensor:
        """[B, 2]: the width and height that each image has in the batch."""
        return self.constant(tuple((width, height) for height, width in self._resized_hw), torch.int32)

    def features(self, backbone: torch.nn.Module) -> Tensors:
        """The targets are prepared only once the backbone is queued, so that the GPU has work meanwhile."""
        maps = by_name(backbone(self._batch))
        self.targets = Targets(self._given, self._zooms, self.constant, self.dtype)
        return maps

    def anchors(self, generator: Generator, features: Sequence[torch.Tensor]) -> torch.Tensor:
        """[N, 4]."""
        if generator.shifts_cells and len(generator.module.cell_anchors) == len(features):
            return shifted_cells(generator, self._batch, features, self.constant, self.dtype)
        return self._context.anchors(generator, self._batch, features).to(self.dtype)

    def mask_targets(self, image: int, rois: torch.Tensor, matches: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
        """[K, 1, *size], for RoIs of one image. torchvision would resize all its masks, and keep them as bytes."""
        masks = self._given[image]["masks"]
        if self._is_transformed:
            return mask_targets(masks, rois, matches, masks.shape[1:], size)
        masks = masks.view(torch.uint8) if masks.dtype == torch.bool else masks.byte()
        return mask_targets(masks, rois, matches, self._resized_hw[image], size)


def _needs_own_transform(
    transform: Any, images: Sequence[torch.Tensor], targets: Sequence[Tensors], fields: Sequence[str]
) -> bool:
    """Whether it may do more to the targets, or less, than to scale them with their images."""
    if overrides_forward(transform) or not is_stock(transform, "resize"):
        return True
    if "masks" not in fields:
        return False
    pairs = zip(images, targets, strict=True)
    has_other_size = any(len(own["boxes"]) and own["masks"].shape[1:] != image.shape[1:] for image, own in pairs)
    return has_other_size or transform._skip_resize
