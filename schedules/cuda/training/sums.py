"""Sums on CUDA, with no atomics. Blocks stride over a row and reduce their shares, and a second launch adds those."""

import operator
from collections.abc import Sequence

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Results
from tvm_vision.language.expr import Expr, unravel
from tvm_vision.language.tabulate import Table
from tvm_vision.ops.training.sums import TabulateSums

from ..primitives.launch import Block, kernel
from ..primitives.warp import warp_reduce
from ..schedule import CudaSchedule

_THREADS = 256
_MAX_BLOCKS = 4096
"""For each row. It is several waves on any GPU, and does not depend on the GPU, because it decides the rounding."""


@CudaSchedule.program(TabulateSums)
def tabulate_sums(request: TabulateSums, schedule: CudaSchedule) -> Results:
    rows = request.rows
    parts = tirx.min(tirx.ceildiv(request.length, _THREADS), _MAX_BLOCKS)
    with ir.Program("sums") as program:
        table, sums = Table(program, (*request.outer, *request.inner)), Table(program, (rows,))
        partial = program.array("partial_sums", (rows, parts, len(request.summed)), request.dtype)
        with kernel(rows * parts, _THREADS) as block:
            row, part = map(ir.let, unravel(block.index, (rows, parts)))
            totals = [ir.variable(0, request.dtype) for _ in request.summed]
            for position in ir.loop(part * _THREADS + block.thread, request.length, parts * _THREADS):
                request.add(table, totals, row, position)
            reduced = _block_sums(block, totals, request.dtype)
            with ir.when(block.thread == 0):
                for number, total in enumerate(reduced):
                    partial[row, part, number] = total
        with kernel(rows, _THREADS) as block:
            totals = [ir.variable(0, request.dtype) for _ in request.summed]
            for part in block.strided(parts):
                for number, total in enumerate(totals):
                    total.value += partial[block.index, part, number]
            reduced = _block_sums(block, totals, request.dtype)
            with ir.when(block.thread == 0):
                request.write(sums, block.index, reduced)
    return sums.results() | table.results()


def _block_sums(block: Block, totals: Sequence[ir.Variable], dtype: str) -> list[Expr]:
    """Every thread has to call it."""
    by_warp = block.shared("warp_sums", (len(totals), block.warps), dtype)
    for number, total in enumerate(totals):
        reduced = warp_reduce(total.value, operator.add)
        with ir.when(block.lane == 0):
            by_warp[number, block.warp] = reduced
    block.sync()
    return [sum(by_warp[number, warp] for warp in range(block.warps)) for number in range(len(totals))]
