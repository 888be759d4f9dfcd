"""torchvision's `Matcher` and `BalancedPositiveNegativeSampler`, for a whole batch, with fixed shapes."""

from typing import Any, NamedTuple, Self

import attrs
import torch

from tvm_vision.api import checks
from tvm_vision.api.sort.sorting import topk
from tvm_vision.api.training.matching import match_boxes

from .parts import kind_of, require_stock
from .selection import limit_of
from .targets import Targets

BACKGROUND = -1
IGNORED = -2
"""The matches of a box that has no target."""

_CHOSEN = 1 << 30
"""The sampling key of a chosen positive. Random keys are lower, and of 30 bits, so that ties are too rare to matter."""


@attrs.frozen
class Matcher:
    high: float
    low: float
    allow_low_quality: bool

    @classmethod
    def of(cls, path: str, matcher: Any) -> Self:
        if (kind := kind_of(path, matcher, "Matcher", "SSDMatcher")) != "Matcher":
            raise TypeError(f"{path}: expected torchvision's Matcher, got {kind}")
        require_stock(path, matcher, kind, "__call__", "set_low_quality_matches_")
        return cls(matcher.high_threshold, matcher.low_threshold, bool(matcher.allow_low_quality_matches))

    def __call__(self, boxes: torch.Tensor, targets: Targets) -> torch.Tensor:
        """[B, N] for boxes [N, 4] or [B, N, 4]: a target's index, `BACKGROUND` or `IGNORED`."""
        options = {"allow_low_quality": self.allow_low_quality}
        return match_boxes(boxes, targets.boxes, targets.count, self.high, self.low, **options)


class Sample(NamedTuple):
    """Each [B, S]. An image's positives come first, then its negatives, and then padding."""

    indices: torch.Tensor
    is_positive: torch.Tensor
    is_real: torch.Tensor


@attrs.frozen
class Sampler:
    size: int
    most_positives: int

    @classmethod
    def of(cls, path: str, sampler: Any) -> Self:
        require_stock(path, sampler, kind_of(path, sampler, "BalancedPositiveNegativeSampler"), "__call__")
        size = limit_of(f"{path}.batch_size_per_image", sampler.batch_size_per_image, 1)
        fraction = checks.real(f"{path}.positive_fraction", sampler.positive_fraction)
        if not 0 <= fraction <= 1:
            raise ValueError(f"{path}.positive_fraction: expected a number from 0 to 1, got {fraction}")
        return cls(size, int(size * fraction))

    def __call__(self, is_positive: torch.Tensor, is_negative: torch.Tensor) -> Sample:
        """A uniform sample of each image's positives, filled up with one of its negatives: the highest random keys.

        Other boxes get negative keys. Those are random too, because top-k is fastest without ties.
        """
        boxes = is_positive.shape[1]
        random = torch.randint(1, _CHOSEN, is_positive.shape, dtype=torch.int32, device=is_positive.device)
        excluded = -random
        keys = random.where(is_negative, excluded)
        if self.most_positives:
            best, indices = topk(random.where(is_positive, excluded), min(self.most_positives, boxes))
            keys.scatter_(1, indices, keys.gather(1, indices).masked_fill_(best > 0, _CHOSEN))
        best, indices = topk(keys, min(self.size, boxes))
        return Sample(indices, best == _CHOSEN, best > 0)


def gather_rows(rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """[B, S, K], from each image's rows [B, N, K] and indices [B, S]."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))
