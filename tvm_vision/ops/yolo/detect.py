"""YOLO post-processing: from raw output to detections. Boxes are decoded lazily, only where NMS reads them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, pick, select

from ..boxes.boxes import Box, corners
from ..images.placement import Pair, Placement
from ..nms.suppression import Selection, detect
from .layouts import require_boxes_along
from .region import FIRST_CLASS, OBJECTNESS, center, read_cell, require_box_channels, softmax, softmax_terms

_Choice = Callable[[Expr, Expr, Expr], Expr]


class _Head(NamedTuple):
    x: te.Tensor
    anchors: te.Tensor
    scale_xy: Expr
    first: Expr
    """How many boxes the heads before it have."""

    @property
    def grid(self) -> Pair:
        return Pair(self.x.shape[3], self.x.shape[2])

    @property
    def boxes(self) -> Expr:
        return self.grid.width * self.grid.height * self.anchors.shape[0]

    def locate(self, box: Expr) -> tuple[Expr, Expr]:
        """The cell and the anchor of one of its boxes, which are numbered through all heads."""
        return (box - self.first) // self.anchors.shape[0], (box - self.first) % self.anchors.shape[0]


@register
def yolo_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    anchor_counts: Sequence[int] = (3, 3, 3),
    dtype: str = "float32",
    anchor_dtype: str | None = "float32",
    activation: str = "sigmoid",
    activated: bool = False,
    decode: str = "darknet",
    score_mode: str = "product",
    class_agnostic: bool = False,
    letterbox: str | None = None,
    size_dtype: str | None = "int32",
    multi_label: bool = True,
    class_dtype: str | None = None,
    has_num_classes: bool = False,
) -> Results:
    compute_dtype = compute_type(dtype)
    heads: list[_Head] = []
    for i, count in enumerate(anchor_counts):
        channels = heads[0].x.shape[1] // anchor_counts[0] * count if heads else "channels"
        x = inputs.tensor(f"head{i}", ["batch", channels, f"height{i}", f"width{i}"], dtype, label=f"heads[{i}]")
        anchors = inputs.table(f"anchors{i}", count, 2, anchor_dtype, compute_dtype, label=f"anchors[{i}]")
        heads.append(_Head(x, anchors, inputs.scalar(f"scale_xy{i}", compute_dtype), sum(h.boxes for h in heads)))
    require_box_channels(inputs, "heads[0]", heads[0].x.shape[1], heads[0].anchors.shape[0])
    placement = Placement.declare(inputs, heads[0].x.shape[0], letterbox, size_dtype)
    selection = Selection.declare(inputs, compute_dtype, class_dtype=class_dtype)
    lengths = [head.boxes for head in heads]
    batch = heads[0].x.shape[0]
    n = sum(lengths)
    channels = heads[0].x.shape[1] // anchor_counts[0]

    def of_head(box: Expr, value: Callable[[_Head], Expr], choose: _Choice = select) -> Expr:
        """A value from the head that a box belongs to. Pass the lazy `if_then_else` for one that loads from memory."""
        return _of_part(box, lengths, [value(head) for head in heads], choose)

    def logit(b: Expr, box: Expr, k: Expr) -> Expr:
        def read(head: _Head) -> Expr:
            cell, a = head.locate(box)
            return read_cell(head.x, "NCHW", b, cell, a * channels + k)

        return cast(of_head(box, read, tirx.if_then_else), compute_dtype)

    classes = _class_count(inputs, channels - FIRST_CLASS, has_num_classes)
    logits = te.compute((batch, n, FIRST_CLASS + classes if has_num_classes else channels), logit, "logits")
    activate = (lambda value: value) if activated else tirx.sigmoid

    def along(b: Expr, box: Expr, axis: int) -> tuple[Expr, Expr]:
        """A box's center and size on one axis, in input pixels."""
        number = of_head(box, lambda h: h.locate(box)[0])
        columns = of_head(box, lambda h: h.grid.width)
        cell = (number % columns, number // columns)[axis]
        stride = cast(placement.input_size[axis], compute_dtype) / cast(
            of_head(box, lambda h: h.grid[axis]), compute_dtype
        )
        anchor = cast(of_head(box, lambda h: h.anchors[h.locate(box)[1], axis], tirx.if_then_else), compute_dtype)
        offset = activate(logits[b, box, axis])
        size = logits[b, box, 2 + axis]
        growth = activate(size) * activate(size) * 4 if decode == "v5" else tirx.exp(size)
        return center(offset, cell, of_head(box, lambda h: h.scale_xy)) * stride, growth * anchor

    def corner(b: Expr, box: Expr, k: Expr) -> Expr:
        cx, width = along(b, box, 0)
        cy, height = along(b, box, 1)
        return pick(k, Box.around(cx, cy, width, height))

    objectness = te.compute((batch, n), lambda b, box: activate(logits[b, box, OBJECTNESS]), "objectness")
    terms = softmax_terms(logits) if activation == "softmax" and not activated else ()

    def score(b: Expr, box: Expr, c: Expr) -> Expr:
        if score_mode == "objectness":
            return objectness[b, box]
        value = logits[b, box, FIRST_CLASS + c]
        probability = softmax(value, *(term[b, box] for term in terms)) if terms else activate(value)
        return objectness[b, box] * probability if score_mode == "product" else probability

    boxes = te.compute((batch, n, 4), corner, "boxes")
    scores = te.compute((batch, n, 1 if score_mode == "objectness" else classes), score, "scores")
    # Objectness bounds the score only if probabilities are at most 1, which `activated` inputs do not promise.
    score_bound = objectness if score_mode == "product" and not activated else None
    reported = placement.undo(boxes, compute_dtype)
    return detect(
        schedule, selection, boxes, scores, class_agnostic, multi_label, score_bound=score_bound, reported=reported
    )


@register
def yolox_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    strides: Sequence[int] = (8, 16, 32),
    class_agnostic: bool = False,
    letterbox: str | None = None,
    size_dtype: str | None = "int32",
    multi_label: bool = False,
    class_dtype: str | None = None,
    has_num_classes: bool = False,
) -> Results:
    """With no `strides`, the network has already decoded the boxes."""
    compute_dtype = compute_type(dtype)
    output = inputs.tensor("output", ["batch", "n", "channels"], dtype)
    placement = Placement.declare(inputs, output.shape[0], letterbox, size_dtype)
    selection = Selection.declare(inputs, compute_dtype, class_dtype=class_dtype)
    batch, n, channels = output.shape
    grids = [Pair(*(tirx.ceildiv(size, stride) for size in placement.input_size)) for stride in strides]
    cells = [grid.width * grid.height for grid in grids]
    inputs.require(channels >= FIRST_CLASS, "output: expected shape [B, N, 5+C], got [{}, {}, {}]", *output.shape)
    require_boxes_along(inputs, output, 1, placement.input_size, "[B, N, 5+C]")
    if strides:
        message = f"output: expected {{}} rows for strides {tuple(strides)} of {{}} x {{}}, got {{}}"
        inputs.require(n == sum(cells), message, sum(cells), *placement.input_size, n)

    def decoded(b: Expr, box: Expr, k: Expr) -> Expr:
        value = cast(output[b, box, k], compute_dtype)
        if not strides:
            return value
        stride = _of_part(box, cells, [cast(stride, compute_dtype) for stride in strides])
        number = _within_part(box, cells)
        columns = _of_part(box, cells, [grid.width for grid in grids])
        cell = Pair(number % columns, number // columns).along(k)
        return select(k < 2, value + cast(cell, compute_dtype), tirx.exp(value)) * stride

    def score(b: Expr, box: Expr, c: Expr) -> Expr:
        return cast(output[b, box, OBJECTNESS], compute_dtype) * cast(output[b, box, FIRST_CLASS + c], compute_dtype)

    boxes = corners(te.compute((batch, n, 4), decoded, "decoded"), "cxcywh", compute_dtype)
    scores = te.compute((batch, n, _class_count(inputs, channels - FIRST_CLASS, has_num_classes)), score, "scores")
    reported = placement.undo(boxes, compute_dtype)
    return detect(schedule, selection, boxes, scores, class_agnostic, multi_label, reported=reported, classes_last=True)


@register
def yolov8_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    class_agnostic: bool = False,
    letterbox: str | None = None,
    size_dtype: str | None = "int32",
    multi_label: bool = False,
    class_dtype: str | None = None,
    has_num_classes: bool = False,
) -> Results:
    compute_dtype = compute_type(dtype)
    output = inputs.tensor("output", ["batch", "channels", "n"], dtype)
    placement = Placement.declare(inputs, output.shape[0], letterbox, size_dtype)
    selection = Selection.declare(inputs, compute_dtype, class_dtype=class_dtype)
    channels = output.shape[1]
    inputs.require(channels >= 4, "output: expected shape [B, 4+C, N], got [{}, {}, {}]", *output.shape)
    require_boxes_along(inputs, output, 2, placement.input_size, "[B, 4+C, N]")
    boxes, scores = boxes_and_scores(output, _class_count(inputs, channels - 4, has_num_classes), compute_dtype)
    return detect(
        schedule, selection, boxes, scores, class_agnostic, multi_label, reported=placement.undo(boxes, compute_dtype)
    )


