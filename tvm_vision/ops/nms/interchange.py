"""NMS in the forms that other graph formats define: ONNX's, and those of TVM's own vision operators.

These have no public function. The graph front ends substitute them for the original operators.
"""

from collections.abc import Callable

from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, cast, compute_type, dtype_of, pick, select
from tvm_vision.language.prefix_sums import PrefixSums
from tvm_vision.language.search import partition_point
from tvm_vision.language.tabulate import Tabulate

from ..boxes.boxes import Box, Overlap, corners
from ..sort.keys import score_key
from ..sort.sorting import Sort
from .greedy import Suppress, SuppressClasses


@register
def all_class_nms(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", centred: bool = False, per_image: bool = False
) -> Results:
    """ONNX's NonMaxSuppression: rows of (image, class, box), by image, then class, then falling score, and their count.

    With `per_image`, as in TensorFlow, each image has its own rows of (class, box), with their scores. Rows past a
    count hold 0. Boxes are `centred` (cx, cy, w, h), or two opposite corners in any order. The limit and the
    thresholds are tensors, because a graph may compute them. `capacity` is a bound on the limit, which sizes the rows.
    """
    compute_dtype = compute_type(dtype)
    given = inputs.tensor("boxes", ["batch", "n", 4], dtype)
    table = inputs.tensor("scores", ["batch", "classes", "n"], dtype)
    limit = inputs.tensor("max_per_class", [1], "int64")
    overlap = Overlap(inputs.tensor("iou_threshold", [1], compute_dtype)(0))
    threshold = inputs.tensor("score_threshold", [1], compute_dtype)(0)
    batch, classes, n = table.shape
    capacity = inputs.count("capacity", at_most=n)

    boxes = corners(given, "cxcywh", compute_dtype) if centred else ordered_corners(given, 0, compute_dtype)
    scores = te.compute((batch, n, classes), lambda b, i, c: cast(table[b, c, i], compute_dtype), "box_scores")
    _, kept, counts = schedule(SuppressClasses(boxes, scores, threshold, overlap, capacity))

    def count(b: Expr, c: Expr) -> Expr:
        return cast(tirx.max(tirx.min(cast(counts[b, c], "int64"), limit[0]), 0), "int32")

    class_starts = schedule(PrefixSums("class_starts", batch, classes, count))

    def survivor(let: Let, b: Expr, row: Expr, exists: Expr) -> tuple[Expr, Expr]:
        """The class and the box in one of an image's rows."""
        c = partition_point(0, select(exists, classes, 0), lambda c: class_starts[b, c + 1] <= row)
        return c, let(tirx.if_then_else(exists, kept[b, c, row - class_starts[b, c]], 0))

    if per_image:

        def image_row(let: Let, b: Expr, row: Expr) -> dict[str, Expr]:
            exists = let(row < class_starts[b, classes])
            c, box = survivor(let, b, row, exists)
            score = tirx.if_then_else(exists, table[b, c, box], cast(0, dtype))
            return {"indices": (cast(c, "int64"), cast(box, "int64")), "kept_scores": score}

        rows = schedule(Tabulate([batch, classes * n], image_row))
        return rows | {"count": te.compute([batch], lambda b: cast(class_starts[b, classes], "int64"), "count")}

    image_starts = schedule(PrefixSums("image_starts", 1, batch, lambda _, b: class_starts[b, classes]))

    def batch_row(let: Let, row: Expr) -> dict[str, Expr]:
        exists = let(row < image_starts[0, batch])
        b = partition_point(0, select(exists, batch, 0), lambda b: image_starts[0, b + 1] <= row)
        c, box = survivor(let, b, let(row - image_starts[0, b]), exists)
        return {"indices": tuple(cast(i, "int64") for i in (b, c, box))}

    rows = schedule(Tabulate([batch * classes * capacity], batch_row))
    return rows | {"count": te.compute([1], lambda _: cast(image_starts[0, batch], "int64"), "count")}


@register
def valid_rows(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", score_index: int = 1, id_index: int = 0
) -> Results:
    """TVM's `get_valid_counts`: first the rows whose score passes and whose class is not negative, then rows of -1.

    A negative `id_index` says that there is no class column.
    """
    data = inputs.tensor("data", ["batch", "n", "columns"], dtype)
    compute_dtype = compute_type(dtype)
    threshold = inputs.scalar("score_threshold", compute_dtype)

    def is_valid(b: Expr, i: Expr) -> Expr:
        has_class = cast(data[b, i, id_index], compute_dtype) >= 0 if id_index >= 0 else True
        return tirx.all(cast(data[b, i, score_index], compute_dtype) > threshold, has_class)

    return valid_first(schedule, data, is_valid)


