"""The NMS operators, and the post-processing that all detectors share: class selection, NMS and the merge."""

import attrs
from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, select
from tvm_vision.options import box_columns

from ..boxes.boxes import Overlap, corners
from ..sort.keys import score_key
from .detections import MergeClasses
from .greedy import Suppress, SuppressClasses, Survivors
from .labels import BestClass, declare_classes, mask_unlisted, no_score


@attrs.frozen(eq=False)
class Selection:
    """The thresholds, limits and class filter of every operator that returns `Detections`."""

    overlap: Overlap
    score_threshold: Expr | None
    max_per_class: Expr
    max_output: Expr
    classes: te.Tensor | None = None
    """The classes to keep, or None for all."""

    @classmethod
    def declare(
        cls, inputs: Inputs, dtype: str, offset: int = 0, box_format: str = "xyxy", class_dtype: str | None = None
    ) -> "Selection":
        overlap = Overlap.of(box_format, inputs.scalar("iou_threshold", dtype, least=0), offset)
        threshold = inputs.scalar("score_threshold", dtype, allows_nan=True)
        limits = inputs.count("max_per_class"), inputs.count("max_output")
        return cls(overlap, threshold, *limits, declare_classes(inputs, class_dtype))

    def request(
        self, boxes: te.Tensor, scores: te.Tensor, score_bound: te.Tensor | None = None, classes_last: bool = False
    ) -> SuppressClasses:
        limit = tirx.min(tirx.min(self.max_per_class, self.max_output), boxes.shape[1])
        return SuppressClasses(boxes, scores, self.score_threshold, self.overlap, limit, score_bound, classes_last)


@attrs.frozen(eq=False)
class SuppressBestClasses(Request[Survivors]):
    """`suppress`, where a box is a candidate only in its best class. Both requests are on the same scores."""

    best: BestClass
    suppress: SuppressClasses

    def compute(self, schedule: Schedule) -> Survivors:
        best, labels = schedule(self.best)
        scores = in_one_class(best, labels, self.best.scores.shape[2])
        return schedule(attrs.evolve(self.suppress, scores=scores, score_bound=best))


def detect(
    schedule: Schedule,
    selection: Selection,
    boxes: te.Tensor,
    scores: te.Tensor,
    class_agnostic: bool = False,
    multi_label: bool = True,
    *,
    score_bound: te.Tensor | None = None,
    reported: te.Tensor | None = None,
    classes_last: bool = False,
    is_transposed: Expr = False,
) -> Results:
    """Detections from scores[B, N, C], and boxes[B, N, 4 or 5] or a box for each class, [B, N, C, 4 or 5].

    If `reported` is given, the result holds those boxes, such as the same ones in the original image's pixels.
    """
    labels = None
    by_box = classes_last and tirx.Not(is_transposed)
    best_class = BestClass(scores, selection.score_threshold, score_bound, selection.classes, by_box)
    if class_agnostic:
        best, labels = schedule(best_class)
        scores = te.compute((*best.shape, 1), lambda b, n, _: best[b, n], "best")
        boxes = boxes if boxes.ndim == 3 else _of_class(boxes, labels)
    elif not multi_label and boxes.ndim == 4:
        scores = in_one_class(*schedule(best_class), scores.shape[2])
    elif multi_label and selection.classes is not None:
        scores = mask_unlisted(scores, selection.classes)
    if boxes.ndim == 4:
        survivors = suppress_own_boxes(schedule, selection, boxes, scores)
    elif class_agnostic:
        survivors = schedule(selection.request(boxes, scores))
    elif multi_label:
        request = selection.request(boxes, scores, score_bound, classes_last)
        survivors = schedule(attrs.evolve(request, is_transposed=is_transposed))
    else:
        survivors = schedule(SuppressBestClasses(best_class, selection.request(boxes, scores)))
    reported = boxes if reported is None else reported
    return schedule(MergeClasses(survivors, reported, scores, selection.max_output, labels))


