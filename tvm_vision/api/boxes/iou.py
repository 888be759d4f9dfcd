"""The pairwise IoU of bounding boxes."""

from tvm_vision.options import BoxFormat, Offset
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import call
from ..kinds import Array, Detached
from ..registry import operator
from .arguments import list_of_boxes


@operator
def box_iou(boxes1: Detached, boxes2: Detached, *, box_format: BoxFormat = "xyxy", offset: Offset = 0) -> Array:
    """The intersection over union of every pair from two lists of bounding boxes. It is not differentiable.

    Args:
        boxes1: [N, 4], of any float or integer type. Rotated boxes are [N, 5].
        boxes2: [M, 4] or [M, 5], likewise.
        box_format, offset: As in `nms`.

    Returns:
        [N, M] in float32, or in float64 if either list is. It is 0 for a box that is empty, inverted or has a NaN.
    """
    place = place_of(boxes1, "boxes1")
    checks.detached("boxes1", boxes1)
    checks.detached("boxes2", boxes2)
    boxes1, dtype1 = list_of_boxes(place, "boxes1", boxes1, box_format)
    boxes2, dtype2 = list_of_boxes(place, "boxes2", boxes2, box_format)
    return call(
        place, "box_iou", boxes1, boxes2, boxes1_dtype=dtype1, boxes2_dtype=dtype2, box_format=box_format, offset=offset
    )[0]
