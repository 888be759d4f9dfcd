"""From the queries of a DETR to detections. Boxes are fractions of the image, and nothing is suppressed."""

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of

from ..boxes.boxes import corners
from ..images.placement import declare_image_sizes
from ..nms.detections import DetectionTable
from ..nms.labels import BestClass, declare_classes, mask_unlisted
from ..rcnn.softmax import TabulateSoftmax
from ..sort.keys import passes, score_key
from ..sort.sorting import Sort
from ..yolo.nms_free import BestRows

_MAX_QUERIES = 65536
"""A bound far above the few hundred queries of real models."""
_SCORE, _CLASS, _COLUMNS = 4, 5, 6


@attrs.frozen(eq=False)
class BestPairs(Request[Results]):
    """Each image's best `limit` pairs of a query and a class whose score `passes`, as the fields of `Detections`.

    Pairs are numbered by query and then by class, and equal scores come in that order.
    """

    boxes: te.Tensor
    """[B, Q, 4]"""
    scores: te.Tensor
    """[B, Q, C]"""
    threshold: Expr
    limit: Expr
    labels: None = None
    indices: None = None

    @property
    def pairs(self) -> Expr:
        return self.scores.shape[1] * self.scores.shape[2]

    @property
    def capacity(self) -> Expr:
        """The most rows that an image can fill."""
        return tirx.min(self.limit, self.pairs)

    def score(self, b: Expr, pair: Expr) -> Expr:
        return self.scores[b, *self._split(pair)]

    def write(self, table: DetectionTable, b: Expr, row: Expr, pair: Expr) -> None:
        table.write(b, row, *map(ir.let, self._split(pair)))

    def compute(self, schedule: Schedule) -> Results:
        shape = self.scores.shape[0], self.pairs
        keys = te.compute(shape, lambda b, pair: score_key(self.score(b, pair)), "keys")
        numbers = te.compute(shape, lambda b, pair: cast(pair, "int32"), "pairs")
        (best,) = schedule(Sort(keys, [numbers], 1, self.capacity))
        with ir.Program("best_pairs") as program:
            table = DetectionTable(program, self)
            for b in schedule.each(shape[0]):
                count = ir.variable(0)
                for row in ir.loop(self.capacity):
                    pair = ir.let(best[b, row])
                    with ir.when(passes(ir.let(self.score(b, pair)), self.threshold)):
                        self.write(table, b, count.value, pair)
                        count.value += 1
                for row in ir.loop(count.value, self.limit):
                    table.pad(b, row)
                table.count[b] = count.value
        return table.results()

    def _split(self, pair: Expr) -> tuple[Expr, Expr]:
        return pair // self.scores.shape[2], pair % self.scores.shape[2]


@attrs.frozen(eq=False)
class _Selection:
    """The arguments that follow the network's outputs."""

    image_sizes: te.Tensor
    threshold: Expr
    limit: Expr
    classes: te.Tensor | None
    dtype: str

    @classmethod
    def declare(
        cls, inputs: Inputs, output: te.Tensor, dtype: str, size_dtype: str | None, class_dtype: str | None
    ) -> "_Selection":
        batch, queries = output.shape[0], output.shape[1]
        message = f"{output.name}: expected at most {_MAX_QUERIES:,} queries, got {{}}"
        inputs.require(queries <= _MAX_QUERIES, message, queries)
        sizes = declare_image_sizes(inputs, batch, size_dtype)
        threshold = inputs.scalar("score_threshold", dtype, allows_nan=True)
        return cls(sizes, threshold, inputs.count("max_output"), declare_classes(inputs, class_dtype), dtype)

    def in_pixels(self, fractions: te.Tensor, box_format: str) -> te.Tensor:
        """Corners [B, Q, 4], from the first four columns."""
        leading = te.compute((*fractions.shape[:2], 4), lambda b, query, k: fractions[b, query, k], "fractions")
        boxes = corners(leading, box_format, self.dtype)

        def corner(b: Expr, query: Expr, k: Expr) -> Expr:
            row = tirx.min(b, self.image_sizes.shape[0] - 1)
            width, height = (cast(self.image_sizes[row, axis], self.dtype) for axis in range(2))
            return boxes[b, query, k] * tirx.Select(k % 2 == 0, width, height)

        return te.compute(boxes.shape, corner, "image_boxes")

    def best_pairs(self, schedule: Schedule, boxes: te.Tensor, scores: te.Tensor) -> Results:
        scores = scores if self.classes is None else mask_unlisted(scores, self.classes)
        return schedule(BestPairs(boxes, scores, self.threshold, self.limit))

    def best_rows(self, schedule: Schedule, boxes: te.Tensor, scores: te.Tensor, labels: te.Tensor) -> Results:
        """For scores and labels [B, Q]."""
        column = te.compute((*scores.shape, 1), lambda b, query, _: cast(scores[b, query], self.dtype), "column")
        column = column if self.classes is None else mask_unlisted(column, self.classes, labels)
        return schedule(BestRows(boxes, column, labels, self.threshold, self.limit))