def boxes_and_scores(output: te.Tensor, classes: Expr, dtype: str) -> tuple[te.Tensor, te.Tensor]:
    """The corners [B, N, 4] and the scores [B, N, C] in an output of YOLOv8."""
    batch, _, n = output.shape
    boxes = corners(te.compute((batch, n, 4), lambda b, box, k: output[b, k, box], "centered"), "cxcywh", dtype)
    return boxes, te.compute((batch, n, classes), lambda b, box, c: cast(output[b, 4 + c, box], dtype), "scores")


def _class_count(inputs: Inputs, available: Expr, is_given: bool) -> Expr:
    """How many of the `available` channels after a box are class scores."""
    if not is_given:
        return available
    count = inputs.count("num_classes")
    inputs.require(
        count <= available, "num_classes: expected at most the {} channels after a box, got {}", available, count
    )
    return count


def _of_part(index: Expr, lengths: Sequence[Expr], values: Sequence[Expr], choose: _Choice = select) -> Expr:
    """`values[i]`, where `index` falls in part i of a range that is cut into parts of the given `lengths`."""
    result = values[-1]
    for i in reversed(range(len(lengths) - 1)):
        result = choose(index < sum(lengths[: i + 1]), values[i], result)
    return result


def _within_part(index: Expr, lengths: Sequence[Expr]) -> Expr:
    return index - _of_part(index, lengths, [sum(lengths[:i]) for i in range(len(lengths))])
