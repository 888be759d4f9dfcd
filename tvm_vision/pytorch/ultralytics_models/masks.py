"""The masks of one image's detections."""

import math

import torch

from tvm_vision.api.yolo.tasks import yolov8_segment
from tvm_vision.runtime.signature import MAX_ELEMENTS

from .geometry import Content, Size

_MOST_ROWS = 300
"""`yolov8_segment` may take more rows for the output of a model that needs NMS."""


def masks_of(rows: torch.Tensor, prototypes: torch.Tensor, size: Size) -> torch.Tensor:
    """uint8 [K, height, width]. The rows are best first and in the masks' pixels, which the prototypes cover."""
    prototypes = prototypes[None].float()
    masks = []
    for part in rows[None].split(min(_MOST_ROWS, MAX_ELEMENTS // math.prod(size)), 1):
        found = yolov8_segment(part, prototypes, size, score_threshold=None, max_output=part.shape[1], nms_free=True)
        masks.append(found.masks[0])
    return (torch.cat(masks) if len(masks) > 1 else masks[0]).view(torch.uint8)


def without_padding(prototypes: torch.Tensor, input_wh: Size, image_wh: Size) -> torch.Tensor:
    """The cells that cover the image. Where its edge runs through a cell, `retina_masks` interpolates finer ones."""
    content = Content.of(image_wh, input_wh)
    cell = input_wh[0] // prototypes.shape[2]
    finer = math.gcd(cell, *content)
    if finer < cell:
        prototypes = torch.nn.functional.interpolate(prototypes[None].float(), None, cell // finer, "bilinear")[0]
    left, top, width, height = (pixels // finer for pixels in content)
    return prototypes[:, top : top + height, left : left + width]
