"""Pairwise IoU on the CPU: each row is zero-filled, and the IoU is computed only for pairs that pass the prefilter."""

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import dtype_of, product
from tvm_vision.ops.boxes.iou import PairwiseIou

from ..schedule import CpuSchedule
from .box_list import CHUNK, BoxLists

_MIN_PARALLEL_PAIRS = 1 << 14
"""A heuristic: with fewer pairs, starting a thread takes longer than the work. `scripts/sweep.py` has both sides."""


@CpuSchedule.program(PairwiseIou)
def pairwise_iou(request: PairwiseIou, schedule: CpuSchedule) -> te.Tensor:
    n, m = request.shape
    overlap = request.overlap
    dtype = dtype_of(request.rows)
    with ir.Program("pairwise_iou") as program:
        result = program.array("iou", (n, m), dtype)
        columns = BoxLists(program, overlap, 1, m, dtype)
        for _ in schedule.each(1):
            for j in ir.loop(m):
                box = overlap.read(request.columns, j)
                columns.put(0, j, box, overlap.shrunk(box))
        for i in schedule.each(n, product(n, m) < _MIN_PARALLEL_PAIRS):
            box = overlap.read(request.rows, i)
            shrunk = overlap.shrunk(box)
            for j in ir.loop(m):
                result[i, j] = 0
            for start in ir.loop(0, m, CHUNK):
                for j in columns.touching(0, shrunk, start, ir.let(tirx.min(start + CHUNK, m))):
                    result[i, j] = overlap.iou(box, columns.box(0, j))
    return result.tensor
