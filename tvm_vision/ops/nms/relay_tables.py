"""Relay's `get_valid_counts` and `non_max_suppression`, as its CPU code computes them.

Each front end lays out its table of boxes in its own way, and Relay's environment cannot compile a variant for it. So
the columns are arguments here, and one module serves them all. Thresholds and limits are tensors, as they are in Relay.
"""

import math
from typing import NamedTuple

from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, cast, clamp, select
from tvm_vision.language.search import partition_point
from tvm_vision.language.tabulate import Tabulate

from ..boxes.boxes import Overlap
from ..sort.keys import last_key, score_key
from ..sort.sorting import Sort
from .greedy import Suppress
from .interchange import ordered_corners, rows_at, valid_first


@register
def relay_valid_counts(inputs: Inputs, schedule: Schedule) -> Results:
    """First the rows whose score is over the threshold and whose class is not negative, then rows of -1."""
    data = inputs.tensor("data", ["batch", "n", "columns"], "float32")
    threshold = inputs.tensor("score_threshold", [1], "float32")
    score_index = _column(inputs, data, "score_index")
    class_of = _classes(inputs, data)
    return valid_first(
        schedule, data, lambda b, i: tirx.all(data[b, i, score_index] > threshold[0], class_of[b, i] >= 0)
    )


@register
def relay_nms(inputs: Inputs, schedule: Schedule) -> Results:
    """Of each image's first `valid_count` rows: the kept rows' indices, their count, and all rows sorted by score.

    Whatever is not kept is -1. `capacity` is an upper bound on `max_output`, and a negative `max_output` is no limit.
    An IoU equal to the threshold suppresses, and a threshold of 0 leaves the valid rows as they are. A row of a
    negative class suppresses nothing. A row whose score is not positive is no candidate, and does not count toward
    the limit: it is kept unless the limit has been reached.
    """
    data = inputs.tensor("data", ["batch", "n", "columns"], "float32")
    batch, n, _ = data.shape
    valid_count = inputs.tensor("valid_count", [batch], "int32")
    indices = inputs.tensor("indices", [batch, n], "int32")
    limit = inputs.tensor("max_output", [1], "int32")(0)
    iou = inputs.tensor("iou_threshold", [1], "float32")(0)
    corners = ordered_corners(data, _column(inputs, data, "coord_start", 4), "float32")
    score_index = _column(inputs, data, "score_index")
    class_of = _classes(inputs, data)
    top_k = inputs.count("top_k", at_most=n)
    capacity = inputs.count("capacity", at_most=top_k)
    threshold = select(iou > 0, cast(0, "float32"), math.inf)

    def key(b: Expr, i: Expr) -> Expr:
        return select(i < valid_count[b], select(iou > 0, score_key(data[b, i, score_index]), 0), last_key("uint32"))

    def length(b: Expr) -> Expr:
        return clamp(valid_count[b], 0, select(iou > 0, top_k, n))

    def score(b: Expr, rank: Expr) -> Expr:
        return select(rank < length(b), data[b, order[b, rank], score_index], 0)

    def box(b: Expr, rank: Expr, k: Expr) -> Expr:
        return select(groups[b, rank] >= 0, corners[b, order[b, rank], k], 0)

    numbers = te.compute((batch, n), lambda b, i: cast(i, "int32"), "numbers")
    (order,) = schedule(Sort(te.compute((batch, n), key, "keys"), [numbers], axis=1))
    scores = te.compute((batch, n), score, "scores", tag=STORED)
    groups = te.compute((batch, n), lambda b, rank: class_of[b, order[b, rank]], "groups", tag=STORED)
    boxes = te.compute((batch, n, 4), box, "boxes", tag=STORED)
    kept, count = schedule(Suppress(boxes, scores, threshold, Overlap(_just_below(iou)), capacity, groups, top_k))

    def totals(let: Let, b: Expr) -> dict[str, Expr]:
        candidates = partition_point(0, n, lambda rank: scores[b, rank] > threshold)
        is_full = let(tirx.all(iou > 0, limit >= 0, count[b] >= limit))
        survivors = let(select(is_full, limit, count[b]))
        total = survivors + select(is_full, 0, length(b) - candidates)
        return {"candidates": candidates, "survivors": survivors, "total": total}

    return _relay_results(schedule, data, indices, order, _KeptRanks(kept, **schedule(Tabulate([batch], totals))))


class _KeptRanks(NamedTuple):
    """The ranks by score of the rows that Relay keeps: the survivors of NMS, then those that were no candidates."""

    ranks: te.Tensor
    """[B, capacity], of the survivors."""
    candidates: te.Tensor
    """[B] counts, like the next two."""
    survivors: te.Tensor
    total: te.Tensor

    def at(self, b: Expr, position: Expr) -> Expr:
        """-1 past the total."""
        later = select(position < self.total[b], self.candidates[b] + position - self.survivors[b], -1)
        return tirx.if_then_else(position < self.survivors[b], cast(self.ranks[b, position], "int32"), later)

    def contain(self, let: Let, b: Expr, rank: Expr) -> Expr:
        earlier_survivors = partition_point(0, self.survivors[b], lambda j: self.ranks[b, j] < rank)
        return let(self.at(b, let(earlier_survivors + tirx.max(rank - self.candidates[b], 0)))) == rank


def _relay_results(
    schedule: Schedule, data: te.Tensor, indices: te.Tensor, order: te.Tensor, kept: _KeptRanks
) -> Results:
    def fields(let: Let, b: Expr, i: Expr) -> dict[str, Expr]:
        rank = let(kept.at(b, i))
        index = tirx.if_then_else(rank >= 0, indices[b, order[b, tirx.max(rank, 0)]], -1)
        return {"kept": index, "ranked": select(kept.contain(let, b, i), order[b, i], -1)}

    found = schedule(Tabulate(list(order.shape), fields))
    count = te.compute((data.shape[0], 1), lambda b, _: kept.total[b], "count")
    return {"kept": found["kept"], "count": count, "rows": rows_at(data, found["ranked"])}


def _column(inputs: Inputs, data: te.Tensor, name: str, width: int = 1) -> Expr:
    """An argument that is the first of `width` columns."""
    index = inputs.scalar(name, "int32")
    last = data.shape[2] - width
    inputs.require(tirx.all(index >= 0, index <= last), f"{name}: expected 0 to {{}}, got {{}}", last, index)
    return index


def _classes(inputs: Inputs, data: te.Tensor) -> te.Tensor:
    """[B, N], from the column that the argument `id_index` names. If that is negative, every class is 0."""
    index = inputs.scalar("id_index", "int32")
    last = data.shape[2] - 1
    inputs.require(index <= last, "id_index: expected at most {}, got {}", last, index)
    return te.compute(data.shape[:2], lambda b, i: select(index >= 0, data[b, i, tirx.max(index, 0)], 0), "classes")


def _just_below(number: Expr) -> Expr:
    """The float32 before a positive one, so that `>` means `>=`."""
    return select(number > 0, tirx.reinterpret("float32", tirx.reinterpret("int32", number) - 1), 0)
