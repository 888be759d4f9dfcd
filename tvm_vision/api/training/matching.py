"""The training targets of anchor-based detectors: which target each anchor has, and its regression to that box."""

from collections.abc import Sequence

from tvm_vision.runtime.places import place_of

from .. import checks
from ..boxes.coding import coding_weights, three_axes, with_the_data
from ..call import call, runner
from ..kinds import Array, Constant, Detached
from ..registry import operator


@operator
def match_boxes(
    anchors: Array, targets: Array, count: Constant, high: float, low: float, *, allow_low_quality: bool = False
) -> Array:
    """Matches each anchor to the target with the highest IoU, as torchvision's `Matcher` does on `box_iou`.

    Args:
        anchors: [N, 4] for all images, or [B, N, 4], as x1, y1, x2, y2.
        targets: [B, G, 4]: each image's ground-truth boxes, padded to one length.
        count: Integers [B]: how many of each image's targets are valid. It is clamped to 0 to G.
        high: The IoU from which an anchor is matched.
        low: The IoU below which an anchor is background. It may not exceed `high`.
        allow_low_quality: Whether an anchor is also matched if no other anchor has a higher IoU with some target. As in
            torchvision, that holds for every anchor if a target overlaps none.

    Returns:
        int64 [B, N]: the target's index, -1 below `low`, and -2 between the thresholds. Among equal IoUs the first
        target wins. An image without targets has -1 throughout.
    """
    place = place_of(anchors, "anchors")
    anchors, anchor_dtype = checks.tensor(place, "anchors", anchors, checks.NUMBERS)
    targets, target_dtype = checks.tensor(place, "targets", targets, checks.NUMBERS)
    count, count_dtype = checks.constant(place, "count", count, "int32", checks.INTEGERS)
    if len(shape := anchors.shape) not in (2, 3) or checks.differ(shape[-1], 4):
        raise ValueError(f"anchors: expected shape [N, 4] or [B, N, 4], got {list(shape)}")
    if len(shape) == 2:
        anchors = place.reshape(anchors, (1, *shape))
    high, low = checks.real("high", high), checks.real("low", low)
    if type(high) is type(low) is float and low > high:
        raise ValueError(f"low: expected at most high, which is {high}, got {low}")
    arguments = anchors, targets, count, high, low, checks.flag("allow_low_quality", allow_low_quality)
    options = {"anchor_dtype": anchor_dtype, "target_dtype": target_dtype, "count_dtype": count_dtype}
    return runner(place, "match_boxes", options).run(arguments)[0]


@operator
def encode_boxes(boxes: Detached, anchors: Detached, *, weights: Sequence[float] = (1, 1, 1, 1)) -> Array:
    """The box regression from anchors to boxes, as torchvision's `BoxCoder.encode` gives it. It inverts `decode_boxes`.

    Args:
        boxes: [..., 4] as x1, y1, x2, y2.
        anchors: [..., 4] likewise, broadcast to the shape of `boxes`.
        weights: What dx, dy, dw and dh are multiplied by.

    Returns:
        dx, dy, dw, dh, in the shape of `boxes`: float64 if either input is, and otherwise float32. As in torchvision,
        an empty box or anchor gives numbers that are not finite.
    """
    place = place_of(boxes, "boxes")
    checks.detached("boxes", boxes)
    checks.detached("anchors", anchors)
    boxes, dtype = checks.tensor(place, "boxes", boxes, checks.NUMBERS)
    anchors, anchor_dtype = checks.tensor(place, "anchors", with_the_data(place, anchors), checks.NUMBERS)
    shape = tuple(boxes.shape)
    arrays = map(place.reshape, (boxes, anchors), three_axes("boxes", shape, tuple(anchors.shape)))
    (deltas,) = call(place, "encode_boxes", *arrays, *coding_weights(weights), dtype=dtype, anchor_dtype=anchor_dtype)
    return place.reshape(deltas, shape)
