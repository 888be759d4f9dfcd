"""The argmax over classes on the CPU. A task takes a chunk of boxes, in vectors that run along memory.

They compare floats, from minus infinity up. The rare box with no greater score is then decided by its keys.
"""

import math

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, as_expr, dtype_of, product, select
from tvm_vision.ops.nms.labels import ArgMax, BestClass, mask_unless_listed

from ..schedule import CpuSchedule
from ..vectors import lanes
from ..workers import MIN_PARALLEL_SCAN

_CHUNK = 512
_CLASSES = 4
"""How many classes are compared between loading a box's maximum and storing it."""
_LANES = 8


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
            maxima, chosen = _maxima(request, b, first, count)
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


def _maxima(request: BestClass, b: Expr, first: Expr, count: Expr) -> tuple[ir.Array, ir.Array]:
    """Each box's greatest score and its first class, which is -1 if all scores are NaN or minus infinity."""
    scores = request.scores
    maxima = ir.local("maxima", _CHUNK, dtype_of(scores))
    chosen = ir.local("chosen", _CHUNK, "int32")
    with ir.cases() as case:
        if request.classes_last is not False:
            with case(tirx.all(as_expr(request.classes_last), scores.shape[2] >= _LANES)):
                for i in ir.loop(count):
                    maxima[i], chosen[i] = _along_classes(scores, b, ir.let(first + i))
        with case():
            _along_boxes(scores, b, first, count, maxima, chosen)
    return maxima, chosen


def _along_classes(scores: te.Tensor, b: Expr, box: Expr) -> tuple[Expr, Expr]:
    """Each lane has a running maximum. The last vector overlaps the one before it."""
    classes = scores.shape[2]
    run, maxima = (ir.local(name, _LANES, dtype_of(scores)) for name in ("run", "lane_maxima"))
    chosen = ir.local("lane_classes", _LANES, "int32")
    for lane in lanes(_LANES):
        maxima[lane] = -math.inf
        chosen[lane] = -1
    for start in ir.loop(0, classes, _LANES):
        first = ir.let(tirx.min(start, classes - _LANES))
        for lane in lanes(_LANES):
            run[lane] = scores[b, box, first + lane]
            chosen[lane] = select(run[lane] > maxima[lane], first + lane, chosen[lane])
            maxima[lane] = select(run[lane] > maxima[lane], run[lane], maxima[lane])
    maximum, label = ir.let(maxima[0]), ir.let(chosen[0])
    for lane in range(1, _LANES):
        is_better = ir.let(tirx.any(maxima[lane] > maximum, tirx.all(maxima[lane] == maximum, chosen[lane] < label)))
        label = ir.let(select(is_better, chosen[lane], label))
        maximum = ir.let(select(is_better, maxima[lane], maximum))
    return maximum, label


def _along_boxes(scores: te.Tensor, b: Expr, first: Expr, count: Expr, maxima: ir.Array, chosen: ir.Array) -> None:
    """Class by class, in loops that LLVM vectorizes."""
    classes = scores.shape[2]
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
