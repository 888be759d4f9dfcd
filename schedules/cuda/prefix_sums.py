"""Prefix sums with a block for each row."""

from tvm import te

from tvm_vision.language import ir
from tvm_vision.language.prefix_sums import PrefixSums

from .primitives.launch import kernel
from .primitives.thread_groups import BlockGroup
from .schedule import CudaSchedule

_THREADS = 1024


@CudaSchedule.program(PrefixSums)
def prefix_sums(request: PrefixSums, schedule: CudaSchedule) -> te.Tensor:
    with ir.Program(request.name) as program:
        sums = request.declare(program)
        with kernel(request.rows, _THREADS) as block:
            request.scan_row(BlockGroup(block), sums, block.index)
    return sums.tensor
