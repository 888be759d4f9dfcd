"""The argmax over classes, as a two-level reduction in one launch. A block takes 32 boxes, and its warps split the
classes."""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, dtype_of, select
from tvm_vision.ops.nms.greedy import Survivors
from tvm_vision.ops.nms.labels import ArgMax, BestClass, mask_unless_listed
from tvm_vision.ops.nms.suppression import SuppressBestClasses
from tvm_vision.ops.sort.keys import passes

from ..primitives.bits import bit, pop_bit
from ..primitives.launch import WARP, Block, kernel
from ..primitives.warp import ballot, shuffle
from ..schedule import CudaSchedule
from .marks import Put
from .per_class import suppress_marked


@attrs.frozen
class BestClassConfig:
    warps: int = 4
    in_flight: int = 10
    """How many loads a thread issues before it uses any."""

    search_space: ClassVar = {"warps": (2, 4, 8), "in_flight": (5, 10)}


@CudaSchedule.program(BestClass)
def best_class(request: BestClass, schedule: CudaSchedule) -> tuple[te.Tensor, te.Tensor]:
    config = schedule.config(BestClassConfig)
    batch, n, _ = request.scores.shape
    with ir.Program("best_class") as program:
        best, labels = request.arrays(program)
        with kernel(tirx.ceildiv(batch * n, WARP), config.warps * WARP) as block:
            task = ir.let(block.index * WARP + block.lane)
            b, box = ir.let(task // n), ir.let(task % n)
            score, label = _argmax(block, request, config, b, box, b < batch)
            with ir.when(block.warp == 0, b < batch):
                best[b, box] = score
                labels[b, box] = label
    return best.tensor, labels.tensor


@CudaSchedule.program(SuppressBestClasses)
def suppress_best_classes(request: SuppressBestClasses, schedule: CudaSchedule) -> Survivors:
    """A block's 32 boxes are one word of each class's bit mask, so the same launch marks the candidates."""
    config = schedule.config(BestClassConfig)
    batch, n, classes = request.best.scores.shape
    words = tirx.ceildiv(n, WARP)

    def mark_best(put: Put) -> None:
        with kernel(batch * words, config.warps * WARP) as block:
            b, word = ir.let(block.index // words), ir.let(block.index % words)
            box = ir.let(word * WARP + block.lane)
            score, label = _argmax(block, request.best, config, b, box, box < n)
            candidates = ballot(passes(score, request.best.threshold))
            for first in ir.loop(block.warp * WARP, classes, block.threads):
                c = ir.let(first + block.lane)
                left, marks = ir.variable(candidates), ir.variable(0, "uint32")
                with ir.repeat(left.value != 0):
                    lane = pop_bit(left)
                    marks.value |= select(shuffle(label, lane) == c, bit(lane), 0)
                with ir.when(c < classes):
                    put(b, c, word, marks.value)

    return suppress_marked(request.suppress, schedule, mark_best)


def _argmax(
    block: Block, request: BestClass, config: BestClassConfig, b: Expr, box: Expr, exists: Expr
) -> tuple[Expr, Expr]:
    """In every warp, the best score and class of each lane's box. The score is NaN unless the box `exists`."""
    dtype = dtype_of(request.scores)
    argmax = ArgMax(dtype)
    classes = ir.let(request.scores.shape[2])
    with ir.when(exists), ir.when(*request.may_pass(b, box)):
        scores = ir.local("scores", config.in_flight, dtype)
        for first in ir.loop(block.warp * config.in_flight, classes, config.warps * config.in_flight):
            for i in ir.unroll(config.in_flight):
                scores[i] = request.scores[b, box, tirx.min(first + i, classes - 1)]
            for i in ir.unroll(config.in_flight):
                argmax.update(scores[i], tirx.min(first + i, classes - 1))
    all_scores = block.shared("all_scores", (config.warps, WARP), dtype)
    all_labels = block.shared("all_labels", (config.warps, WARP), "int32")
    all_scores[block.warp, block.lane] = argmax.score.value
    all_labels[block.warp, block.lane] = argmax.label.value
    block.sync()
    for warp in ir.unroll(config.warps):
        argmax.update(ir.let(all_scores[warp, block.lane]), all_labels[warp, block.lane])
    label = ir.let(argmax.label.value)
    return ir.let(mask_unless_listed(argmax.score.value, label, request.classes_kept)), label
