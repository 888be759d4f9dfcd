"""The targets of a training step: checked, scaled to the batch's pixels, and padded to one length."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from tvm_vision.api import checks
from tvm_vision.pytorch.cuda_graphs import Tensors

from .readback import Readback

_SHAPES: dict[str, tuple[int | str, ...]] = {
    "boxes": ("N", 4),
    "labels": ("N",),
    "masks": ("N", "H", "W"),
    "keypoints": ("N", "K", 3),
}


class InvalidBoxError(ValueError, AssertionError):
    """torchvision raises an `AssertionError`, which training loops catch to skip a batch."""


class Targets:
    """Their values start for the host at once, and `check` reads them later. Until then, they may be anything."""

    def __init__(
        self,
        given: Sequence[Tensors],
        zooms: Sequence[tuple[float, float]],
        constant: Callable[..., torch.Tensor],
        dtype: torch.dtype,
    ) -> None:
        self.given = given
        self.lengths = [len(target["boxes"]) for target in given]
        self.count = constant(tuple(self.lengths), torch.int32)
        self.zoom = constant(tuple((zoom * 2,) for zoom in zooms), torch.float32)
        """[B, 1, 4]: what each image's x1, y1, x2 and y2 are multiplied by."""
        self.boxes = self._padded("boxes", dtype) * self.zoom
        """[B, G, 4]. G is at least 1, and the padding is 0."""
        self.labels = self._padded("labels", torch.int64)
        """[B, G]."""
        checks.detached("targets' boxes", self.boxes)
        self._on_host = Readback(self.boxes, self.labels)

    def check(self, classes: int, least: float = -math.inf) -> None:
        """A label that a head has no output for would be an index out of bounds, which ends all use of a GPU."""
        boxes, labels = self._on_host.wait()
        near, far = boxes[..., :2], boxes[..., 2:]
        is_valid = ((-math.inf < near) & (near < far) & (far < math.inf)).all(2)
        if np.count_nonzero(is_valid) < sum(self.lengths):
            image, row = next((image, row) for image, row in np.argwhere(~is_valid) if row < self.lengths[image])
            box = self.given[image]["boxes"][row].tolist()
            raise InvalidBoxError(
                f"targets[{image}]['boxes'][{row}]: expected a finite box with positive height and width, got {box}"
            )
        if labels.max() >= classes or labels.min() < least:
            image, row = np.argwhere((labels >= classes) | (labels < least))[0]
            raise ValueError(
                f"targets[{image}]['labels']: expected classes from 0 to {classes - 1}, got {labels[image, row]}"
            )

    def _padded(self, field: str, dtype: torch.dtype) -> torch.Tensor:
        inner = [size for size in _SHAPES[field] if isinstance(size, int)]
        if not any(self.lengths):
            return self.count.new_zeros(len(self.given), 1, *inner, dtype=dtype)
        rows = [target[field].to(dtype) if len(target["boxes"]) else None for target in self.given]
        none = self.count.new_empty(0, *inner, dtype=dtype)
        return pad_sequence([none if own is None else own for own in rows], batch_first=True)


def checked_targets(targets: Any, images: Sequence[torch.Tensor], fields: Sequence[str]) -> Sequence[Tensors]:
    """An image with no boxes needs the other fields, as in torchvision, but their shapes do not matter."""
    if not isinstance(targets, Sequence):
        raise TypeError(f"targets: expected a list of dicts in training mode, got {type(targets).__name__}")
    if len(targets) != len(images):
        raise ValueError(f"targets: expected one for each of the {len(images)} images, got {len(targets)}")
    for i, target in enumerate(targets):
        if not isinstance(target, Mapping):
            raise TypeError(f"targets[{i}]: expected a dict, got {type(target).__name__}")
        for field in fields:
            if field not in target:
                raise ValueError(f"targets[{i}]: expected the key {field!r}, got {list(target)}")
            if field == "boxes" or len(target["boxes"]):
                _check_field(f"targets[{i}][{field!r}]", target, field, images[i].device)
    return targets


def _check_field(name: str, target: Mapping[str, Any], field: str, device: torch.device) -> None:
    value = target[field]
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    expected = _SHAPES[field]
    sizes = zip(value.shape, expected, strict=False)
    if value.ndim != len(expected) or any(size != wanted for size, wanted in sizes if isinstance(wanted, int)):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, expected))}], got {list(value.shape)}")
    if len(value) != len(target["boxes"]):
        raise ValueError(f"{name}: expected one for each of the {len(target['boxes'])} boxes, got {len(value)}")
    if field == "labels" and value.is_floating_point():
        raise TypeError(f"{name}: expected integers, got {value.dtype}")
    if len(value) and value.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, like its image, got {value.device}")
