"""ONNX's NonMaxSuppression for onnxruntime, which allocates a result of exactly the selected rows.

It has two passes. `onnx_nms` suppresses and counts. Once the host knows the count, `onnx_nms_rows` writes that many
rows. So unlike `all_class_nms` it writes no padding, which matters because most exporters set no limit.
"""

import math
from collections.abc import Callable

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, clamp, product, select
from tvm_vision.language.prefix_sums import PrefixSums
from tvm_vision.language.search import partition_point
from tvm_vision.language.tabulate import Tabulate

from ..boxes.boxes import Overlap, corners
from ..sort.keys import passes
from .greedy import Suppress, SuppressClasses
from .interchange import ordered_corners
from .labels import no_score


@register
def onnx_nms(inputs: Inputs, schedule: Schedule) -> Results:
    """The first pass. Its results are the arguments of `onnx_nms_rows`.

    A single class, which is how exporters write plain NMS, takes the kernels that spread one list over the whole GPU.
    The choice is made at run time: each of the two requests gets either the whole batch or an empty one.
    """
    given = inputs.tensor("boxes", ["batch", "n", 4], "float32")
    table = inputs.tensor("scores", ["batch", "classes", "n"], "float32")
    batch, classes, n = table.shape
    limit = tirx.min(tirx.max(inputs.scalar("max_output_boxes_per_class", "int32"), 0), n)
    overlap = Overlap(inputs.scalar("iou_threshold", "float32", least=0, most=1))
    threshold = _score_threshold(inputs)
    is_centered = inputs.scalar("center_point_box", "int32") != 0
    from_centers, from_corners = corners(given, "cxcywh", "float32"), ordered_corners(given, 0, "float32")

    def boxes_of(images: Expr) -> te.Tensor:
        return te.compute((images, n, 4), lambda *i: select(is_centered, from_centers[i], from_corners[i]), "corners")

    single, several = select(classes == 1, batch, 0), select(classes == 1, 0, batch)
    list_scores = te.compute((single, n), lambda b, i: table[b, 0, i], "list_scores")
    list_kept, list_counts = schedule(Suppress(boxes_of(single), list_scores, threshold, overlap, limit))
    class_scores = te.compute((several, n, classes), lambda b, i, c: table[b, c, i], "class_scores")
    _, class_kept, class_counts = schedule(SuppressClasses(boxes_of(several), class_scores, threshold, overlap, limit))

    def count(b: Expr, c: Expr) -> Expr:
        return tirx.if_then_else(classes == 1, list_counts[b], class_counts[b, c])

    return {"list_kept": list_kept, "class_kept": class_kept, **_row_starts(schedule, batch, classes, count)}


@register
def onnx_nms_rows(inputs: Inputs, schedule: Schedule) -> Results:
    """The second pass: rows of (image, class, box), by image, then class, then falling score."""
    list_kept = inputs.tensor("list_kept", ["single", "limit"], "int64")
    class_kept = inputs.tensor("class_kept", ["several", "classes", "limit"], "int32")
    single = list_kept.shape[0]
    several, classes, limit = class_kept.shape
    class_starts = inputs.tensor("class_starts", ["batch", classes + 1], "int32")
    batch = class_starts.shape[0]
    image_starts = inputs.tensor("image_starts", [batch], "int32")
    count = inputs.count("count")
    inputs.require(select(classes == 1, single, several) == batch, "expected kept boxes for {} images", batch)
    inputs.require(count <= product(batch, classes, limit), "count: expected no more than are kept, got {}", count)

    def fields(let: Let, row: Expr) -> dict[str, Expr]:
        b = let(partition_point(1, batch, lambda b: image_starts[b] <= row) - 1)
        in_image = let(row - image_starts[b])
        c = let(partition_point(1, classes, lambda c: class_starts[b, c] <= in_image) - 1)
        rank = let(clamp(in_image - class_starts[b, c], 0, limit - 1))
        box = tirx.if_then_else(classes == 1, list_kept[b, rank], cast(class_kept[b, c, rank], "int64"))
        return {"selected_indices": (cast(b, "int64"), cast(c, "int64"), box)}

    return schedule(Tabulate([count], fields))


def _score_threshold(inputs: Inputs) -> Expr:
    """In ONNX no score exceeds a NaN threshold, whereas our requests read NaN as no threshold."""
    given = inputs.scalar("score_threshold", "float32", allows_nan=True)
    is_given = inputs.scalar("has_score_threshold", "int32") != 0
    return select(is_given, select(passes(given, None), given, math.inf), no_score("float32"))


def _row_starts(schedule: Schedule, batch: Expr, classes: Expr, count: Callable[[Expr, Expr], Expr]) -> Results:
    """Exclusive prefix sums of the counts: of the classes within each image, and then of the images."""
    class_starts = schedule(PrefixSums("class_starts", batch, classes, count))
    with ir.Program("image_starts") as program:
        image_starts = program.array("image_starts", (batch,), "int32")
        total = program.array("count", (1,), "int32")
        for _ in schedule.each(1):
            start = ir.variable(0)
            for b in ir.loop(batch):
                image_starts[b] = start.value
                start.value += class_starts[b, classes]
            total[0] = start.value
    return {"class_starts": class_starts, "image_starts": image_starts.tensor, "count": total.tensor}
