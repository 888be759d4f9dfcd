"""Post-processing for two-stage and dense detectors."""

from collections.abc import Sequence
from typing import Any

from tvm_vision.options import Activation, Coding
from tvm_vision.results import Detections, Proposals
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from .. import checks
from ..boxes.coding import coding_weights, three_axes, with_the_data
from ..call import call, runner
from ..images.placement import image_sizes
from ..kinds import Array, Constant, Detached
from ..nms.arguments import selection
from ..registry import operator

_MAX_LEVELS = 16


@operator
def decode_boxes(
    deltas: Detached, anchors: Detached, *, weights: Sequence[float] = (1, 1, 1, 1), image_wh: Constant | None = None
) -> Array:
    """Applies box regression to anchors, as torchvision's `BoxCoder.decode` does. A side grows at most 62.5 times.

    Args:
        deltas: Floats [..., 4]: dx and dy in units of the anchor's size, and the logarithms dw and dh of its growth.
        anchors: [..., 4] as x1, y1, x2, y2, broadcast to the shape of `deltas`.
        weights: What dx, dy, dw and dh are divided by first.
        image_wh: The (width, height) to clip boxes to, or [B, 2] with one for each entry of the first axis. None leaves
            them unclipped.

    Returns:
        x1, y1, x2, y2, in the shape of `deltas`: float64 if either input is, and otherwise float32.
    """
    place = place_of(deltas, "deltas")
    deltas, dtype = _detached(place, "deltas", deltas)
    anchors, anchor_dtype = _detached(place, "anchors", with_the_data(place, anchors), checks.NUMBERS)
    shape = tuple(deltas.shape)
    options = {"dtype": dtype, "anchor_dtype": anchor_dtype}
    arrays = map(place.reshape, (deltas, anchors), three_axes("deltas", shape, tuple(anchors.shape)))
    arguments = [*arrays, *coding_weights(weights)]
    if image_wh is not None:
        sizes, size_dtype = image_sizes(place, image_wh)
        arguments += sizes
        options |= {"clip": True, "size_dtype": size_dtype}  # type: ignore[dict-item]
    return place.reshape(call(place, "decode_boxes", *arguments, **options)[0], shape)


@operator
def fpn_proposal(
    logits: Sequence[Array],
    deltas: Sequence[Array],
    anchors: Array,
    image_wh: Constant,
    *,
    weights: Sequence[float] = (1, 1, 1, 1),
    score_threshold: float = 0.0,
    iou_threshold: float = 0.7,
    min_size: float = 0.001,
    top_k: int | None = 1000,
    max_output: int = 1000,
) -> Proposals:
    """Regions of interest from the heads of a feature pyramid, as torchvision's `RegionProposalNetwork` finds them.

    Each level's best anchors are decoded, clipped and filtered, and suppress within that level.

    Args:
        logits: For each of 1 to 16 levels, floats [B, A, H, W]: the objectness of each cell's A anchors.
        deltas: For each level, [B, 4A, H, W] of the same type: dx, dy, dw, dh for each anchor.
        anchors: [N, 4] as x1, y1, x2, y2, in the order of torchvision's `AnchorGenerator`: by level, row, column and
            anchor.
        image_wh: The (width, height) to clip boxes to, or [B, 2] with one for each image.
        score_threshold: A box is kept if its score, the sigmoid of its logit, is `>=` this, as in torchvision.
        min_size: A box with a side `<` this, after clipping, is dropped.
        top_k: How many of each level's best anchors are decoded. None means all.
        max_output: How many rows each image has in the results.
        weights: As in `decode_boxes`.
        iou_threshold: As in `nms`.

    Returns:
        Each image's proposals, by descending logit, then lower level, then lower position in that level's `logits`.
    """
    if not isinstance(logits, (list, tuple)) or not 1 <= len(logits) <= _MAX_LEVELS:
        raise TypeError(f"logits: expected a list of 1 to {_MAX_LEVELS} arrays, got {_brief(logits)}")
    if not isinstance(deltas, (list, tuple)) or len(deltas) != len(logits):
        raise TypeError(f"deltas: expected a list of {len(logits)} arrays, like logits, got {_brief(deltas)}")
    place = place_of(logits[0], "logits[0]")
    dtype = checks.tensor(place, "logits[0]", logits[0], checks.FLOATS)[1]
    arguments = []
    for i, (level_logits, level_deltas) in enumerate(zip(logits, deltas, strict=True)):
        arguments.append(checks.tensor(place, f"logits[{i}]", level_logits, (dtype,))[0])
        arguments.append(checks.tensor(place, f"deltas[{i}]", level_deltas, (dtype,))[0])
    anchors, anchor_dtype = checks.tensor(place, "anchors", with_the_data(place, anchors), checks.NUMBERS)
    sizes, size_dtype = image_sizes(place, image_wh)
    arguments += (
        anchors,
        *coding_weights(weights),
        *sizes,
        checks.real("iou_threshold", iou_threshold, 0.0),
        checks.real("score_threshold", score_threshold),
        checks.real("min_size", min_size),
        checks.limit("top_k", top_k),
        checks.integer("max_output", max_output),
    )
    options = {"levels": len(logits), "dtype": dtype, "anchor_dtype": anchor_dtype, "size_dtype": size_dtype}
    return Proposals(*runner(place, "fpn_proposal", options).run(arguments))


