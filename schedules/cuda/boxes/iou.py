"""Pairwise IoU on CUDA, at about the speed of a memset, since most pairs fail the prefilter.

A block takes 32 rows, and a column for each thread. A thread prefilters its column against all the rows without a
branch, and computes the IoU only for those that pass. The values are buffered in shared memory, so that each row is
written once, with coalesced stores.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, dtype_of, select
from tvm_vision.ops.boxes.iou import PairwiseIou

from ..primitives.bits import first_bits, has_bit, pop_bit
from ..primitives.launch import WARP, kernel
from ..primitives.memory import store_streaming
from ..schedule import CudaSchedule
from .tile import BoxTile, Candidate


@attrs.frozen
class IouConfig:
    threads: int = 128
    streaming_stores: bool = True
    """Whether to use streaming stores (`__stcs`), which are evicted from the cache first."""

    search_space: ClassVar = {"threads": (64, 128, 192), "streaming_stores": (False, True)}


@CudaSchedule.program(PairwiseIou)
def pairwise_iou(request: PairwiseIou, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(IouConfig)
    n, m = request.shape
    overlap = request.overlap
    dtype = dtype_of(request.rows)
    with ir.Program("pairwise_iou") as program:
        result = program.array("iou", (n, m), dtype)
        across = tirx.ceildiv(m, config.threads)
        with kernel(tirx.ceildiv(n, WARP) * across, config.threads, resident=1024 // config.threads) as block:
            tile = BoxTile(block, WARP, overlap, dtype)
            found = block.shared("found", (WARP, block.threads), dtype)
            top, column = (
                ir.let(block.index // across * WARP),
                ir.let(block.index % across * block.threads + block.thread),
            )
            column_box = Candidate.read(overlap, request.columns, ir.let(tirx.min(column, m - 1)))
            with ir.when(block.warp == 0):
                tile.put(Candidate.read(overlap, request.rows, ir.let(tirx.min(top + block.lane, n - 1))))
            block.sync()
            with ir.when(column < m):
                pending = tile.touching(column_box, 0)
                pending.value &= first_bits(n - top)
                touching = ir.let(pending.value)
                with ir.repeat(pending.value != 0):
                    row = pop_bit(pending)
                    found[row, block.thread] = overlap.iou(tile.box(row), column_box.box)

                def write(row: Expr) -> None:
                    iou = select(has_bit(touching, row), found[row, block.thread], 0)
                    if config.streaming_stores:
                        store_streaming(result[top + row, column], iou)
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
