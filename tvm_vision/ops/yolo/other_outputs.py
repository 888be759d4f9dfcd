"""Outputs that `Detector` reads, and that have no public function."""

from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, select

from ..images.placement import Placement
from ..nms.labels import no_score
from ..nms.suppression import Selection, detect


@register
def transpose_output(inputs: Inputs, schedule: Schedule, *, dtype: str = "float32") -> Results:
    """From [B, N, C], as some exports of YOLOv8 give it, to [B, C, N]."""
    output = inputs.tensor("output", ["batch", "n", "channels"], dtype)
    batch, n, channels = output.shape
    return {"transposed": te.compute((batch, channels, n), lambda b, c, box: output[b, box, c], "transposed")}


@register
def boxes_scores_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    box_dtype: str = "float32",
    score_dtype: str = "float32",
    class_agnostic: bool = False,
    multi_label: bool = False,
    class_dtype: str | None = None,
    letterbox: str | None = None,
    size_dtype: str | None = "int32",
) -> Results:
    """Corners [B, N, 4], in pixels or fractions of the input, and scores [B, N, C]. Class 0 may be the background."""
    dtype = compute_type(box_dtype, score_dtype)
    given_boxes = inputs.tensor("boxes", ["batch", "n", 4], box_dtype)
    given_scores = inputs.tensor("scores", ["batch", "n", "channels"], score_dtype)
    are_fractions = inputs.scalar("are_fractions", "int32")
    has_background = inputs.scalar("has_background", "int32")
    placement = Placement.declare(inputs, given_boxes.shape[0], letterbox, size_dtype)
    selection = Selection.declare(inputs, dtype, class_dtype=class_dtype)

    def corner(b: Expr, box: Expr, k: Expr) -> Expr:
        unit = select(are_fractions != 0, placement.input_size.along(k), 1)
        return cast(given_boxes[b, box, k], dtype) * cast(unit, dtype)

    def score(b: Expr, box: Expr, c: Expr) -> Expr:
        return select(tirx.all(has_background != 0, c == 0), no_score(dtype), cast(given_scores[b, box, c], dtype))

    boxes = te.compute(given_boxes.shape, corner, "corners")
    scores = te.compute(given_scores.shape, score, "object_scores")
    reported = placement.undo(boxes, dtype)
    return detect(schedule, selection, boxes, scores, class_agnostic, multi_label, reported=reported, classes_last=True)
