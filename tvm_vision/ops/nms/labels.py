"""Best-class selection and class filters. An excluded score becomes NaN, which passes no threshold."""

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Schedule
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select

from ..sort.keys import last_key, passes, precedes, score_key


def no_score(dtype: str) -> Expr:
    return tirx.reinterpret(dtype, last_key(f"uint{bits_of(dtype)}"))


def declare_classes(inputs: Inputs, dtype: str | None) -> te.Tensor | None:
    """Declares the list of classes to keep, unless `dtype` is None."""
    return inputs.tensor("classes", ["wanted"], dtype, "constant") if dtype else None


def mask_unless_listed(score: Expr, label: Expr, classes_kept: te.Tensor | None) -> Expr:
    """The score, or NaN if there is a list of classes and the label is not in it. It emits a loop."""
    if classes_kept is None:
        return score
    result = ir.variable(no_score(dtype_of(score)))
    for i in ir.loop(classes_kept.shape[0]):
        result.value = select(cast(classes_kept[i], "int64") == cast(label, "int64"), score, result.value)
    return result.value


def mask_unlisted(scores: te.Tensor, classes_kept: te.Tensor, labels: te.Tensor | None = None) -> te.Tensor:
    """scores[B, N, C], with NaN in the classes that are not listed. With labels[B, N], those are the classes."""
    i = te.reduce_axis((0, classes_kept.shape[0]), "i")
    excluded = no_score(dtype_of(scores))

    def times_listed(*index: Expr) -> Expr:
        return te.sum(
            cast(cast(classes_kept[i], "int64") == (index[0] if labels is None else labels[index]), "int32"), i
        )

    def score(b: Expr, n: Expr, c: Expr) -> Expr:
        return select((listed[c] if labels is None else listed[b, n]) != 0, scores[b, n, c], excluded)

    listed = te.compute(scores.shape[2:] if labels is None else labels.shape, times_listed, "listed")
    return te.compute(scores.shape, score, "wanted_scores")


class ArgMax:
    """A running argmax over class scores. Ties go to the lowest class, and NaN loses to every number."""

    def __init__(self, dtype: str) -> None:
        self.score = ir.variable(no_score(dtype))
        self.label = ir.variable(0)
        self._key = ir.variable(last_key(f"uint{bits_of(dtype)}"))

    def update(self, score: Expr, label: Expr) -> None:
        key = ir.let(score_key(score))
        is_better = ir.let(precedes(key, label, self._key.value, self.label.value))
        for kept, new in ((self._key, key), (self.score, score), (self.label, label)):
            kept.value = select(is_better, new, kept.value)


@attrs.frozen(eq=False)
class BestClass(Request[tuple[te.Tensor, te.Tensor]]):
    """Each box's best score [B, N], and the first class that has it [B, N].

    The score is NaN if that class is not among `classes_kept`. It is also NaN if `score_bound` does not pass the
    threshold, and its scores are then not read.
    """

    scores: te.Tensor
    """[B, N, C]"""
    threshold: Expr
    score_bound: te.Tensor | None = None
    classes_kept: te.Tensor | None = None
    classes_last: Expr = False
    """A hint, perhaps known only at run time, that a box's scores are contiguous in memory."""

    def arrays(self, program: ir.Program) -> tuple[ir.Array, ir.Array]:
        shape = self.scores.shape[:2]
        return program.array("best_score", shape, dtype_of(self.scores)), program.array("best_class", shape, "int32")

    def may_pass(self, b: Expr, box: Expr) -> list[Expr]:
        """The conditions for reading a box's scores."""
        return [] if self.score_bound is None else [passes(ir.let(self.score_bound[b, box]), self.threshold)]

    def compute(self, schedule: Schedule) -> tuple[te.Tensor, te.Tensor]:
        batch, n, classes = self.scores.shape
        with ir.Program("best_class") as program:
            best, labels = self.arrays(program)
            for task in schedule.each(batch * n):
                b, box = ir.let(task // n), ir.let(task % n)
                argmax = ArgMax(best.dtype)
                with ir.when(*self.may_pass(b, box)):
                    for c in ir.loop(classes):
                        argmax.update(ir.let(self.scores[b, box, c]), c)
                best[b, box] = mask_unless_listed(argmax.score.value, argmax.label.value, self.classes_kept)
                labels[b, box] = argmax.label.value
        return best.tensor, labels.tensor
