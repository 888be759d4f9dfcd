"""torchvision's `Matcher` and `BalancedPositiveNegativeSampler`, as our operators' arguments."""

from typing import Any, Self

import attrs
import torch

from tvm_vision.api import checks
from tvm_vision.api.training.steps import Matching, Sampling

from .parts import kind_of, require_stock
from .selection import limit_of
from .targets import Targets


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
        high = checks.real(f"{path}.high_threshold", matcher.high_threshold)
        low = checks.real(f"{path}.low_threshold", matcher.low_threshold)
        if low > high:
            raise ValueError(f"{path}.low_threshold: expected at most high_threshold, which is {high}, got {low}")
        return cls(high, low, bool(matcher.allow_low_quality_matches))

    def against(self, targets: Targets) -> Matching:
        return Matching(targets.count, self.high, self.low, self.allow_low_quality)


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

    def draw(self, images: int, boxes: int, device: torch.device) -> Sampling:
        """The random numbers for one sample, from PyTorch's generator."""
        random = torch.empty(images, min(self.size, boxes), dtype=torch.int64, device=device).random_()
        return Sampling(random, self.most_positives)
