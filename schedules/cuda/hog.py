"""What becomes of HOG blocks on the GPU: descriptors, scores and hits."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import attrs
from tvm import te, tirx
from tvm.tirx.op import fma

from tvm_vision.ops.expr import Expr, unravel
from tvm_vision.ops.hog import Descriptors, Hits, Scores

from .. import ir
from ..hits import list_hits
from .threads import WARP, Block, kernel

if TYPE_CHECKING:
    from . import CudaSchedule

_STAGED_WEIGHTS = 10240
_WEIGHTS_A_LOAD = 4


@attrs.frozen
class HogScoresConfig:
    rows: int = 8
    """The windows that a thread scores."""
    warps: int = 12
    """They share out the values of a block, so that one picture at one scale fills the GPU."""
    resident: int = 2

    candidates: ClassVar = {"rows": (4, 8, 12, 16), "warps": (4, 6, 9, 12), "resident": (1, 2)}


def descriptors(request: Descriptors, schedule: "CudaSchedule") -> te.Tensor:
    """A block of threads copies a window."""
    (batch, rows, columns), length, threads = request.grid, request.geometry.descriptor_length, 256
    with ir.Program("hog_descriptors") as program:
        result = program.array("descriptors", request.shape, "float32")
        with kernel(batch * rows * columns, threads) as block:
            b, row, column = map(ir.let, unravel(block.index, request.grid))
            window = ir.let(row * columns + column)
            for d in block.share(length):
                number, k = d // request.geometry.block_length, d % request.geometry.block_length
                result[b, window, d] = request.value(b, row, column, number, k)
    return result.tensor


def scores(request: Scores, schedule: "CudaSchedule") -> te.Tensor:
    """A thread scores several windows that are a block stride below one another, and so share most of their blocks.

    It loads a column of values once and uses it for all of them. The lanes of a warp take windows side by side.
    """
    config, (batch, rows, columns) = schedule.config(HogScoresConfig), request.grid
    x, y, length = request.geometry.x, request.geometry.y, request.geometry.block_length
    apart, warps = y.block_stride // y.step, min(config.warps, length)
    grid = batch, tirx.ceildiv(rows, config.rows * apart), apart, columns
    with ir.Program("hog_scores") as program:
        result = program.array("scores", request.grid, "float32")
        jobs = grid[0] * grid[1] * grid[2] * grid[3]
        with kernel(tirx.ceildiv(jobs, WARP), warps * WARP, config.resident) as block:
            job = ir.let(tirx.min(block.index * WARP + block.lane, jobs - 1))
            b, group, phase, column = map(ir.let, unravel(job, [ir.let(extent) for extent in grid]))
            row, weight = ir.let(group * config.rows * apart + phase), _stage_weights(request, block)
            last, totals = ir.let(request.source.rows - 1), ir.local("totals", config.rows, "float32")
            for r in ir.unroll(config.rows):
                totals[r] = 0
            for k in ir.loop(block.warp, length, warps):
                for i in ir.unroll(x.blocks) if x.blocks * y.blocks <= 128 else ir.loop(x.blocks):
                    for j in ir.unroll(y.blocks):
                        for r in ir.unroll(config.rows):
                            down = tirx.min(y.place(row + r * apart, j), last)
                            totals[r] = fma(request.blocks[b, k, down, x.place(column, i)], weight(i, j, k), totals[r])
            parts = block.shared("parts", (warps, config.rows, WARP), "float32")
            for r in ir.unroll(config.rows):
                parts[block.warp, r, block.lane] = totals[r]
            block.sync()
            for r in ir.loop(block.warp, config.rows, warps):
                with ir.when(block.index * WARP + block.lane < jobs, row + r * apart < rows):
                    score = sum((parts[warp, r, block.lane] for warp in range(warps)), start=request.bias)
                    result[b, row + r * apart, column] = score
    return result.tensor


def _stage_weights(request: Scores, block: Block) -> Callable[[Expr, Expr, Expr], Expr]:
    """`request.weight`, from a copy in shared memory if there is room. There, one load fetches several of a column."""
    x, y, length = request.geometry.x, request.geometry.y, request.geometry.block_length
    pitch = -(-y.blocks // _WEIGHTS_A_LOAD) * _WEIGHTS_A_LOAD
    # The padding spreads the stores, which run along k, over the banks.
    shape = length, (x.blocks * pitch // _WEIGHTS_A_LOAD | 1) * _WEIGHTS_A_LOAD
    if shape[0] * shape[1] > _STAGED_WEIGHTS or length > block.threads:
        return request.weight
    staged, blocks = block.shared("weights", shape, "float32"), x.blocks * y.blocks
    # A thread keeps to one k, and issues all its loads before it stores.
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


def hits(request: Hits, schedule: "CudaSchedule") -> te.Tensor:
    def increment(hits: ir.Array) -> Expr:
        return ir.let(tirx.call_extern("int32", "atomicAdd", tirx.address_of(hits[0, 0, 0]), 1)) + 1

    return list_hits(request, schedule.each, increment)
