"""Ultralytics' `Results`. They are made while the GPU works, and trimmed when the counts have arrived."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from ultralytics.engine.results import OBB, Boxes, Keypoints, Masks, Results

from tvm_vision.families import Layout
from tvm_vision.runtime.place import Array

from .frames import FrameResults
from .geometry import ROW_COLUMNS, Size
from .masks import masks_of, without_padding
from .rows import Rows


class Selected(NamedTuple):
    """A batch's detections."""

    output: torch.Tensor
    """The network's. Trackers take it from here, to suppress it again at another threshold."""
    prototypes: torch.Tensor | None
    input_wh: Size
    rows: Rows
    image_rows: tuple[torch.Tensor, ...]
    """Each image's padded rows, in its own pixels."""


def padded_results(
    images: Sequence[Array], paths: Sequence[str], names: dict[int, str], selected: Selected, layout: Layout
) -> list[Results]:
    results = []
    for image, path, rows in zip(images, paths, selected.image_rows, strict=True):
        results.append((Results if isinstance(image, np.ndarray) else FrameResults)(image, path, names))
        _add_rows(results[-1], rows, layout)
    return results


def _add_rows(result: Results, rows: torch.Tensor, layout: Layout) -> None:
    if layout.task == "obb":
        result.obb = OBB(torch.cat([rows[:, :4], rows[:, ROW_COLUMNS:], rows[:, 4:ROW_COLUMNS]], 1), result.orig_shape)
        return
    result.boxes = Boxes(rows if layout.task == "detect" else rows[:, :ROW_COLUMNS], result.orig_shape)
    if layout.task == "pose":
        result.keypoints = Keypoints(rows[:, ROW_COLUMNS:].unflatten(1, layout.keypoint_shape), result.orig_shape)


def trim(result: Results, count: int) -> None:
    for part in (result.boxes, result.keypoints, result.obb):
        if part is not None:
            part.data = part.data[:count]


def add_masks(result: Results, selected: Selected, number: int, is_retina: bool) -> None:
    """For the boxes of the batch's image of that number. The masks have its size with `is_retina`, or the input's."""
    if selected.prototypes is None or not (count := len(result.boxes)):
        return
    prototypes = selected.prototypes[number]
    if is_retina:
        image_wh = result.orig_shape[1], result.orig_shape[0]
        prototypes = without_padding(prototypes, selected.input_wh, image_wh)
        masks = masks_of(selected.image_rows[number][:count], prototypes, image_wh)
    else:
        masks = masks_of(selected.rows.table[number, :count], prototypes, selected.input_wh)
    result.masks = Masks(masks, result.orig_shape)


def drop_empty_masks(result: Results) -> None:
    if result.masks is not None and not all((is_seen := result.masks.data.view(torch.bool).any((1, 2))).tolist()):
        result.boxes = result.boxes[is_seen]
        result.masks = result.masks[is_seen]
