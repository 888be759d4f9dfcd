"""Each box's best class, in one launch. A block takes 32 boxes, and its warps share the classes."""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.ops.nms.labels import BestClass, Leader, if_wanted

from ..primitives.launch import WARP, kernel
from ..schedule import CudaSchedule


@attrs.frozen
class BestClassConfig:
    warps: int = 4
    in_flight: int = 10
    """How many scores a thread reads before it looks at any."""

    search_space: ClassVar = {"warps": (2, 4, 8), "in_flight": (5, 10)}


@CudaSchedule.program(BestClass)
def best_class(request: BestClass, schedule: CudaSchedule) -> tuple[te.Tensor, te.Tensor]:
    config, (batch, n, classes) = schedule.config(BestClassConfig), request.scores.shape
    with ir.Program("best_class") as program:
        best, labels = request.arrays(program)
        with kernel(tirx.ceildiv(batch * n, WARP), config.warps * WARP) as block:
            job, leader = ir.let(block.index * WARP + block.lane), Leader(best.dtype)
            b, box, classes = ir.let(job // n), ir.let(job % n), ir.let(classes)
            with ir.when(b < batch), ir.when(*request.is_alive(b, box)):
                scores = ir.local("scores", config.in_flight, best.dtype)
                for first in ir.loop(block.warp * config.in_flight, classes, config.warps * config.in_flight):
                    for i in ir.unroll(config.in_flight):
                        scores[i] = request.scores[b, box, tirx.min(first + i, classes - 1)]
                    for i in ir.unroll(config.in_flight):
                        leader.offer(scores[i], tirx.min(first + i, classes - 1))
            all_scores = block.shared("all_scores", (config.warps, WARP), best.dtype)
            all_labels = block.shared("all_labels", (config.warps, WARP), "int32")
            all_scores[block.warp, block.lane] = leader.score.value
            all_labels[block.warp, block.lane] = leader.label.value
            block.sync()
            with ir.when(block.warp == 0, b < batch):
                for other in ir.unroll(config.warps - 1):
                    leader.offer(ir.let(all_scores[other + 1, block.lane]), all_labels[other + 1, block.lane])
                best[b, box] = if_wanted(leader.score.value, leader.label.value, request.wanted)
                labels[b, box] = leader.label.value
    return best.tensor, labels.tensor
