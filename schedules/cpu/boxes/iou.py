"""The IoU of every pair on the CPU: a row is filled with zeros, and only the boxes whose cores touch get more."""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import dtype_of, product
from tvm_vision.ops.boxes.iou import PairwiseIou

from ..schedule import CpuSchedule
from .box_list import RUN, BoxLists

_QUICK_PAIRS = 1 << 14


@CpuSchedule.program(PairwiseIou)
def pairwise_iou(request: PairwiseIou, schedule: CpuSchedule) -> te.Tensor:
    (n, m), overlap, dtype = request.shape, request.overlap, dtype_of(request.rows)
    with ir.Program("pairwise_iou") as program:
        result, columns = program.array("iou", (n, m), dtype), BoxLists(program, overlap, 1, m, dtype)
        for _ in schedule.each(1):
            for j in ir.loop(m):
                box = overlap.read(request.columns, j)
                columns.put(0, j, box, overlap.core(box))
        for i in schedule.each(n, product(n, m) < _QUICK_PAIRS):
            box = overlap.read(request.rows, i)
            core = overlap.core(box)
            for j in ir.loop(m):
                result[i, j] = 0
            for start in ir.loop(0, m, RUN):
                for j in columns.touching(0, core, start, ir.let(tirx.min(start + RUN, m))):
                    result[i, j] = overlap.iou(box, columns.box(0, j))
    return result.tensor
