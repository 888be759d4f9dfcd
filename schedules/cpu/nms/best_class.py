"""The argmax over classes on the CPU. A task takes a chunk of boxes, class by class, in loops that LLVM vectorizes.

Those loops compare floats, from minus infinity up. The rare box with no greater score is then decided by its keys.
"""

import math

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, dtype_of, product, select
from tvm_vision.ops.nms.labels import ArgMax, BestClass, mask_unless_listed

from ..schedule import CpuSchedule
from ..workers import MIN_PARALLEL_SCAN

_CHUNK = 512
_CLASSES = 4
"""How many classes are compared between loading a box's maximum and storing it."""


@CpuSchedule.program(BestClass)
def best_class(request: BestClass, schedule: CpuSchedule) -> tuple[te.Tensor, te.Tensor]:
    if request.score_bound is not None:  # Then few boxes are read at all.
        return request.compute(schedule)
    batch, n, classes = request.scores.shape
    chunks = tirx.ceildiv(n, _CHUNK)
    with ir.Program("best_class") as program:
        best, labels = request.arrays(program)
        for task in schedule.each(batch * chunks, product(batch, n, classes) < MIN_PARALLEL_SCAN):
            b, first = ir.let(task // chunks), ir.let(task % chunks * _CHUNK)
            count = ir.let(tirx.min(n - first, _CHUNK))
            maxima, chosen = _running_maxima(request.scores, b, first, count)
            for i in ir.loop(count):
                with ir.when(chosen[i] < 0):
                    argmax = ArgMax(best.dtype)
                    for c in ir.loop(classes):
                        argmax.update(ir.let(request.scores[b, first + i, c]), c)
                    maxima[i], chosen[i] = argmax.score.value, argmax.label.value
            for i in ir.loop(count):
                best[b, first + i] = mask_unless_listed(ir.let(maxima[i]), chosen[i], request.classes_kept)
                labels[b, first + i] = chosen[i]
    return best.tensor, labels.tensor


def _running_maxima(scores: te.Tensor, b: Expr, first: Expr, count: Expr) -> tuple[ir.Array, ir.Array]:
    """Each box's greatest score and its first class, which is -1 if all scores are NaN or minus infinity."""
    classes = scores.shape[2]
    maxima = ir.local("maxima", _CHUNK, dtype_of(scores))
    chosen = ir.local("chosen", _CHUNK, "int32")
    for i in ir.loop(count):
        maxima[i] = -math.inf
        chosen[i] = -1
    for start in ir.loop(0, classes, _CLASSES):
        group = [ir.let(tirx.min(start + k, classes - 1)) for k in range(_CLASSES)]
        for i in ir.loop(count):
            maximum, label = ir.let(maxima[i]), ir.let(chosen[i])
            for c in group:
                score = ir.let(scores[b, first + i, c])
                label = ir.let(select(score > maximum, c, label))
                maximum = ir.let(select(score > maximum, score, maximum))
            maxima[i], chosen[i] = maximum, label
    return maxima, chosen
