"""From a network's outputs to the table of detections that Ultralytics' predictors and validators work on."""

from typing import Any, NamedTuple

import numpy as np
import torch

from tvm_vision.families import Decoder, Layout, Selection

from .geometry import ROW_COLUMNS

_ANY_INPUT = 1, 1
"""Unclipped boxes in input pixels do not depend on the input's size, and with this one no layout is refused."""


class Rows(NamedTuple):
    table: torch.Tensor
    """float32 [B, M, 6+E], in input pixels and unclipped."""
    indices: torch.Tensor
    count: torch.Tensor


def named_outputs(returned: Any, task: str) -> dict[str, torch.Tensor]:
    """The output, and for masks the prototypes. A PyTorch model returns its raw heads after them."""
    while isinstance(returned, list | tuple) and not isinstance(returned[0], torch.Tensor):
        returned = returned[0]
    tensors = [returned] if isinstance(returned, torch.Tensor) else returned
    return dict(zip(("output", "prototypes")[: 1 + (task == "segment")], tensors, strict=False))


def class_numbers(classes: Any) -> list[int] | None:
    """Ultralytics takes one number or several, and one that is no class matches nothing."""
    if classes is None:
        return None
    numbers = np.ravel(classes.tolist() if hasattr(classes, "tolist") else classes).tolist()
    return [int(number) for number in numbers if number >= 0 and number % 1 == 0]


def select_rows(output: torch.Tensor, layout: Layout, selection: Selection) -> Rows:
    if output.shape[2] == ROW_COLUMNS:  # An export may not say that it needs no NMS.
        layout = layout._replace(family="nms-free")
    by_box = output.transpose(1, 2) if layout.needs_nms else output
    found = _decoded(output, layout, _fitted(selection, layout, by_box.shape[1]))
    columns = [found.boxes[..., :4], found.scores[..., None], found.classes[..., None].float()]
    if layout.task == "pose":
        columns.append(found.keypoints.flatten(2))
    elif layout.task != "detect":
        extras = by_box[..., 4 + (layout.classes or 0) if layout.needs_nms else ROW_COLUMNS :]
        columns.append(extras.take_along_dim(found.indices.clamp(min=0).long()[..., None], 1).float())
    return Rows(torch.cat(columns, 2), found.indices, found.count)


def _fitted(selection: Selection, layout: Layout, boxes: int) -> Selection:
    """With no more rows than can be filled, and no options that would only compile another variant."""
    if not layout.needs_nms:
        selection = selection._replace(multi_label=False, class_agnostic=False)
    candidates = boxes * (layout.classes or 1) if selection.multi_label else boxes
    return selection._replace(max_output=min(selection.max_output, candidates))


def _decoded(output: torch.Tensor, layout: Layout, selection: Selection) -> Any:
    """Masks are made later, when their number is known."""
    decoder = Decoder(layout, _ANY_INPUT, "ultralytics", clip=False)
    return (decoder.boxes if layout.task == "segment" else decoder)([output], None, selection)
