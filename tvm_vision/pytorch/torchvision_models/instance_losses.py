"""The losses of an R-CNN's mask and keypoint heads, which run on the positive RoIs alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from .step import Step

_UNSEEN = -1
"""The heatmap cell of a keypoint that is invisible or outside its RoI."""


class Positives(NamedTuple):
    """The rows of all images, one image after another."""

    counts: list[int]
    rois: torch.Tensor
    labels: torch.Tensor
    matches: torch.Tensor

    def by_image(self) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """The index, RoIs and matches of each image that has any."""
        rows = zip(self.rois.split_with_sizes(self.counts), self.matches.split_with_sizes(self.counts), strict=True)
        return ((image, *own) for image, own in enumerate(rows) if self.counts[image])


def mask_loss(logits: torch.Tensor, positives: Positives, step: Step) -> torch.Tensor:
    """With no positives it is 0, and still gives every parameter a gradient, as `DistributedDataParallel` expects."""
    if not len(logits):
        return logits.sum().to(step.dtype)
    _, classes, height, width = logits.shape
    step.targets.check(classes)
    expected = torch.cat([step.mask_targets(*own, (height, width)) for own in positives.by_image()])
    own_class = logits.gather(1, positives.labels.view(-1, 1, 1, 1).expand(-1, 1, height, width))
    return functional.binary_cross_entropy_with_logits(own_class.to(step.dtype), expected)


def keypoint_loss(logits: torch.Tensor, positives: Positives, step: Step) -> torch.Tensor:
    """The mean cross-entropy over the keypoints that are visible and inside their RoI, or 0 if there are none."""
    if not len(logits):
        return logits.sum().to(step.dtype)
    height, width = logits.shape[2:]
    if height != width:
        raise ValueError(f"model.roi_heads.keypoint_predictor: expected square heatmaps, got {height} x {width}")
    cells = torch.cat([_heatmap_cells(step, *own, width) for own in positives.by_image()]).flatten()
    heatmaps = logits.reshape(-1, height * width).to(step.dtype)
    total = functional.cross_entropy(heatmaps, cells, ignore_index=_UNSEEN, reduction="sum")
    return total / (cells != _UNSEEN).sum().clamp(min=1)


def _heatmap_cells(step: Step, image: int, rois: torch.Tensor, matches: torch.Tensor, side: int) -> torch.Tensor:
    """[K, keypoints]: each keypoint's flat index in its RoI's heatmap. One on the far edge is in the last cell."""
    keypoints = step.targets.given[image]["keypoints"][matches]
    points = keypoints[..., :2] * step.targets.zoom[image, :, :2]
    near, far = rois[:, None, 1:].split(2, -1)
    cells = ((points - near) * (side / (far - near))).floor().masked_fill(points == far, side - 1)
    is_seen = ((cells >= 0) & (cells < side)).all(2) & (keypoints[..., 2] > 0)
    return (cells[..., 1] * side + cells[..., 0]).where(is_seen, _UNSEEN).long()
