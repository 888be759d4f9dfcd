"""A rank sort of an NMS-free model's boxes in one launch: a warp counts the boxes that precede one box."""

import operator

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.ops.nms.detections import DetectionTable
from tvm_vision.ops.yolo.nms_free import BestRows

from ..primitives.launch import WARP, kernel
from ..primitives.warp import warp_reduce
from ..schedule import CudaSchedule

_WARPS = 4


@CudaSchedule.program(BestRows)
def best_rows(request: BestRows, schedule: CudaSchedule) -> Results:
    batch, n, _ = request.scores.shape
    with ir.Program("best_rows") as program:
        table = DetectionTable(program, request)
        with kernel(tirx.ceildiv(batch * request.tasks, _WARPS), _WARPS * WARP) as block:
            task = ir.let(block.index * _WARPS + block.warp)
            tasks = ir.let(request.tasks)
            b, i = ir.let(task // tasks), ir.let(task % tasks)
            with ir.when(b < batch):
                parts = request.tally(b, i, ir.loop(block.lane, n, WARP))
                total, rank = (warp_reduce(part, operator.add) for part in parts)
                with ir.when(block.lane == 0):
                    request.write(table, b, i, total, rank)
    return table.results()
