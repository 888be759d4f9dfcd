"""Relay's `get_valid_counts` and `non_max_suppression`, as its code for the CPU computes them.

Each front end lays out its table of boxes in its own way, and Relay's environment cannot compile a variant for it. So
the columns are arguments here, and one module serves them all. Thresholds and limits are tensors, as they are in Relay.
"""

import math

from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, cast, clamp, select
from tvm_vision.language.search import partition_point
from tvm_vision.language.tabulate import Tabulate

from ..boxes.boxes import Overlap
from ..sort.keys import last_key, score_key
from ..sort.sorting import Sort
from .greedy import Suppress
from .interchange import rows_at, upright, valid_first


@register
def relay_valid_counts(inputs: Inputs, schedule: Schedule) -> Results:
    """First the rows whose score is over the threshold and whose class is not negative, then rows of -1."""
    data = inputs.tensor("data", ["batch", "n", "columns"], "float32")
    threshold = inputs.tensor("score_threshold", [1], "float32")
    score_index, class_of = _column(inputs, data, "score_index"), _classes(inputs, data)
    return valid_first(
        schedule, data, lambda b, i: tirx.all(data[b, i, score_index] > threshold[0], class_of[b, i] >= 0)
    )


@register
def relay_nms(inputs: Inputs, schedule: Schedule) -> Results:
    """Of each image's first `valid_count` rows: the survivors' indices, their count, and all rows ranked by score.

    Whatever did not survive is -1. `capacity` is a bound on `max_output`, and a negative `max_output` is no limit.
    An IoU equal to the threshold suppresses, and a threshold of 0 leaves the valid rows as they are. A row of a
    negative class suppresses nothing. A row whose score is not positive takes no part, and is not counted: it survives
    unless the limit has been reached.
    """
    data = inputs.tensor("data", ["batch", "n", "columns"], "float32")
    batch, n, _ = data.shape
    valid_count, names = inputs.tensor("valid_count", [batch], "int32"), inputs.tensor("indices", [batch, n], "int32")
    limit, iou = inputs.tensor("max_output", [1], "int32")(0), inputs.tensor("iou_threshold", [1], "float32")(0)
    coord_start, score_index = _column(inputs, data, "coord_start", 4), _column(inputs, data, "score_index")
    class_of, first = _classes(inputs, data), inputs.count("top_k", at_most=n)
    capacity = inputs.count("capacity", at_most=first)
    threshold = select(iou > 0, cast(0, "float32"), math.inf)

    def key(b: Expr, i: Expr) -> Expr:
        return select(i < valid_count[b], select(iou > 0, score_key(data[b, i, score_index]), 0), last_key("uint32"))

    def length(b: Expr) -> Expr:
        return clamp(valid_count[b], 0, select(iou > 0, first, n))

    def score(b: Expr, rank: Expr) -> Expr:
        return select(rank < length(b), data[b, order[b, rank], score_index], 0)

    def box(b: Expr, rank: Expr, k: Expr) -> Expr:
        return select(groups[b, rank] >= 0, corners[b, order[b, rank], k], 0)

    numbers = te.compute((batch, n), lambda b, i: cast(i, "int32"), "numbers")
    (order,) = schedule(Sort(te.compute((batch, n), key, "keys"), [numbers], axis=1))
    corners, scores = upright(data, coord_start, "float32"), te.compute((batch, n), score, "scores", tag=STORED)
    groups = te.compute((batch, n), lambda b, rank: class_of[b, order[b, rank]], "groups", tag=STORED)
    boxes, overlap = te.compute((batch, n, 4), box, "boxes", tag=STORED), Overlap(_just_below(iou))
    kept, count = schedule(Suppress(boxes, scores, threshold, overlap, capacity, groups, first))

    def totals(let: Let, b: Expr) -> dict[str, Expr]:
        """The survivors are the `winners` of the suppression, and then the ranks from `candidates` on."""
        candidates = partition_point(0, n, lambda rank: scores[b, rank] > threshold)
        is_full = let(tirx.all(iou > 0, limit >= 0, count[b] >= limit))
        winners = let(select(is_full, limit, count[b]))
        total = winners + select(is_full, 0, length(b) - candidates)
        return {"candidates": candidates, "winners": winners, "total": total}

    candidates, winners, total = schedule(Tabulate([batch], totals)).values()

    def survivor(let: Let, b: Expr, i: Expr) -> dict[str, Expr]:
        def rank_at(position: Expr) -> Expr:
            later = select(position < total[b], candidates[b] + position - winners[b], -1)
            return let(tirx.if_then_else(position < winners[b], cast(kept[b, position], "int32"), later))

        rank, position = rank_at(i), partition_point(0, winners[b], lambda j: kept[b, j] < i)
        survives = rank_at(let(position + tirx.max(i - candidates[b], 0))) == i
        name = tirx.if_then_else(rank >= 0, names[b, order[b, tirx.max(rank, 0)]], -1)
        return {"kept": name, "ranked": select(survives, order[b, i], -1)}

    found = schedule(Tabulate([batch, n], survivor))
    counts = te.compute((batch, 1), lambda b, _: total[b], "count")
    return {"kept": found["kept"], "count": counts, "rows": rows_at(data, found["ranked"])}


def _column(inputs: Inputs, data: te.Tensor, name: str, width: int = 1) -> Expr:
    """An argument that is the first of so many columns."""
    index, last = inputs.scalar(name, "int32"), data.shape[2] - width
    inputs.require(tirx.all(index >= 0, index <= last), f"{name}: expected 0 to {{}}, got {{}}", last, index)
    return index


def _classes(inputs: Inputs, data: te.Tensor) -> te.Tensor:
    """[B, N], from the column that the argument `id_index` names. If that is negative, every class is 0."""
    index, last = inputs.scalar("id_index", "int32"), data.shape[2] - 1
    inputs.require(index <= last, "id_index: expected at most {}, got {}", last, index)
    return te.compute(data.shape[:2], lambda b, i: select(index >= 0, data[b, i, tirx.max(index, 0)], 0), "classes")


def _just_below(number: Expr) -> Expr:
    """The float32 before a positive one, so that `>` means `>=`."""
    return select(number > 0, tirx.reinterpret("float32", tirx.reinterpret("int32", number) - 1), 0)
