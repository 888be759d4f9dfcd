"""Descriptors and SVM scores from HOG blocks, on the GPU."""

import math
from collections.abc import Callable
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, unravel
from tvm_vision.ops.hog.windows import Descriptors, Scores

from ..primitives.launch import WARP, Block, kernel
from ..schedule import CudaSchedule

_STAGED_WEIGHTS = 10240
_WEIGHTS_A_LOAD = 4
_UNROLLED_BLOCKS = 128
_RESIDENT_WARPS = 16
_THREADS = 256


@attrs.frozen
class HogScoresConfig:
    rows: int = 8
    """The windows that a thread scores."""
    warps: int = 12
    """The warps that share a HOG block's values, so that even one image at one scale fills the GPU."""
    many_windows: int = 100_000
    """This many windows fill the GPU anyway, so the next two settings apply, which need fewer loads."""
    rows_for_many: int = 16
    warps_for_many: int = 4

    search_space: ClassVar = {
        "rows": (4, 6, 7, 8, 10),
        "warps": (9, 12, 18),
        "rows_for_many": (12, 16, 20, 24),
        "warps_for_many": (2, 4, 6),
    }


@CudaSchedule.program(Descriptors)
def descriptors(request: Descriptors, schedule: CudaSchedule) -> te.Tensor:
    """A block of threads copies a window."""
    (batch, rows, columns), length = request.grid, request.geometry.descriptor_length
    with ir.Program("hog_descriptors") as program:
        result = program.array("descriptors", request.shape, "float32")
        with kernel(batch * rows * columns, _THREADS) as block:
            b, row, column = map(ir.let, unravel(block.index, request.grid))
            window = ir.let(row * columns + column)
            for d in block.share(length):
                number, k = d // request.geometry.block_length, d % request.geometry.block_length
                result[b, window, d] = request.value(b, row, column, number, k)
    return result.tensor


@CudaSchedule.program(Scores)
def scores(request: Scores, schedule: CudaSchedule) -> te.Tensor:
    config, y, rows = schedule.config(HogScoresConfig), request.geometry.y, request.grid[1]
    apart, are_many = y.block_stride // y.step, math.prod(request.grid) >= config.many_windows
    with ir.Program("hog_scores") as program:
        result = program.array("scores", request.grid, "float32")
        with ir.cases() as case:
            with case(tirx.all(are_many, rows >= config.rows_for_many * apart)):
                _convolve(request, result, config.rows_for_many, config.warps_for_many)
            with case(rows >= config.rows * apart):
                _convolve(request, result, config.rows, config.warps)
            with case():
                _convolve(request, result, 1, config.warps)
    return result.tensor


def _convolve(request: Scores, result: ir.Array, tall: int, warps: int) -> None:
    """A thread scores `tall` windows that are a block stride below one another, and so share most of their blocks.

    It loads a column of values once and uses it for all of them. The lanes of a warp take windows side by side.
    """
    (batch, rows, columns), x, y = request.grid, request.geometry.x, request.geometry.y
    apart, warps = y.block_stride // y.step if tall > 1 else 1, min(warps, request.geometry.block_length)
    grid = batch, ir.host_let(tirx.ceildiv(rows, tall * apart)), apart, ir.host_let(columns)
    jobs = ir.host_let(math.prod(grid))
    with kernel(tirx.ceildiv(jobs, WARP), warps * WARP, max(_RESIDENT_WARPS // warps, 1)) as block:
        job = ir.let(block.index * WARP + block.lane)
        b, band, phase, column = map(ir.let, unravel(tirx.min(job, jobs - 1), grid))
        # The last band is moved up to end with the last row.
        first = ir.let(band * tall * apart)
        top, weight = ir.let(tirx.min(first, rows - tall * apart) + phase), _stage_weights(request, block)
        totals = ir.local("totals", tall, "float32")
        for r in ir.unroll(tall):
            totals[r] = 0
        for k in ir.loop(block.warp, request.geometry.block_length, warps):
            for i in (ir.unroll if x.blocks * y.blocks <= _UNROLLED_BLOCKS else ir.loop)(x.blocks):
                for j in (ir.unroll if y.blocks <= _UNROLLED_BLOCKS // 4 else ir.loop)(y.blocks):
                    for r in ir.unroll(tall):
                        at = b, top + r * apart, column, i, j, k
                        totals[r] = request.add_product(totals[r], weight(i, j, k), *at)
        parts = block.shared("parts", (warps, tall, WARP), "float32")
        for r in ir.unroll(tall):
            parts[block.warp, r, block.lane] = totals[r]
        block.sync()
        for r in ir.loop(block.warp, tall, warps):
            with ir.when(job < jobs, top + r * apart >= first):
                score = sum((parts[warp, r, block.lane] for warp in range(warps)), start=request.bias)
                result[b, top + r * apart, column] = score


def _stage_weights(request: Scores, block: Block) -> Callable[[Expr, Expr, Expr], Expr]:
    """`request.weight`, from a copy in shared memory if there is room. There, one load fetches several of a column."""
    x, y, length = request.geometry.x, request.geometry.y, request.geometry.block_length
    pitch = -(-y.blocks // _WEIGHTS_A_LOAD) * _WEIGHTS_A_LOAD
    # The padding spreads the stores, which run along k, over the banks.
    shape = length, (x.blocks * pitch // _WEIGHTS_A_LOAD | 1) * _WEIGHTS_A_LOAD
    if shape[0] * shape[1] > _STAGED_WEIGHTS or length > block.threads:
        return request.weight
    staged, blocks = block.shared("weights", shape, "float32"), x.blocks * y.blocks
    # A thread loads only one k, and issues all its loads before it stores.
    sharing, k = block.threads // length, ir.let(block.thread % length)
    turns, first = -(-blocks // sharing), ir.let(block.thread // length)
    weights = ir.local("loaded", turns, "float32")
    with ir.when(first < sharing):
        for turn in ir.unroll(turns):
            i, j = unravel(ir.let(tirx.min(turn * sharing + first, blocks - 1)), (x.blocks, y.blocks))
            weights[turn] = request.weight(i, j, k)
        for turn in ir.unroll(turns):
            i, j = unravel(ir.let(turn * sharing + first), (x.blocks, y.blocks))
            with ir.when(i < x.blocks):
                staged[k, i * pitch + j] = weights[turn]
    block.sync()
    return lambda i, j, k: staged[k, i * pitch + j]
