"""Masks, poses, rotated boxes and NMS-free detections from the outputs of YOLOv8 and its successors."""

import math

import attrs
from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, pick, select
from tvm_vision.options import ROTATED

from ..images.placement import Pair, Placement
from ..nms.labels import declare_classes, mask_unlisted
from ..nms.suppression import Selection, detect
from .detect import boxes_and_scores
from .layouts import require_boxes_along, require_selected_rows
from .masks import Masks, require_cells
from .nms_free import BestRows

_SCORE = 4
_CLASS = 5
_FIRST_EXTRA = 6
"""The columns of an NMS-free row."""


@attrs.frozen(eq=False)
class _Output:
    """A network's output. Each box has four coordinates, its class scores or its score and class, and extras."""

    x: te.Tensor
    nms_free: bool
    class_agnostic: bool = False
    multi_label: bool = False

    @classmethod
    def declare(cls, inputs: Inputs, dtype: str, nms_free: bool, *labeling: bool) -> "_Output":
        x = inputs.tensor("output", ["batch", "n", "channels"] if nms_free else ["batch", "channels", "n"], dtype)
        return cls(x, nms_free, *labeling)

    @property
    def dtype(self) -> str:
        return compute_type(dtype_of(self.x))

    @property
    def boxes(self) -> tuple[Expr, Expr]:
        """B and N."""
        return self.x.shape[0], self.x.shape[1 if self.nms_free else 2]

    @property
    def channels(self) -> Expr:
        return self.x.shape[2 if self.nms_free else 1]

    def require_extras(self, inputs: Inputs, count: Expr) -> None:
        if self.nms_free:
            holds = self.channels - _FIRST_EXTRA == count
            expected = "[B, N, 6+{}] from an NMS-free model"
        else:
            holds = self.channels - 4 > count
            expected = "[B, 4+C+{}, N]"
        inputs.require(holds, f"output: expected shape {expected}, got [{{}}, {{}}, {{}}]", count, *self.x.shape)

    def require_layout(self, inputs: Inputs, input_size: Pair) -> None:
        if self.nms_free:
            require_selected_rows(inputs, self.x, input_size)
        else:
            require_boxes_along(inputs, self.x, 2, input_size, "[B, channels, N]")

    def at(self, b: Expr, box: Expr, channel: Expr) -> Expr:
        return cast(self.x[b, box, channel] if self.nms_free else self.x[b, channel, box], self.dtype)

    def leading_columns(self) -> te.Tensor:
        return te.compute((*self.boxes, 4), lambda b, n, k: self.at(b, n, k), "leading")

    def best_rows(
        self, schedule: Schedule, boxes: te.Tensor, threshold: Expr, limit: Expr, classes: te.Tensor | None
    ) -> Results:
        labels = te.compute(self.boxes, lambda b, n: cast(self.at(b, n, _CLASS), "int32"), "labels")
        scores = te.compute((*self.boxes, 1), lambda b, n, _: self.at(b, n, _SCORE), "scores")
        scores = scores if classes is None else mask_unlisted(scores, classes, labels)
        return schedule(BestRows(boxes, scores, labels, threshold, limit))

    def detect(
        self, schedule: Schedule, placement: Placement, selection: Selection, extras: Expr, is_rotated: bool = False
    ) -> Results:
        boxes, scores = self.leading_columns(), None
        if not self.nms_free:
            boxes, scores = boxes_and_scores(self.x, self.channels - 4 - extras, self.dtype)
        if is_rotated:
            boxes = te.compute((*self.boxes, 5), lambda b, n, k: self._rotated(b, n, k), "rotated")
        reported = placement.undo(boxes, self.dtype)
        if scores is None:
            threshold = selection.score_threshold
            limit = selection.max_output
            return self.best_rows(schedule, reported, threshold, limit, selection.classes)
        return detect(schedule, selection, boxes, scores, self.class_agnostic, self.multi_label, reported=reported)

    def _rotated(self, b: Expr, box: Expr, k: Expr) -> Expr:
        """The network's angle is its last channel, in radians and clockwise."""
        value = self.at(b, box, select(k < 4, k, self.channels - 1))
        return select(k < 4, value, value * cast(-180 / math.pi, self.dtype))


