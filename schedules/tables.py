"""Writing results of a fixed shape, `Detections` and `Proposals`, on any target."""

from tvm_vision.ops.boxes import Box
from tvm_vision.ops.definition import Results
from tvm_vision.ops.expr import Expr, cast, dtype_of
from tvm_vision.ops.proposal import RepeatKept
from tvm_vision.ops.suppression import MergeClasses

from . import ir
from .base import TargetSchedule


class DetectionTable:
    def __init__(self, program: ir.Program, request: MergeClasses) -> None:
        self._request = request
        shape = request.scores.shape[0], request.limit
        self._fields = {
            "boxes": program.array("top_boxes", (*shape, 4), dtype_of(request.boxes)),
            "scores": program.array("top_scores", shape, dtype_of(request.scores)),
            "classes": program.array("top_classes", shape, "int32"),
            "indices": program.array("top_indices", shape, "int32"),
        }
        self.count = program.array("top_count", shape[:1], "int32")

    def write(self, b: Expr, row: Expr, index: Expr, c: Expr) -> None:
        request = self._request
        label = c if request.labels is None else request.labels[b, index]
        self._set(b, row, Box.at(request.boxes, b, index), request.scores[b, index, c], label, index)

    def pad(self, b: Expr, row: Expr) -> None:
        self._set(b, row, Box(0, 0, 0, 0), 0, -1, -1)

    def results(self) -> Results:
        return {name: array.tensor for name, array in (self._fields | {"count": self.count}).items()}

    def _set(self, b: Expr, row: Expr, box: Box, score: Expr, label: Expr, index: Expr) -> None:
        boxes, scores, classes, indices = self._fields.values()
        for corner, value in enumerate(box):
            boxes[b, row, corner] = value
        scores[b, row], classes[b, row], indices[b, row] = score, label, index


def repeat_kept(request: RepeatKept, schedule: TargetSchedule) -> Results:
    total, dtype = request.scores.shape[0] * request.rows, dtype_of(request.scores)
    with ir.Program("repeat_kept") as program:
        rois, scores = program.array("rois", (total, 5), dtype), program.array("roi_scores", (total,), dtype)

        def write(row: Expr, b: Expr, box: Box, score: Expr) -> None:
            for column, value in enumerate((b, *box)):
                rois[row, column] = value
            scores[row] = score

        for row in schedule.each(total):
            b = ir.let(row // request.rows)
            count = ir.let(request.count[b])
            with ir.cases() as case:
                with case(count > 0):
                    index = ir.let(cast(request.kept[b, row % request.rows % count], "int32"))
                    write(row, b, Box.at(request.boxes, b, index), request.scores[b, index])
                with case():
                    write(row, b, Box(0, 0, 0, 0), 0)
    return {"rois": rois.tensor, "scores": scores.tensor, "count": request.count}
