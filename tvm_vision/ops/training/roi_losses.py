"""What an R-CNN's RoI heads learn from, and the losses of its box head."""

import math

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, cast, compute_type, select, unravel
from tvm_vision.language.tabulate import Fields, Table, Tabulate

from ..boxes.boxes import Box
from ..boxes.coding import BoxCoder
from .loss_terms import RCNN_BETA, smooth_l1
from .matching import BELOW_LOW, MatchBoxes
from .sampling import NEGATIVE, NEITHER, POSITIVE, Sampler, sample_size
from .sums import TabulateSums

_PADDING = -1
"""The label and the image of a row that counts in no loss."""
_LOSSES = "class_loss", "box_loss"


@register
def sample_rois(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", proposal_dtype: str = "float32"
) -> Results:
    """Matches, samples and encodes the proposals [B, M, 5] and the targets' own boxes.

    The rows of the results are the positives of all images, then their negatives, and then padding.
    """
    proposals = inputs.tensor("proposals", ["batch", "m", 5], proposal_dtype)
    batch, m, _ = proposals.shape
    proposal_count = inputs.tensor("proposal_count", [batch], "int32")
    targets = inputs.tensor("targets", [batch, "g", 4], dtype)
    labels = inputs.tensor("target_labels", targets.shape[:2], "int64")
    inputs.require(targets.shape[1] > 0, "targets: expected at least one row")

    def corner(b: Expr, i: Expr, k: Expr) -> Expr:
        """Padding is empty, so that it is no target's best match."""
        proposed = tirx.if_then_else(i < proposal_count[b], cast(proposals[b, i, 1 + k], dtype), cast(0, dtype))
        return tirx.if_then_else(i < m, proposed, targets[b, i - m, k])

    boxes = te.compute((batch, m + targets.shape[1], 4), corner, "candidates", STORED)
    matching = MatchBoxes.declare(inputs, boxes, targets)
    matches = schedule(matching)
    sampler = Sampler.declare(inputs, batch)
    coder = BoxCoder.declare(inputs, batch, compute_type(dtype), None, clip=False)

    def target_of(b: Expr, i: Expr) -> Expr:
        return ir.let(cast(tirx.max(matches[b, i], 0), "int32"))

    def kind(b: Expr, i: Expr) -> Expr:
        """As in torchvision, a target of class 0 is background, and one of a negative class is ignored."""
        unmatched = select(matches[b, i] == BELOW_LOW, cast(0, "int64"), _PADDING)
        label = ir.let(select(matches[b, i] >= 0, labels[b, target_of(b, i)], unmatched))
        is_real = tirx.any(i < proposal_count[b], tirx.all(i >= m, i - m < matching.count[b]))
        return select(tirx.all(is_real, label >= 0), select(label > 0, cast(POSITIVE, "int32"), NEGATIVE), NEITHER)

    indices, counts = sampler(schedule, boxes.shape[1], kind)
    with ir.Program("sampled_rois") as program:
        table = Table(program, (math.prod(indices.shape),))
        for task in schedule.each(math.prod(indices.shape)):
            b, slot = map(ir.let, unravel(task, indices.shape))
            is_real = indices[b, slot] >= 0
            is_positive = slot < counts[POSITIVE, b]
            i = ir.let(tirx.max(indices[b, slot], 0))
            g = ir.let(select(is_real, target_of(b, i), 0))
            deltas = coder.encode(Box.at(boxes, b, i), Box.at(targets, b, g))
            corners = (select(is_real, corner, 0) for corner in Box.at(boxes, b, i))
            fields = {
                "rois": (cast(select(is_real, b, _PADDING), dtype), *corners),
                "labels": select(is_positive, labels[b, g], select(is_real, cast(0, "int64"), _PADDING)),
                "matches": g,
                "deltas": tuple(select(is_positive, delta, 0) for delta in deltas),
            }
            table.write((_row_of(counts, indices.shape[1], b, slot),), fields)
    return table.results() | {"counts": counts}


def _row_of(counts: te.Tensor, slots: Expr, b: Expr, slot: Expr) -> Expr:
    """The number of slots before this one, by kind and then by image."""

    def bounds(image: Expr) -> tuple[Expr, Expr]:
        """The range of an image's slots that have this slot's kind."""
        positives = ir.let(counts[POSITIVE, image])
        real = ir.let(positives + counts[NEGATIVE, image])
        start, stop = ir.choose(kind, [(cast(0, "int32"), positives), (positives, real), (real, slots)])
        return start, stop

    positives = counts[POSITIVE, b]
    kind = ir.let(cast(slot >= positives, "int32") + cast(slot >= positives + counts[NEGATIVE, b], "int32"))
    row = ir.variable(0)
    for image in ir.loop(counts.shape[1]):
        start, stop = bounds(image)
        row.value += select(image < b, stop, select(image == b, slot, start))
    return row.value


@register
def box_head_losses(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", box_dtype: str = "float32"
) -> Results:
    """For rows of `sample_rois`: two losses, the first's gradient for the logits, and the second's for the deltas."""
    compute_dtype = compute_type(box_dtype)
    logits = inputs.tensor("logits", ["rows", "classes"], dtype)
    rows, classes = logits.shape
    deltas = inputs.tensor("deltas", [rows, 4 * classes], dtype)
    labels = inputs.tensor("labels", [rows], "int64")
    expected = inputs.tensor("expected", [rows, 4], box_dtype)
    counts = inputs.tensor("counts", [2, "batch"], "int32")
    inputs.require(classes > 0, "logits: expected at least one class")

    def logit(row: Expr, c: Expr) -> Expr:
        return cast(logits[row, c], compute_dtype)

    def terms(row: Expr) -> Fields:
        label = ir.let(cast(tirx.min(tirx.max(labels[row], 0), cast(classes - 1, "int64")), "int32"))
        weight = ir.let(select(labels[row] >= 0, 1 / cast(sample_size(counts), compute_dtype), 0))
        highest, total = ir.variable(logit(row, 0)), ir.variable(0, compute_dtype)
        for c in ir.loop(classes):
            highest.value = tirx.max(highest.value, logit(row, c))
        for c in ir.loop(classes):
            total.value += tirx.exp(logit(row, c) - highest.value)
        entropy = tirx.log1p(total.value - 1) + (highest.value - logit(row, label))
        predicted = [deltas[row, 4 * label + k] for k in range(4)]
        box_loss, slopes = smooth_l1(predicted, Box.at(expected, row), RCNN_BETA, ir.let(select(label > 0, weight, 0)))
        return {
            "class_loss": select(weight > 0, entropy * weight, 0),
            "box_loss": box_loss,
            "softmax": (highest.value, total.value, weight),
            "slopes": slopes,
        }

    found = schedule(TabulateSums((), (rows,), _LOSSES, compute_dtype, terms))
    softmax, slopes = found.pop("softmax"), found.pop("slopes")

    def for_logits(let: Let, row: Expr, c: Expr) -> Fields:
        highest, total, weight = (let(softmax[row, k]) for k in range(3))
        slope = tirx.exp(logit(row, c) - highest) / total - cast(cast(c, "int64") == labels[row], compute_dtype)
        return {"logits_gradient": select(weight > 0, slope * weight, 0)}

    def for_deltas(_: Let, row: Expr, column: Expr) -> Fields:
        return {"deltas_gradient": select(cast(column // 4, "int64") == labels[row], slopes[row, column % 4], 0)}

    return found | schedule(Tabulate(logits.shape, for_logits)) | schedule(Tabulate(deltas.shape, for_deltas))