def valid_first(schedule: Schedule, data: te.Tensor, is_valid: Callable[[Expr, Expr], Expr]) -> Results:
    """For each image, the count of its valid rows, those rows, and their indices. The rest is -1."""
    batch, n, _ = data.shape
    keys = te.compute((batch, n), lambda b, i: select(is_valid(b, i), cast(0, "uint8"), 1), "keys")
    positions = te.compute((batch, n), lambda b, i: select(is_valid(b, i), cast(i, "int32"), -1), "positions")
    (indices,) = schedule(Sort(keys, [positions], axis=1))
    count = schedule(Tabulate([batch], lambda let, b: {"count": partition_point(0, n, lambda i: indices[b, i] >= 0)}))
    return count | {"rows": rows_at(data, indices), "indices": indices}


@register
def table_nms(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = 0,
    result: str = "indices",
) -> Results:
    """TVM's `non_max_suppression`, among each image's first `valid_count` rows whose score passes.

    A negative `id_index` suppresses across classes. The `result` is the survivors' "indices" and their count, their
    "rows", or all rows "ranked" by score. Whatever did not survive is -1.
    """
    data = inputs.tensor("data", ["batch", "n", "columns"], dtype)
    compute_dtype = compute_type(dtype)
    batch, n, _ = data.shape
    valid_count = inputs.tensor("valid_count", [batch], "int32")
    original_indices = inputs.tensor("indices", [batch, n], "int32")
    overlap = Overlap(inputs.scalar("iou_threshold", compute_dtype, least=0))
    threshold = inputs.scalar("score_threshold", compute_dtype)
    first = inputs.count("top_k", at_most=n)
    limit = inputs.count("max_output", at_most=first)

    def score(b: Expr, i: Expr) -> Expr:
        return select(i < valid_count[b], cast(data[b, i, score_index], compute_dtype), threshold)

    rows = data
    scores = te.compute((batch, n), score, "scores", tag=STORED)
    if result == "ranked":
        keys = te.compute((batch, n), lambda b, i: score_key(scores[b, i]), "keys")
        positions = te.compute((batch, n), lambda b, i: cast(i, "int32"), "positions")
        order, scores = schedule(Sort(keys, [positions, scores], axis=1))
        rows = te.compute(data.shape, lambda b, i, k: data[b, order[b, i], k], "ranked_rows", tag=STORED)
    groups = None
    if id_index >= 0:
        groups = te.compute((batch, n), lambda b, i: cast(rows[b, i, id_index], compute_dtype), "groups")
    boxes = ordered_corners(rows, coord_start, compute_dtype)
    kept, count = schedule(Suppress(boxes, scores, threshold, overlap, limit, groups, first))

    def survivor(let: Let, b: Expr, i: Expr) -> dict[str, Expr]:
        position = partition_point(0, count[b], lambda j: kept[b, j] < i) if result == "ranked" else i
        row = let(tirx.if_then_else(position < count[b], cast(kept[b, position], "int32"), -1))
        if result == "indices":
            return {"kept": tirx.if_then_else(row >= 0, original_indices[b, row], -1)}
        return {"kept": select(row == i, row, -1) if result == "ranked" else row}

    survivors = schedule(Tabulate([batch, n], survivor))
    if result == "indices":
        return survivors | {"count": te.compute((batch, 1), lambda b, _: count[b], "total")}
    return {"rows": rows_at(rows, survivors["kept"])}


def ordered_corners(table: te.Tensor, start: int, dtype: str) -> te.Tensor:
    """Boxes [B, N, 4] from four columns that hold two opposite corners."""

    def corner(b: Expr, i: Expr, k: Expr) -> Expr:
        box = Box(*(cast(table[b, i, start + column], dtype) for column in range(4)))
        pairs = (box.x1, box.x2), (box.y1, box.y2), (box.x2, box.x1), (box.y2, box.y1)
        return pick(k, [select(pairs[j % 2][0] > pairs[j % 2][1], other, own) for j, (own, other) in enumerate(pairs)])

    return te.compute([*table.shape[:2], 4], corner, "ordered_corners")


def rows_at(data: te.Tensor, rows: te.Tensor) -> te.Tensor:
    """The rows of each image in a given order, and -1 where that is -1."""

    def element(b: Expr, i: Expr, k: Expr) -> Expr:
        return tirx.if_then_else(rows[b, i] >= 0, data[b, rows[b, i], k], cast(-1, dtype_of(data)))

    return te.compute(data.shape, element, "rows")
