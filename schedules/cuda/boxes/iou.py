"""The IoU of every pair, at about the speed of a fill, since most pairs are far apart.

A block takes 32 rows, and a column for each thread. A thread finds the rows whose cores touch its own without a branch,
and works out the IoU of those alone. They wait in shared memory, so that each row is written once and in one piece.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, dtype_of, select
from tvm_vision.ops.boxes.iou import PairwiseIou

from ..primitives.bits import first_bits, has_bit, pop_bit
from ..primitives.launch import WARP, kernel
from ..primitives.memory import stream_out
from ..schedule import CudaSchedule
from .tile import BoxTile, Candidate


@attrs.frozen
class IouConfig:
    threads: int = 128
    streams: bool = True
    """Whether the results are marked to leave the cache first."""

    search_space: ClassVar = {"threads": (64, 128, 192), "streams": (False, True)}


@CudaSchedule.program(PairwiseIou)
def pairwise_iou(request: PairwiseIou, schedule: CudaSchedule) -> te.Tensor:
    config, (n, m), overlap, dtype = schedule.config(IouConfig), request.shape, request.overlap, dtype_of(request.rows)
    with ir.Program("pairwise_iou") as program:
        result, across = program.array("iou", (n, m), dtype), tirx.ceildiv(m, config.threads)
        with kernel(tirx.ceildiv(n, WARP) * across, config.threads, resident=1024 // config.threads) as block:
            tile, found = BoxTile(block, WARP, overlap, dtype), block.shared("found", (WARP, block.threads), dtype)
            top, column = (
                ir.let(block.index // across * WARP),
                ir.let(block.index % across * block.threads + block.thread),
            )
            own = Candidate.read(overlap, request.columns, ir.let(tirx.min(column, m - 1)))
            with ir.when(block.warp == 0):
                tile.put(Candidate.read(overlap, request.rows, ir.let(tirx.min(top + block.lane, n - 1))))
            block.sync()
            with ir.when(column < m):
                left = tile.touching(own, 0)
                left.value &= first_bits(n - top)
                touching = ir.let(left.value)
                with ir.repeat(left.value != 0):
                    row = pop_bit(left)
                    found[row, block.thread] = overlap.iou(tile.box(row), own.box)

                def write(row: Expr) -> None:
                    iou = select(has_bit(touching, row), found[row, block.thread], 0)
                    if config.streams:
                        stream_out(result[top + row, column], iou)
                    else:
                        result[top + row, column] = iou

                with ir.cases() as case:
                    with case(n - top >= WARP):
                        for row in ir.unroll(WARP):
                            write(row)
                    with case():
                        for row in ir.loop(n - top):
                            write(row)
    return result.tensor
