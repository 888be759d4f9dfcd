"""The thresholds and limits by which a part of a model selects boxes, as our operators' options."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import torch

from tvm_vision.api import checks
from tvm_vision.runtime.signature import MAX_ELEMENTS


@attrs.frozen
class Selection:
    score_threshold: float
    iou_threshold: float
    limit: int
    """torchvision keeps `boxes[:limit]`, so a negative one counts from the end."""

    @classmethod
    def of(cls, path: str, part: Any, limit: int) -> Self:
        score_threshold = checks.real(f"{path}.score_thresh", part.score_thresh)
        return cls(score_threshold, checks.real(f"{path}.nms_thresh", part.nms_thresh, 0.0), limit)

    def capacity(self, candidates: int = MAX_ELEMENTS) -> int:
        """The rows for each image in the results. There is at least one, and none that no candidate could fill."""
        return max(1, candidates if self.limit < 0 else min(self.limit, candidates))

    def options(self, candidates: int) -> dict[str, Any]:
        thresholds = {"score_threshold": self.score_threshold, "iou_threshold": self.iou_threshold}
        return thresholds | {"max_output": self.capacity(candidates)}

    def kept(self, count: torch.Tensor) -> torch.Tensor:
        """How many of an operator's rows count."""
        if self.limit > 0:
            return count
        return (count + self.limit).clamp(min=0) if self.limit else torch.zeros_like(count)


def limit_of(path: str, value: Any, least: int = -MAX_ELEMENTS) -> int:
    """None and infinity mean no limit."""
    if value is None or checks.real(path, value) >= MAX_ELEMENTS:
        return MAX_ELEMENTS
    return checks.integer(path, int(value), least)


def of_one_type(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Under autocast, a head's outputs may differ in type, and our operators take one."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return tensors
    return [tensor.to(torch.float64 if torch.float64 in dtypes else torch.float32) for tensor in tensors]
