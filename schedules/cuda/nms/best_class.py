"""The argmax over classes, as a two-level reduction in one launch. A block takes 32 boxes, and its warps split the
classes."""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.ops.nms.labels import ArgMax, BestClass, mask_unless_listed

from ..primitives.launch import WARP, kernel
from ..schedule import CudaSchedule


@attrs.frozen
class BestClassConfig:
    warps: int = 4
    in_flight: int = 10
    """How many loads a thread issues before it uses any."""

    search_space: ClassVar = {"warps": (2, 4, 8), "in_flight": (5, 10)}


@CudaSchedule.program(BestClass)
def best_class(request: BestClass, schedule: CudaSchedule) -> tuple[te.Tensor, te.Tensor]:
    config = schedule.config(BestClassConfig)
    batch, n, classes = request.scores.shape
    with ir.Program("best_class") as program:
        best, labels = request.arrays(program)
        with kernel(tirx.ceildiv(batch * n, WARP), config.warps * WARP) as block:
            task = ir.let(block.index * WARP + block.lane)
            argmax = ArgMax(best.dtype)
            b, box = ir.let(task // n), ir.let(task % n)
            classes = ir.let(classes)
            with ir.when(b < batch), ir.when(*request.may_pass(b, box)):
                scores = ir.local("scores", config.in_flight, best.dtype)
                for first in ir.loop(block.warp * config.in_flight, classes, config.warps * config.in_flight):
                    for i in ir.unroll(config.in_flight):
                        scores[i] = request.scores[b, box, tirx.min(first + i, classes - 1)]
                    for i in ir.unroll(config.in_flight):
                        argmax.update(scores[i], tirx.min(first + i, classes - 1))
            all_scores = block.shared("all_scores", (config.warps, WARP), best.dtype)
            all_labels = block.shared("all_labels", (config.warps, WARP), "int32")
            all_scores[block.warp, block.lane] = argmax.score.value
            all_labels[block.warp, block.lane] = argmax.label.value
            block.sync()
            with ir.when(block.warp == 0, b < batch):
                for other in ir.unroll(config.warps - 1):
                    argmax.update(ir.let(all_scores[other + 1, block.lane]), all_labels[other + 1, block.lane])
                best[b, box] = mask_unless_listed(argmax.score.value, argmax.label.value, request.classes_kept)
                labels[b, box] = argmax.label.value
    return best.tensor, labels.tensor