@operator
def rcnn_detect(
    logits: Detached,
    deltas: Detached,
    proposals: Detached,
    image_wh: Constant,
    count: Constant | None = None,
    *,
    weights: Sequence[float] = (10, 10, 5, 5),
    score_threshold: float | None = 0.05,
    iou_threshold: float = 0.5,
    min_size: float = 0.01,
    max_output: int = 100,
) -> Detections:
    """Detections from the box head of an R-CNN, as torchvision's `RoIHeads` finds them.

    Args:
        logits: Floats [B * N, C], a row for each proposal. Scores are their softmax, and class 0 is the background.
        deltas: [B * N, 4C], of the same type: dx, dy, dw, dh for each class.
        proposals: [B, N, 4] as x1, y1, x2, y2.
        count: Integers [B]: how many of each image's proposals are valid. None means all.
        image_wh, min_size: As in `fpn_proposal`.
        weights: As in `decode_boxes`.
        score_threshold, iou_threshold, max_output: As in `multiclass_nms`.

    Returns:
        Each image's detections, best first. `classes` start at 1, and `indices` refer to the image's proposals.
    """
    place = place_of(logits, "logits")
    logits, dtype = _detached(place, "logits", logits)
    deltas, _ = _detached(place, "deltas", deltas, (dtype,))
    proposals, box_dtype = _detached(place, "proposals", proposals, checks.NUMBERS)
    arguments = [logits, deltas, proposals]
    count_dtype = "int32"
    if count is not None:
        count, count_dtype = checks.constant(place, "count", count, "int32", checks.INTEGERS)
        arguments.append(count)
    sizes, size_dtype = image_sizes(place, image_wh)
    arguments += *coding_weights(weights), *sizes, *selection(iou_threshold, score_threshold, None, max_output)
    arguments.append(checks.real("min_size", min_size))
    options = {
        "dtype": dtype,
        "box_dtype": box_dtype,
        "has_count": count is not None,
        "count_dtype": count_dtype,
        "size_dtype": size_dtype,
    }
    return Detections(*runner(place, "rcnn_detect", options).run(arguments))


