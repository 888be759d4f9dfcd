"""What a `Detector` returns."""

import dataclasses
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(eq=False)
class Found:
    """One image's detections, best first, as NumPy arrays in the image's pixels. `len` counts them."""

    boxes: np.ndarray
    """float32 [K, 4] as x1, y1, x2, y2. For a rotated box, its axis-aligned bounds."""
    scores: np.ndarray
    """float32 [K]"""
    classes: np.ndarray
    """int32 [K]"""
    labels: np.ndarray
    """Strings [K]: the name of each one's class, or its number if the model has no names."""
    masks: np.ndarray | None = None
    """bool [K, H, W], of the image's size. None unless the task is "segment"."""
    keypoints: np.ndarray | None = None
    """float32 [K, P, 2 or 3] as x, y and perhaps a confidence. None unless the task is "pose"."""
    rotated_boxes: np.ndarray | None = None
    """float32 [K, 5] in the format "cxcywhr", not clipped. None unless the task is "obb"."""

    def __len__(self) -> int:
        return len(self.scores)

    def _replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, as for the named tuples that the operators return."""
        return dataclasses.replace(self, **changes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of release 0.1.0 have another name for one field."""
        vars(self).update({"rotated_boxes" if name == "turned_boxes" else name: value for name, value in state.items()})


def axis_aligned_bounds(rotated_boxes: np.ndarray) -> np.ndarray:
    """[K, 4] as x1, y1, x2, y2."""
    centers, sizes, angles = np.split(rotated_boxes, [2, 4], axis=1)
    extents = sizes * np.abs(np.cos(np.radians(angles))) + sizes[:, ::-1] * np.abs(np.sin(np.radians(angles)))
    return np.hstack([centers - extents / 2, centers + extents / 2])