@register
def detr_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    box_dtype: str = "float32",
    activation: str = "sigmoid",
    size_dtype: str | None = "int32",
    class_dtype: str | None = None,
) -> Results:
    compute_dtype = compute_type(dtype, box_dtype)
    logits = inputs.tensor("logits", ["batch", "queries", "channels"], dtype)
    fractions = inputs.tensor("boxes", ["batch", "queries", 4], box_dtype)
    selection = _Selection.declare(inputs, logits, compute_dtype, size_dtype, class_dtype)
    boxes = selection.in_pixels(fractions, "cxcywh")
    if activation == "sigmoid":
        scores = te.compute(
            logits.shape, lambda b, query, c: tirx.sigmoid(cast(logits[b, query, c], compute_dtype)), "scores"
        )
        return selection.best_pairs(schedule, boxes, scores)
    batch, queries, channels = logits.shape
    inputs.require(channels > 1, "logits: expected at least one class and 'no object', got {} in all", channels)
    every = schedule(TabulateSoftmax(logits, compute_dtype, lambda b, query, c, value: {"softmax": value}))["softmax"]
    scores = te.compute((batch, queries, channels - 1), lambda b, query, c: every[b, query, c], "scores")
    return selection.best_rows(schedule, boxes, *schedule(BestClass(scores, selection.threshold)))


@register
def detr_export_detect(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    export: str = "ranked",
    label_dtype: str = "int64",
    size_dtype: str | None = "int32",
    class_dtype: str | None = None,
) -> Results:
    """For exports that have done part of the post-processing. `export` says what the network gives:

    - "probabilities": [B, Q, 4+C], with cx, cy, w, h and each class's probability.
    - "ranked": [B, Q, 6], with cx, cy, w, h, a score and a class.
    - "separate": corners [B, Q, 4], scores [B, Q] and labels [B, Q].
    """
    compute_dtype = compute_type(dtype)
    columns = {"probabilities": "channels", "ranked": _COLUMNS, "separate": 4}[export]
    output = inputs.tensor("output", ["batch", "queries", columns], dtype)
    rows = output.shape[:2]
    if export == "separate":
        scores, labels = inputs.tensor("scores", rows, dtype), inputs.tensor("labels", rows, label_dtype)
    else:
        inputs.require(output.shape[2] > 4, "output: expected a box and scores, got {} columns", output.shape[2])
        scores, labels = _column(output, _SCORE), _column(output, _CLASS)
    selection = _Selection.declare(inputs, output, compute_dtype, size_dtype, class_dtype)
    boxes = selection.in_pixels(output, "xyxy" if export == "separate" else "cxcywh")
    if export == "probabilities":
        scores = te.compute(
            (*rows, output.shape[2] - 4), lambda b, q, c: cast(output[b, q, 4 + c], compute_dtype), "scores"
        )
        return selection.best_pairs(schedule, boxes, scores)
    return selection.best_rows(schedule, boxes, scores, _as_integers(labels))


def _column(table: te.Tensor, column: int) -> te.Tensor:
    return te.compute(table.shape[:2], lambda b, query: table[b, query, column], f"column{column}")


def _as_integers(labels: te.Tensor) -> te.Tensor:
    compute_dtype = compute_type(dtype_of(labels))
    return te.compute(
        labels.shape, lambda b, query: cast(cast(labels[b, query], compute_dtype), "int32"), "class_numbers"
    )
