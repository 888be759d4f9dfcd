"""Which classes a box competes in. Elsewhere its score becomes NaN, which no threshold lets through."""

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Request, Schedule
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, select

from ..sort.keys import last_key, passes, precedes, score_key


def no_score(dtype: str) -> Expr:
    return tirx.reinterpret(dtype, last_key(f"uint{bits_of(dtype)}"))


def declare_classes(inputs: Inputs, dtype: str | None) -> te.Tensor | None:
    """The list of the classes to keep, which a variant has if it gives it a type."""
    return inputs.tensor("classes", ["wanted"], dtype, "constant") if dtype else None


def if_wanted(score: Expr, label: Expr, wanted: te.Tensor | None) -> Expr:
    """In a program: the score, or NaN if there is a list of classes and the label is not in it."""
    if wanted is None:
        return score
    result = ir.variable(no_score(dtype_of(score)))
    for i in ir.loop(wanted.shape[0]):
        result.value = select(cast(wanted[i], "int64") == cast(label, "int64"), score, result.value)
    return result.value


def only_wanted(scores: te.Tensor, wanted: te.Tensor, labels: te.Tensor | None = None) -> te.Tensor:
    """scores[B, N, C], with NaN in the classes that are not listed. With labels[B, N], those are the classes."""
    i, nothing = te.reduce_axis((0, wanted.shape[0]), "i"), no_score(dtype_of(scores))

    def times_listed(*index: Expr) -> Expr:
        return te.sum(cast(cast(wanted[i], "int64") == (index[0] if labels is None else labels[index]), "int32"), i)

    def score(b: Expr, n: Expr, c: Expr) -> Expr:
        return select((listed[c] if labels is None else listed[b, n]) != 0, scores[b, n, c], nothing)

    listed = te.compute(scores.shape[2:] if labels is None else labels.shape, times_listed, "listed")
    return te.compute(scores.shape, score, "wanted_scores")


class Leader:
    """In a program: the best of the classes that have been offered, and among equals the lowest."""

    def __init__(self, dtype: str) -> None:
        self.score, self.label = ir.variable(no_score(dtype)), ir.variable(0)
        self._key = ir.variable(last_key(f"uint{bits_of(dtype)}"))

    def offer(self, score: Expr, label: Expr) -> None:
        key = ir.let(score_key(score))
        is_better = ir.let(precedes(key, label, self._key.value, self.label.value))
        for kept, new in ((self._key, key), (self.score, score), (self.label, label)):
            kept.value = select(is_better, new, kept.value)


@attrs.frozen(eq=False)
class BestClass(Request[tuple[te.Tensor, te.Tensor]]):
    """Each box's best score [B, N], and the first class that has it [B, N]. The score is NaN if that is not `wanted`.

    A box whose `ceiling` does not pass the threshold gets NaN too, and its scores are not read.
    """

    scores: te.Tensor
    """[B, N, C]"""
    threshold: Expr
    ceiling: te.Tensor | None = None
    wanted: te.Tensor | None = None

    def arrays(self, program: ir.Program) -> tuple[ir.Array, ir.Array]:
        shape = self.scores.shape[:2]
        return program.array("best_score", shape, dtype_of(self.scores)), program.array("best_class", shape, "int32")

    def is_alive(self, b: Expr, box: Expr) -> list[Expr]:
        """The conditions for reading a box's scores."""
        return [] if self.ceiling is None else [passes(ir.let(self.ceiling[b, box]), self.threshold)]

    def compute(self, schedule: Schedule) -> tuple[te.Tensor, te.Tensor]:
        batch, n, classes = self.scores.shape
        with ir.Program("best_class") as program:
            best, labels = self.arrays(program)
            for job in schedule.each(batch * n):
                b, box, leader = ir.let(job // n), ir.let(job % n), Leader(best.dtype)
                with ir.when(*self.is_alive(b, box)):
                    for c in ir.loop(classes):
                        leader.offer(ir.let(self.scores[b, box, c]), c)
                best[b, box] = if_wanted(leader.score.value, leader.label.value, self.wanted)
                labels[b, box] = leader.label.value
        return best.tensor, labels.tensor
