"""Merging the boxes that each class keeps into one table of detections for each image."""

from typing import Protocol

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Request, Results, Schedule
from tvm_vision.language.expr import Expr, dtype_of

from ..boxes.boxes import columns_at
from ..sort.keys import precedes
from .greedy import Survivors


@attrs.frozen(eq=False)
class MergeClasses(Request[Results]):
    """Each image's best `limit` survivors, by descending score, then box, then class, as the fields of `Detections`.

    Rows past the count hold 0, and -1 in `classes` and `indices`.
    """

    survivors: Survivors
    boxes: te.Tensor
    """[B, N, 4 or 5] or [B, N, C, 4 or 5], as they are to be reported."""
    scores: te.Tensor
    """[B, N, C]"""
    limit: Expr
    labels: te.Tensor | None = None
    """[B, N], reported in place of the class."""
    indices: te.Tensor | None = None
    """[B, N], reported in place of the box's own index."""

    def compute(self, schedule: Schedule) -> Results:
        """A k-way merge: each class is already sorted, so each row takes the best of the classes' next survivors."""
        keys, indices, counts = self.survivors
        batch, _, classes = self.scores.shape
        with ir.Program("merge_classes") as program:
            table = DetectionTable(program, self)
            taken = program.array("taken", (batch, classes), "int32")
            for b in schedule.each(batch, batch == 1):
                total = ir.variable(0)
                for c in ir.loop(classes):
                    taken[b, c] = 0
                    total.value += counts[b, c]
                table.count[b] = tirx.min(total.value, self.limit)
                for row in ir.loop(table.count[b]):
                    best = ir.variable(-1)
                    best_key, best_index = ir.variable(0, dtype_of(keys)), ir.variable(0)
                    for c in ir.loop(classes):
                        with ir.when(taken[b, c] < counts[b, c]):
                            key, index = ir.let(keys[b, c, taken[b, c]]), ir.let(indices[b, c, taken[b, c]])
                            is_better = precedes(key, index, best_key.value, best_index.value)
                            with ir.when(tirx.any(best.value < 0, is_better)):
                                best.value = c
                                best_key.value, best_index.value = key, index
                    table.write(b, row, best_index.value, best.value)
                    taken[b, best.value] += 1
                for row in ir.loop(table.count[b], self.limit):
                    table.pad(b, row)
        return table.results()


class Candidates(Protocol):
    """The source of a table's rows. The fields are those of `MergeClasses`."""

    @property
    def boxes(self) -> te.Tensor: ...
    @property
    def scores(self) -> te.Tensor: ...
    @property
    def labels(self) -> te.Tensor | None: ...
    @property
    def indices(self) -> te.Tensor | None: ...
    @property
    def limit(self) -> Expr: ...


class DetectionTable:
    """The fields of `Detections`, for a program to write a row at a time."""

    def __init__(self, program: ir.Program, request: Candidates) -> None:
        self._request = request
        shape = request.scores.shape[0], request.limit
        self._fields = {
            "boxes": program.array("top_boxes", (*shape, request.boxes.shape[-1]), dtype_of(request.boxes)),
            "scores": program.array("top_scores", shape, dtype_of(request.scores)),
            "classes": program.array("top_classes", shape, "int32"),
            "indices": program.array("top_indices", shape, "int32"),
        }
        self.count = program.array("top_count", shape[:1], "int32")

    def write(self, b: Expr, row: Expr, index: Expr, c: Expr) -> None:
        request = self._request
        label = c if request.labels is None else request.labels[b, index]
        which = (b, index) if request.boxes.ndim == 3 else (b, index, c)
        score, *box = map(ir.let, (request.scores[b, index, c], *columns_at(request.boxes, *which)))
        self._set(b, row, box, score, label, index if request.indices is None else request.indices[b, index])

    def pad(self, b: Expr, row: Expr) -> None:
        self._set(b, row, [0] * int(self._request.boxes.shape[-1]), 0, -1, -1)

    def results(self) -> Results:
        return {name: array.tensor for name, array in (self._fields | {"count": self.count}).items()}

    def _set(self, b: Expr, row: Expr, box: list[Expr], score: Expr, label: Expr, index: Expr) -> None:
        boxes, scores, classes, indices = self._fields.values()
        for corner, value in enumerate(box):
            boxes[b, row, corner] = value
        scores[b, row] = score
        classes[b, row] = label
        indices[b, row] = index
