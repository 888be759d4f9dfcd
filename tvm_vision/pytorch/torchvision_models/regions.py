"""The boxes that a head runs on."""

from typing import Self

import torch


class Regions:
    """RoIs [B, M, 5], of which each image's first `count` are real.

    Unless `is_padded`, the heads skip the others. On a GPU that synchronizes.
    """

    def __init__(self, rois: torch.Tensor, count: torch.Tensor, is_padded: bool) -> None:
        self._is_real = None
        if not is_padded:
            rois = rois[:, : max(1, *count.tolist())]
            self._is_real = are_below(count, rois.shape[1])
        self._shape = rois.shape[:2]
        self.boxes = rois[..., 1:]
        self.count = count
        self.rois = self.flattened(rois)
        """[K, 5], as `roi_align` takes them."""

    @classmethod
    def around(cls, boxes: torch.Tensor, count: torch.Tensor, is_padded: bool) -> Self:
        return cls(as_rois(boxes), count, is_padded)

    def flattened(self, values: torch.Tensor) -> torch.Tensor:
        """From [B, M, ...], the rows [K, ...] that the heads run on."""
        return values.flatten(0, 1) if self._is_real is None else values[:, : self._shape[1]][self._is_real]

    def by_image(self, rows: torch.Tensor) -> torch.Tensor:
        """The inverse of `flattened`. It may leave out rows that are padding in every image."""
        shape = *self._shape, *rows.shape[1:]
        if self._is_real is None:
            return rows.reshape(shape)
        return rows.new_zeros(shape).index_put_((self._is_real,), rows)


def as_rois(boxes: torch.Tensor) -> torch.Tensor:
    """[B, M, 5]: boxes [B, M, 4], each after the index of its image."""
    images = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    return torch.cat([images[:, None, None].expand(*boxes.shape[:2], 1), boxes], 2)


def are_below(count: torch.Tensor, length: int) -> torch.Tensor:
    """[B, length]: whether each index is below its image's count."""
    return torch.arange(length, dtype=count.dtype, device=count.device) < count[:, None]