def suppress_own_boxes(schedule: Schedule, selection: Selection, boxes: te.Tensor, scores: te.Tensor) -> Survivors:
    """NMS of class-specific boxes[B, N, C, 4 or 5]. Each class of each image is treated as a one-class image."""
    batch, n, classes, columns = boxes.shape
    lists = batch * classes
    list_boxes = te.compute((lists, n, columns), lambda j, i, k: boxes[j // classes, i, j % classes, k], "list_boxes")
    list_scores = te.compute((lists, n, 1), lambda j, i, _: scores[j // classes, i, j % classes], "list_scores")

    def by_class(x: te.Tensor) -> te.Tensor:
        shape = batch, classes, *list(x.shape)[2:]
        return te.compute(shape, lambda *index: x[index[0] * classes + index[1], 0, *index[2:]], f"class_{x.name}")

    return Survivors(*map(by_class, schedule(selection.request(list_boxes, list_scores))))


def detect_in_lists(
    schedule: Schedule, selection: Selection, boxes: te.Tensor, scores: te.Tensor, lists: int, length: Expr
) -> Results:
    """Detections from boxes[B, N, 4] and scores[B, N], where each `length` consecutive boxes are a class.

    The classes come from a top-k and few boxes fail, so each is a list for plain NMS, which uses the whole GPU.
    """
    batch, n = scores.shape

    def by_list(x: te.Tensor) -> te.Tensor:
        shape = batch * lists, length, *list(x.shape)[2:]
        return te.compute(shape, lambda *i: x[i[0] // lists, i[0] % lists * length + i[1], *i[2:]], f"list_{x.name}")

    limit = tirx.min(tirx.min(selection.max_per_class, selection.max_output), length)
    kept, counts = schedule(
        Suppress(
            by_list(boxes), by_list(scores), selection.score_threshold, selection.overlap, limit, is_preselected=True
        )
    )
    shape = batch, lists, limit
    indices = te.compute(shape, lambda b, c, i: c * length + cast(kept[b * lists + c, i], "int32"), "kept_indices")
    keys = te.compute(shape, lambda b, c, i: score_key(scores[b, indices[b, c, i]]), "kept_keys")
    survivors = Survivors(keys, indices, te.compute(shape[:2], lambda b, c: counts[b * lists + c], "kept_counts"))
    in_any_class = te.compute((batch, n, lists), lambda b, i, _: scores[b, i], "scores_by_class")
    return schedule(MergeClasses(survivors, boxes, in_any_class, selection.max_output))


@register
def nms(
    inputs: Inputs,
    schedule: Schedule,
    *,
    box_dtype: str = "float32",
    score_dtype: str = "float32",
    box_format: str = "xyxy",
    offset: int = 0,
) -> Results:
    return _suppress_list(inputs, schedule, box_dtype, score_dtype, None, box_format, offset)


@register
def batched_nms(
    inputs: Inputs,
    schedule: Schedule,
    *,
    box_dtype: str = "float32",
    score_dtype: str = "float32",
    idx_dtype: str = "int64",
    box_format: str = "xyxy",
    offset: int = 0,
) -> Results:
    return _suppress_list(inputs, schedule, box_dtype, score_dtype, idx_dtype, box_format, offset)


@register
def multiclass_nms(
    inputs: Inputs,
    schedule: Schedule,
    *,
    box_dtype: str = "float32",
    score_dtype: str = "float32",
    class_agnostic: bool = False,
    multi_label: bool = True,
    box_format: str = "xyxy",
    offset: int = 0,
    box_per_class: bool = False,
) -> Results:
    dtype = compute_type(box_dtype, score_dtype)
    shape = ["batch", "n", "classes"] if box_per_class else ["batch", "n"]
    boxes = inputs.tensor("boxes", [*shape, box_columns(box_format)], box_dtype, "strided")
    given = inputs.tensor("scores", ["batch", "n", "classes"], score_dtype, "strided")
    selection = Selection.declare(inputs, dtype, offset, box_format)
    scores = te.compute(given.shape, lambda b, n, c: cast(given[b, n, c], dtype), "wide_scores")
    boxes = corners(boxes, box_format, dtype)
    _, box_stride, class_stride = inputs.strides["scores"]
    layout = {"classes_last": True, "is_transposed": box_stride < class_stride}
    return detect(schedule, selection, boxes, scores, class_agnostic, multi_label, **layout)


def _suppress_list(
    inputs: Inputs,
    schedule: Schedule,
    box_dtype: str,
    score_dtype: str,
    idx_dtype: str | None,
    box_format: str,
    offset: int,
) -> Results:
    dtype = compute_type(box_dtype, score_dtype)
    boxes = corners(inputs.tensor("boxes", ["n", box_columns(box_format)], box_dtype, "strided"), box_format, dtype)
    scores = _one_image(inputs.tensor("scores", ["n"], score_dtype, "strided"), dtype)
    groups = None
    if idx_dtype:
        groups = _one_image(inputs.tensor("idxs", ["n"], idx_dtype, "strided"), group_type(idx_dtype))
    overlap = Overlap.of(box_format, inputs.scalar("iou_threshold", dtype, least=0), offset)
    threshold = inputs.scalar("score_threshold", dtype, allows_nan=True)
    limit = inputs.count("max_output", at_most=boxes.shape[0])
    indices, count = schedule(Suppress(_one_image(boxes, dtype), scores, threshold, overlap, limit, groups))
    return {"indices": indices, "count": count}


def group_type(dtype: str) -> str:
    """Labels may be floats, as they are when they come from a column of a detection table."""
    return compute_type(dtype) if "float" in dtype else "uint8" if dtype == "bool" else dtype


def _one_image(x: te.Tensor, dtype: str) -> te.Tensor:
    return te.compute([1, *x.shape], lambda *index: cast(x[index[1:]], dtype), f"{x.name}_batch")


def _of_class(boxes: te.Tensor, labels: te.Tensor) -> te.Tensor:
    """[B, N, 4 or 5]: of each row's boxes, that of its label."""
    return te.compute((*labels.shape, boxes.shape[3]), lambda b, n, k: boxes[b, n, labels[b, n], k], "best_boxes")


def in_one_class(best: te.Tensor, labels: te.Tensor, classes: Expr) -> te.Tensor:
    """[B, N, C]: each box's score under its label, and NaN in the other classes."""
    excluded = no_score(dtype_of(best))
    return te.compute((*best.shape, classes), lambda b, n, c: select(labels[b, n] == c, best[b, n], excluded), "own")
