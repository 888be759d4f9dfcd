"""A three-pass softmax (maximum, sum, normalize) in one launch, with a warp for each row."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.tabulate import Table
from tvm_vision.ops.rcnn.softmax import TabulateSoftmax

from ..primitives.launch import WARP, kernel
from ..primitives.warp import warp_reduce
from ..schedule import CudaSchedule

_WARPS = 4


@CudaSchedule.program(TabulateSoftmax)
def softmax(request: TabulateSoftmax, schedule: CudaSchedule) -> Results:
    batch, n, _ = request.logits.shape
    with ir.Program("softmax") as program:
        table = Table(program, request.logits.shape)
        with kernel(tirx.ceildiv(batch * n, _WARPS), _WARPS * WARP) as block:
            row = ir.let(block.index * _WARPS + block.warp)
            with ir.when(row < batch * n):
                request.write_row(table, row, lambda classes: ir.loop(block.lane, classes, WARP), warp_reduce)
    return table.results()