@operator
def dense_detect(
    logits: Detached,
    deltas: Detached,
    anchors: Detached,
    image_wh: Constant,
    centerness: Array | None = None,
    *,
    level_sizes: Sequence[int] | None = None,
    activation: Activation = "sigmoid",
    coding: Coding = "deltas",
    weights: Sequence[float] = (1, 1, 1, 1),
    score_threshold: float | None = 0.05,
    iou_threshold: float = 0.5,
    top_k: int | None = 1000,
    max_output: int = 300,
) -> Detections:
    """Detections from the head of RetinaNet, FCOS or SSD, as torchvision finds them.

    Args:
        logits: Floats [B, N, C]: each anchor's logit in each class.
        deltas: [B, N, 4], of the same type.
        anchors: [N, 4] as x1, y1, x2, y2.
        centerness: FCOS's logits [B, N, 1], of the same type. With them, a score is the geometric mean of two sigmoids.
        level_sizes: How many of the N anchors each of up to 16 levels has. None makes them one level.
        activation: With "sigmoid", NMS gets the `top_k` best scores of each level. With "softmax", as in SSD, it gets
            those of each class, class 0 is the background, and there are no levels and no centerness.
        coding: "deltas" are those of `decode_boxes`. "distances", as in FCOS, run from the anchor's center to the left,
            top, right and bottom sides, in units of the anchor's size.
        top_k: How many scores of a level or a class go into NMS. None means all.
        image_wh: As in `fpn_proposal`.
        weights: As in `decode_boxes`.
        score_threshold, iou_threshold, max_output: As in `multiclass_nms`.

    Returns:
        Each image's detections, best first. `indices` refer to the anchors.
    """
    place = place_of(logits, "logits")
    logits, dtype = _detached(place, "logits", logits)
    deltas, _ = _detached(place, "deltas", deltas, (dtype,))
    anchors, anchor_dtype = _detached(place, "anchors", with_the_data(place, anchors), checks.NUMBERS)
    arguments = [logits, deltas, anchors]
    levels = _level_sizes(level_sizes)
    if checks.choice("activation", activation) == "softmax" and (levels or centerness is not None):
        raise ValueError(f"{'level_sizes' if levels else 'centerness'}: expected None with activation='softmax'")
    if centerness is not None:
        arguments.append(_detached(place, "centerness", centerness, (dtype,))[0])
    if len(levels) == 1:
        checks.check_shape("anchors", anchors.shape, (levels.pop(), 4))
    sizes, size_dtype = image_sizes(place, image_wh)
    arguments += *coding_weights(weights), *sizes, *selection(iou_threshold, score_threshold, None, max_output)
    arguments += checks.limit("top_k", top_k), *levels
    options = {
        "levels": len(levels) or 1,
        "activation": activation,
        "coding": coding,
        "has_centerness": centerness is not None,
        "has_top_k": top_k is not None or activation == "softmax",
        "dtype": dtype,
        "anchor_dtype": anchor_dtype,
        "size_dtype": size_dtype,
    }
    return Detections(*runner(place, "dense_detect", options).run(arguments))


@operator
def heatmap_keypoints(heatmaps: Detached, boxes: Detached) -> Array:
    """The peak of each heatmap, after bicubic upsampling to the size of its box, as in Keypoint R-CNN.

    A side counts as at least 1 pixel. One that is longer than 4096 is searched at 4096 evenly spaced points.

    Args:
        heatmaps: Floats [K, P, H, W]: for each box, a map of each of P keypoints.
        boxes: [K, 4] as x1, y1, x2, y2.

    Returns:
        [K, P, 3] as x, y and the map's value there: float64 if either input is, and otherwise float32. Among equal
        values, the first in row-major order is the peak.
    """
    place = place_of(heatmaps, "heatmaps")
    heatmaps, dtype = _detached(place, "heatmaps", heatmaps)
    boxes, box_dtype = _detached(place, "boxes", boxes, checks.NUMBERS)
    return call(place, "heatmap_keypoints", heatmaps, boxes, dtype=dtype, box_dtype=box_dtype)[0]


def _detached(place: Place, name: str, array: Array, dtypes: Sequence[str] = checks.FLOATS) -> tuple[Array, str]:
    """`checks.tensor`, for an argument that must not require a gradient."""
    checks.detached(name, array)
    return checks.tensor(place, name, array, dtypes)


def _level_sizes(sizes: Any) -> list[int]:
    if sizes is None:
        return []
    if not checks.is_host_value(sizes) or len(sizes) > _MAX_LEVELS:
        raise TypeError(f"level_sizes: expected a list of up to {_MAX_LEVELS} integers, got {_brief(sizes)}")
    return [checks.integer("level_sizes", size) for size in sizes]


def _brief(value: Any) -> str:
    return f"a list of {len(value)}" if isinstance(value, (list, tuple)) else type(value).__name__
