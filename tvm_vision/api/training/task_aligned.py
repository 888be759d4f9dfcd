"""The training targets of anchor-free YOLO models."""

from collections.abc import Sequence

from tvm_vision.options import MAX_ASSIGNED
from tvm_vision.results import Assignment
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..kinds import Array
from ..registry import operator


@operator
def task_aligned_assign(
    scores: Array,
    boxes: Array,
    points: Array,
    labels: Array,
    targets: Array,
    valid: Array,
    *,
    top_k: int = 10,
    top_k2: int | None = None,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_size: float = 16.0,
) -> Assignment:
    """Assigns targets to anchors by how well they predict them, as Ultralytics' `TaskAlignedAssigner` does.

    Each target picks the anchors inside it with the highest `score ** alpha * overlap ** beta`. The overlap is the
    complete IoU (CIoU), or 0 if that is negative. An anchor that is picked twice goes to the target it overlaps most.

    Args:
        scores: Floats [B, N, C]: the predicted probabilities. NaN counts as 0.
        boxes: [B, N, 4]: the predicted boxes, as x1, y1, x2, y2.
        points: [N, 2]: each anchor's x and y, in the same pixels.
        labels: [B, G] or [B, G, 1]: each target's class. A target whose class is not from 0 to C - 1 is not valid.
        targets: [B, G, 4]: each image's ground-truth boxes, padded to one length.
        valid: [B, G] or [B, G, 1]: 0 or False for padding.
        top_k: How many anchors a target picks, up to 32.
        top_k2: If it is given and is not `top_k`, how many of its anchors a target keeps in the end, up to 32.
        alpha: The exponent of the score.
        beta: The exponent of the overlap.
        min_size: A shorter side of a target counts as this long in the search for the points inside it. Ultralytics
            uses the stride of the second level.

    Returns:
        What each anchor is trained to predict. Among equal values, the lower anchor and the lower target win.
    """
    place = place_of(scores, "scores")
    scores, score_dtype = checks.tensor(place, "scores", scores, checks.FLOATS)
    boxes, box_dtype = checks.tensor(place, "boxes", boxes, checks.NUMBERS)
    points, point_dtype = checks.tensor(place, "points", points, checks.NUMBERS)
    labels, label_dtype = _per_target(place, "labels", labels, checks.NUMBERS)
    targets, target_dtype = checks.tensor(place, "targets", targets, checks.NUMBERS)
    valid, valid_dtype = _per_target(place, "valid", valid, checks.ORDERED)
    top_k = checks.integer("top_k", top_k, 1, MAX_ASSIGNED)
    top_k2 = top_k if top_k2 is None else checks.integer("top_k2", top_k2, 1, MAX_ASSIGNED)
    reals = checks.real("alpha", alpha, 0), checks.real("beta", beta, 0), checks.real("min_size", min_size, 0)
    options = {
        "score_dtype": score_dtype,
        "box_dtype": box_dtype,
        "point_dtype": point_dtype,
        "label_dtype": label_dtype,
        "target_dtype": target_dtype,
        "valid_dtype": valid_dtype,
    }
    arguments = scores, boxes, points, labels, targets, valid, top_k, top_k2, *reals
    return Assignment(*runner(place, "task_aligned_assign", options).run(arguments))


def _per_target(place: Place, name: str, array: Array, dtypes: Sequence[str]) -> tuple[Array, str]:
    """As `checks.tensor`. A last axis of size 1, which Ultralytics has, is dropped."""
    array, dtype = checks.tensor(place, name, array, dtypes)
    shape = tuple(array.shape)
    return place.reshape(array, shape[:2]) if len(shape) == 3 and not checks.differ(shape[2], 1) else array, dtype
