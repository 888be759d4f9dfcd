"""Soft non-maximum suppression."""

from tvm_vision.options import BoxFormat, SoftMethod
from tvm_vision.results import Rescored
from tvm_vision.runtime.places import place_of

from .. import checks
from ..boxes.arguments import list_of_boxes
from ..call import runner
from ..kinds import Array
from ..registry import operator

_MIN_SIGMA = 1e-30
"""float32 would round a much smaller one to 0."""


@operator
def soft_nms(
    boxes: Array,
    scores: Array,
    *,
    idxs: Array | None = None,
    method: SoftMethod = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    score_threshold: float = 0.001,
    max_output: int | None = None,
    box_format: BoxFormat = "xyxy",
) -> Rescored:
    """Soft-NMS: selects the best remaining box, decays the scores of the boxes that it overlaps, and repeats.

    Args:
        idxs: [N]: each box's label. A box then lowers only the scores of those with the same label.
        method: "gaussian" multiplies a score by `exp(-iou² / sigma)`. "linear" multiplies it by `1 - iou`, where the
            IoU is `>` `iou_threshold`.
        sigma: Above 0. Only "gaussian" uses it.
        iou_threshold: At least 0. Only "linear" uses it.
        score_threshold: Boxes are selected while the best remaining score is `>` this.
        boxes, scores, max_output, box_format: As in `nms`.

    Returns:
        The K boxes in the order selected. Of equal scores, the lower index comes first. K depends on the data, so the
        call synchronizes with the GPU.
    """
    place = place_of(boxes, "boxes")
    boxes, box_dtype = list_of_boxes(place, "boxes", boxes, box_format)
    scores, score_dtype = checks.tensor(place, "scores", scores, checks.FLOATS)
    idxs, idx_dtype = (None, None) if idxs is None else checks.tensor(place, "idxs", idxs, checks.ORDERED)
    sigma = checks.real("sigma", sigma, _MIN_SIGMA)
    iou_threshold = checks.real("iou_threshold", iou_threshold, 0.0)
    types = {"box_dtype": box_dtype, "score_dtype": score_dtype, "idx_dtype": idx_dtype}
    run = runner(place, "soft_nms", {**types, "method": method, "box_format": box_format}).run_trimmed
    arrays = (boxes, scores) if idxs is None else (boxes, scores, idxs)
    limits = checks.real("score_threshold", score_threshold), checks.limit("max_output", max_output)
    return Rescored(*run((*arrays, sigma if method == "gaussian" else iou_threshold, *limits)))
