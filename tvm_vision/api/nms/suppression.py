"""Non-maximum suppression."""

from typing import Any

from tvm_vision.options import BoxFormat, Offset, box_columns
from tvm_vision.results import Detections
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import call, runner
from ..kinds import Array, Trimmed
from ..registry import operator
from .arguments import NO_THRESHOLD, selection

_BOX_PER_CLASS = {"box_per_class": True}


@operator
def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_output: int | None = None,
    box_format: BoxFormat = "xyxy",
    offset: Offset = 0,
) -> Trimmed:
    """Greedy non-maximum suppression: in order of descending score, keeps each bounding box that is not suppressed.

    Args:
        boxes: [N, 4], of any float or integer type. Rotated boxes are [N, 5].
        scores: Floats [N]. A box whose score is NaN is never kept.
        iou_threshold: A kept box suppresses another when their IoU is `>` this, which is at least 0.
        score_threshold: Only boxes whose score is `>` this are candidates. None sets no threshold.
        max_output: The most boxes to keep. None sets no limit.
        box_format: A box is two corners, or its top left corner and size, or its center and size. "cxcywhr" is a
            rotated box: its center, its size, and an angle in degrees counter-clockwise.
        offset: Added to widths and heights. R-CNN code, whose corners are pixels inside the box, uses 1.

    Returns:
        int64 [K]: the indices of the kept boxes, by descending score and then lower index. K depends on the data, so
        the call synchronizes with the GPU.
    """
    return _suppress(boxes, scores, (), iou_threshold, score_threshold, max_output, box_format, offset)


@operator
def batched_nms(
    boxes: Array,
    scores: Array,
    idxs: Array,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_output: int | None = None,
    box_format: BoxFormat = "xyxy",
    offset: Offset = 0,
) -> Trimmed:
    """`nms`, where a box suppresses only those with the same label.

    Args:
        idxs: [N]: each box's label, such as its class. Labels may be any numbers.
        boxes, scores, iou_threshold, score_threshold, max_output, box_format, offset: As in `nms`.

    Returns:
        int64 [K], as from `nms`: the kept boxes of all labels together, by descending score.
    """
    return _suppress(boxes, scores, (idxs,), iou_threshold, score_threshold, max_output, box_format, offset)


@operator
def multiclass_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_per_class: int | None = None,
    max_output: int = 300,
    class_agnostic: bool = False,
    multi_label: bool = True,
    box_format: BoxFormat = "xyxy",
    offset: Offset = 0,
) -> Detections:
    """`nms` in every class of every image of a batch. Shapes are fixed, so the call never synchronizes.

    Args:
        boxes: [B, N, 4] of any float or integer type, or [B, N, C, 4] with a box for each class. Rotated boxes have
            five columns.
        scores: Floats [B, N, C]: each box's score in each class. A box may be kept under several classes.
        max_per_class: The most boxes to keep in one class of an image. None sets no limit.
        max_output: M: how many rows each image has in the results.
        class_agnostic: Whether each box has only its best class, and suppresses boxes of any class.
        multi_label: With False, each box has only its best class, and suppresses within that class.
        iou_threshold, score_threshold, box_format, offset: As in `nms`.

    Returns:
        Each image's best M kept boxes, by descending score, then lower box index, then lower class.
    """
    place = place_of(boxes, "boxes")
    boxes, box_dtype = checks.tensor(place, "boxes", boxes, checks.NUMBERS)
    scores, score_dtype = checks.tensor(place, "scores", scores, checks.FLOATS)
    class_agnostic = checks.flag("class_agnostic", class_agnostic)
    if class_agnostic and max_per_class is not None:
        raise ValueError(f"max_per_class: expected None with class_agnostic, got {max_per_class!r}; use max_output")
    fields = call(
        place,
        "multiclass_nms",
        boxes,
        scores,
        *selection(iou_threshold, score_threshold, max_per_class, max_output),
        box_dtype=box_dtype,
        score_dtype=score_dtype,
        class_agnostic=class_agnostic,
        multi_label=multi_label is True or checks.flag("multi_label", multi_label),
        box_format=box_format,
        offset=offset,
        **(_BOX_PER_CLASS if len(boxes.shape) == 4 else {}),
    )
    return Detections(*fields)


def _suppress(
    boxes: Array,
    scores: Array,
    labels: tuple[Array, ...],
    iou: Any,
    score: Any,
    max_output: Any,
    box_format: str,
    offset: int,
) -> Array:
    place = place_of(boxes, "boxes")
    boxes, box_dtype = checks.tensor(place, "boxes", boxes, checks.NUMBERS)
    scores, score_dtype = checks.tensor(place, "scores", scores, checks.FLOATS)
    if boxes.shape == (0,):  # An empty list arrives with this shape.
        boxes = place.reshape(boxes, (0, box_columns(box_format)))
    options = {"box_dtype": box_dtype, "score_dtype": score_dtype, "box_format": box_format, "offset": offset}
    iou = checks.real("iou_threshold", iou, 0.0)
    max_output = checks.limit("max_output", max_output)
    score = NO_THRESHOLD if score is None else checks.real("score_threshold", score)
    if not labels:
        return runner(place, "nms", options).run_trimmed((boxes, scores, iou, score, max_output))
    idxs, options["idx_dtype"] = checks.tensor(place, "idxs", labels[0], checks.ORDERED)
    return runner(place, "batched_nms", options).run_trimmed((boxes, scores, idxs, iou, score, max_output))
