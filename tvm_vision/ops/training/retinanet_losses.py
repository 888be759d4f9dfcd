"""RetinaNet's losses. The logits are as large as the finest features, so one pass gives their loss and its gradient."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, select
from tvm_vision.language.tabulate import Fields

from ..boxes.boxes import Box
from ..boxes.coding import BoxCoder
from .loss_terms import focal_loss, smooth_l1
from .matching import BETWEEN_THRESHOLDS
from .sums import TabulateSums


@register
def retinanet_losses(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", box_dtype: str = "float32"
) -> Results:
    """The focal and the smooth L1 loss, the first's gradient for the logits, and the second's for the deltas.

    Each is the mean over the images of a sum that is divided by the image's number of positives.
    """
    compute_dtype = compute_type(box_dtype)
    logits = inputs.tensor("logits", ["batch", "n", "classes"], dtype)
    batch, n, _ = logits.shape
    deltas = inputs.tensor("deltas", [batch, n, 4], dtype)
    anchors = inputs.tensor("anchors", [n, 4], box_dtype)
    matches = inputs.tensor("matches", [batch, n], "int64")
    targets = inputs.tensor("targets", [batch, "g", 4], box_dtype)
    labels = inputs.tensor("target_labels", targets.shape[:2], "int64")
    coder = BoxCoder.declare(inputs, batch, compute_dtype, None, clip=False)
    beta = inputs.scalar("beta", compute_dtype, least=0)
    inputs.require(targets.shape[1] > 0, "targets: expected at least one row")

    def count(b: Expr, i: Expr) -> Fields:
        return {"positives": cast(matches[b, i] >= 0, "int32")}

    (positives,) = schedule(TabulateSums((batch,), (n,), ["positives"], "int32", count)).values()

    def box_terms(b: Expr, i: Expr) -> Fields:
        match = ir.let(matches[b, i])
        g = ir.let(cast(tirx.min(tirx.max(match, 0), cast(targets.shape[1] - 1, "int64")), "int32"))
        weight = ir.let(1 / (cast(tirx.max(positives[b], 1), compute_dtype) * cast(batch, compute_dtype)))
        expected = coder.encode(Box.at(anchors, i), Box.at(targets, b, g))
        loss, slopes = smooth_l1(Box.at(deltas, b, i), expected, beta, ir.let(select(match >= 0, weight, 0)))
        return {
            "box_loss": loss,
            "deltas_gradient": slopes,
            "own_class": select(match >= 0, cast(labels[b, g], "int32"), -1),
            "class_weight": select(match == BETWEEN_THRESHOLDS, 0, weight),
        }

    boxes = schedule(TabulateSums((), (batch, n), ["box_loss"], compute_dtype, box_terms))

    def class_terms(b: Expr, i: Expr, c: Expr) -> Fields:
        is_own = ir.let(boxes["own_class"][b, i] == c)
        term = focal_loss(ir.let(cast(logits[b, i, c], compute_dtype)), is_own)
        loss, slope = term.times(ir.let(boxes["class_weight"][b, i]))
        return {"class_loss": loss, "logits_gradient": slope}

    found = boxes | schedule(TabulateSums((), logits.shape, ["class_loss"], compute_dtype, class_terms))
    return {name: found[name] for name in ("class_loss", "box_loss", "logits_gradient", "deltas_gradient")}