@register
def yolov10_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    letterbox: str | None = None,
    size_dtype: str | None = "int32",
    class_dtype: str | None = None,
) -> Results:
    output = _Output.declare(inputs, dtype, nms_free=True)
    message = "output: expected shape [B, N, 6 or more], got [{}, {}, {}]"
    inputs.require(output.channels >= _FIRST_EXTRA, message, *output.x.shape)
    placement = Placement.declare(inputs, output.boxes[0], letterbox, size_dtype)
    output.require_layout(inputs, placement.input_size)
    threshold = inputs.scalar("score_threshold", output.dtype, allows_nan=True)
    limit = inputs.count("max_output")
    boxes = placement.undo(output.leading_columns(), output.dtype)
    return output.best_rows(schedule, boxes, threshold, limit, declare_classes(inputs, class_dtype))


@register
def yolov8_obb(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    nms_free: bool = False,
    class_agnostic: bool = False,
    multi_label: bool = False,
    class_dtype: str | None = None,
    letterbox: str | None = None,
    size_dtype: str | None = "int32",
) -> Results:
    output = _Output.declare(inputs, dtype, nms_free, class_agnostic, multi_label)
    output.require_extras(inputs, 1)
    placement = Placement.declare(inputs, output.boxes[0], letterbox, size_dtype)
    output.require_layout(inputs, placement.input_size)
    selection = Selection.declare(inputs, output.dtype, box_format=ROTATED, class_dtype=class_dtype)
    return output.detect(schedule, placement, selection, 1, is_rotated=True)


@register
def yolov8_pose(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    nms_free: bool = False,
    class_agnostic: bool = False,
    multi_label: bool = False,
    class_dtype: str | None = None,
    letterbox: str | None = None,
    size_dtype: str | None = "int32",
) -> Results:
    output = _Output.declare(inputs, dtype, nms_free, class_agnostic, multi_label)
    points = inputs.count("points", least=1)
    numbers = inputs.count("point_numbers", least=2)
    output.require_extras(inputs, points * numbers)
    placement = Placement.declare(inputs, output.boxes[0], letterbox, size_dtype)
    output.require_layout(inputs, placement.input_size)
    selection = Selection.declare(inputs, output.dtype, class_dtype=class_dtype)
    found = output.detect(schedule, placement, selection, points * numbers)

    def keypoint(b: Expr, row: Expr, point: Expr, k: Expr) -> Expr:
        box = found["indices"][b, row]
        value = output.at(b, box, output.channels - (points - point) * numbers + k)
        return tirx.if_then_else(box >= 0, select(k < 2, placement.moved(value, b, k), value), cast(0, output.dtype))

    return found | {"keypoints": te.compute((*found["indices"].shape, points, numbers), keypoint, "keypoints")}


@register
def yolov8_segment(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    nms_free: bool = False,
    class_agnostic: bool = False,
    multi_label: bool = False,
    class_dtype: str | None = None,
    letterbox: str | None = None,
) -> Results:
    """All images have one size, which is passed as two scalars because it is also the size of the masks."""
    output = _Output.declare(inputs, dtype, nms_free, class_agnostic, multi_label)
    prototypes = inputs.tensor("prototypes", ["batch", "planes", "height", "width"], dtype)
    planes = prototypes.shape[1]
    output.require_extras(inputs, planes)
    require_cells(inputs, prototypes)
    image = Pair(inputs.count("image_width", least=1), inputs.count("image_height", least=1)) if letterbox else None
    sizes = None if image is None else te.compute((1, 2), lambda _, k: pick(k, image), "image_wh")
    input_size = Pair(inputs.count("input_width", least=1), inputs.count("input_height", least=1))
    placement = Placement(letterbox, input_size, sizes, inputs.scalar("clip", "int32"))
    output.require_layout(inputs, placement.input_size)
    selection = Selection.declare(inputs, output.dtype, class_dtype=class_dtype)
    found = output.detect(schedule, placement, selection, planes)

    def coefficient(b: Expr, row: Expr, p: Expr) -> Expr:
        return output.at(b, found["indices"][b, row], output.channels - planes + p)

    coefficients = te.compute((*found["indices"].shape, planes), coefficient, "coefficients")
    masks = Masks(coefficients, prototypes, found["boxes"], input_size, image or input_size, letterbox or "stretch")
    return found | {"masks": schedule(masks)}
