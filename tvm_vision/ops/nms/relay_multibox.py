"""SSD's box decoding, as Relay's `multibox_transform_loc` computes it on the CPU."""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, clamp, select
from tvm_vision.language.tabulate import Fields, Tabulate

from ..boxes.boxes import Box
from .labels import BestClass, no_score

_LOWEST_SCORE = -1
"""Relay's search for the best class starts from this score and class 0."""


@register
def relay_multibox(inputs: Inputs, schedule: Schedule) -> Results:
    """A row (class, score, x1, y1, x2, y2) for each anchor, with its best class.

    A box whose score is below the threshold is background. With `keep_background` that is class 0. Otherwise class 0
    does not compete, the others count from 0, and a background row has the class -1 and no box. `relay_valid_counts`
    removes such rows.
    """
    cls_prob = inputs.tensor("cls_prob", ["batch", "classes", "n"], "float32")
    batch, classes, n = cls_prob.shape
    loc_pred = inputs.tensor("loc_pred", [batch, 4 * n], "float32")
    anchors = inputs.tensor("anchor", [1, n, 4], "float32")
    threshold = inputs.scalar("threshold", "float32")
    variances = [inputs.scalar(f"variance_{name}", "float32") for name in "xywh"]
    clip = inputs.scalar("clip", "int32") != 0
    first_class = select(inputs.scalar("keep_background", "int32") != 0, cast(0, "int32"), 1)

    def competing_score(b: Expr, i: Expr, c: Expr) -> Expr:
        return select(c >= first_class, cls_prob[b, c, i], no_score("float32"))

    best_scores, best_classes = schedule(BestClass(te.compute((batch, n, classes), competing_score), threshold))

    def row(let: Let, b: Expr, i: Expr) -> Fields:
        has_class = let(best_scores[b, i] > _LOWEST_SCORE)
        score = let(select(has_class, best_scores[b, i], _LOWEST_SCORE))
        label = let(select(tirx.all(has_class, score >= threshold), best_classes[b, i], 0) - first_class)
        corners = [ir.variable(0, "float32") for _ in Box._fields]
        with ir.when(label >= 0):
            deltas = [let(loc_pred[b, 4 * i + k] * variance) for k, variance in enumerate(variances)]
            box = _decode(Box(*map(let, Box.at(anchors, 0, i))), *deltas)
            for corner, value in zip(corners, map(let, box), strict=True):
                corner.value = select(clip, clamp(value, 0, 1), value)
        return {"rows": (cast(label, "float32"), score, *(corner.value for corner in corners))}

    return schedule(Tabulate([batch, n], row))


def _decode(anchor: Box, dx: Expr, dy: Expr, dw: Expr, dh: Expr) -> Box:
    width, height = anchor.x2 - anchor.x1, anchor.y2 - anchor.y1
    cx = dx * width + (anchor.x1 + anchor.x2) * 0.5
    cy = dy * height + (anchor.y1 + anchor.y2) * 0.5
    return Box.around(cx, cy, tirx.exp(dw) * width, tirx.exp(dh) * height)
