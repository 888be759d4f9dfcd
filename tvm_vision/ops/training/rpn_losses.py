"""What a region proposal network learns from, and its losses. Only sampled anchors are encoded or read."""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, select
from tvm_vision.language.tabulate import Fields, Tabulate

from ..boxes.boxes import Box
from ..boxes.coding import BoxCoder
from .loss_terms import RCNN_BETA, binary_cross_entropy, smooth_l1
from .matching import BELOW_LOW, MatchBoxes
from .sampling import NEGATIVE, NEITHER, POSITIVE, Sampler, sample_size
from .sums import TabulateSums

_LOSSES = "objectness_loss", "box_loss"


@register
def sample_anchors(inputs: Inputs, schedule: Schedule, *, dtype: str = "float32") -> Results:
    """Matches, samples and encodes the anchors [N, 4]. An image's slots hold positives, negatives, and then padding."""
    anchors = inputs.tensor("anchors", ["n", 4], dtype)
    per_cell = inputs.count("per_cell", least=1)
    targets = inputs.tensor("targets", ["batch", "g", 4], dtype)
    batch = targets.shape[0]
    shared = te.compute((1, *anchors.shape), lambda _, i, k: anchors[i, k], "shared_anchors")
    matches = schedule(MatchBoxes.declare(inputs, shared, targets))
    sampler = Sampler.declare(inputs, batch)
    coder = BoxCoder.declare(inputs, batch, compute_type(dtype), None, clip=False)
    inputs.require(tirx.min(anchors.shape[0], targets.shape[1]) > 0, "expected an anchor and a row of targets")

    def kind(b: Expr, i: Expr) -> Expr:
        match = ir.let(matches[b, i])
        return select(match >= 0, POSITIVE, select(match == BELOW_LOW, cast(NEGATIVE, "int32"), NEITHER))

    indices, counts = sampler(schedule, anchors.shape[0], kind)

    def sampled(let: Let, b: Expr, slot: Expr) -> Fields:
        i = let(tirx.max(indices[b, slot], 0))
        deltas = coder.encode(Box.at(anchors, i), Box.at(targets, b, cast(tirx.max(matches[b, i], 0), "int32")))
        return {
            "cells": cast(i // per_cell, "int64"),
            "shapes": i % per_cell,
            "deltas": tuple(select(slot < counts[POSITIVE, b], delta, 0) for delta in deltas),
        }

    return schedule(Tabulate(indices.shape, sampled)) | {"counts": counts}


@register
def rpn_losses(inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", box_dtype: str = "float32") -> Results:
    """For the cells of `sample_anchors`: two losses, and their gradients for the logits and for the deltas."""
    compute_dtype = compute_type(box_dtype)
    logits = inputs.tensor("logits", ["batch", "slots", "per_cell"], dtype, "strided")
    batch, slots, per_cell = logits.shape
    deltas = inputs.tensor("deltas", [batch, slots, 4 * per_cell], dtype, "strided")
    shapes = inputs.tensor("shapes", [batch, slots], "int32")
    expected = inputs.tensor("expected", [batch, slots, 4], box_dtype)
    counts = inputs.tensor("counts", [2, batch], "int32")

    def terms(b: Expr, slot: Expr, a: Expr) -> Fields:
        is_positive = slot < counts[POSITIVE, b]
        is_sampled = tirx.all(slot < counts[POSITIVE, b] + counts[NEGATIVE, b], a == shapes[b, slot])
        weight = ir.let(select(is_sampled, 1 / cast(sample_size(counts), compute_dtype), 0))
        objectness = binary_cross_entropy(ir.let(cast(logits[b, slot, a], compute_dtype)), is_positive).times(weight)
        predicted = [deltas[b, slot, 4 * a + k] for k in range(4)]
        box_weight = ir.let(select(is_positive, weight, 0))
        box_loss, slopes = smooth_l1(predicted, Box.at(expected, b, slot), RCNN_BETA, box_weight)
        return {
            "objectness_loss": objectness.value,
            "box_loss": box_loss,
            "logits_gradient": objectness.slope,
            "deltas_gradient": slopes,
        }

    return schedule(TabulateSums((), logits.shape, _LOSSES, compute_dtype, terms))
