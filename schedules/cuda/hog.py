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
from .hog_blocks import on_host
from .threads import WARP, Block, kernel, shuffle

if TYPE_CHECKING:
    from . import CudaSchedule

_STAGED_WEIGHTS = 10240
_WEIGHTS_A_LOAD = 4
_LONGEST_REACH, _MOST_TOTALS = 12, 96


@attrs.frozen
class HogScoresConfig:
    rows: int = 8
    """The windows that a thread scores."""
    warps: int = 12
    """They share out the values of a block, so that one picture at one scale fills the GPU."""
    resident: int = 1
    exchange: bool = True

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
    config, y = schedule.config(HogScoresConfig), request.geometry.y
    with ir.Program("hog_scores") as program:
        result = program.array("scores", request.grid, "float32")
        with ir.cases() as case:
            with case(request.grid[1] >= config.rows * y.block_stride // y.step):
                _convolve(request, config, result, config.rows)
            with case():
                _convolve(request, config, result, 1)
    return result.tensor


def _convolve(request: Scores, config: HogScoresConfig, result: ir.Array, tall: int) -> None:
    """A thread works for `tall` windows that are a block stride below one another, and so share most of their blocks.

    If neighbouring windows begin at neighbouring blocks, it also keeps to one column of blocks, and works for every
    window that has a part of it. The lanes exchange those parts at the end, and the last few have no window of their own.
    """
    (batch, rows, columns), x, y = request.grid, request.geometry.x, request.geometry.y
    length, reach = request.geometry.block_length, x.place(0, x.blocks - 1)
    exchanges = (
        config.exchange and x.win_stride == x.step and reach <= _LONGEST_REACH and x.blocks * tall <= _MOST_TOTALS
    )
    owners, parts = (WARP - reach, x.blocks) if exchanges else (WARP, 1)
    apart, warps = y.block_stride // y.step if tall > 1 else 1, min(config.warps, length)
    groups, across = (
        on_host(tirx.ceildiv(rows, tall * apart)),
        on_host(request.source.columns if exchanges else columns),
    )
    jobs = on_host(batch * groups * apart * across)
    with kernel(tirx.ceildiv(jobs, owners), warps * WARP, config.resident) as block:
        job = ir.let(block.index * owners + block.lane)
        b, group, phase, column = map(ir.let, unravel(tirx.min(job, jobs - 1), (batch, groups, apart, across)))
        # The last group is moved up to end with the last row.
        first = ir.let(group * tall * apart)
        top, weight = ir.let(tirx.min(first, rows - tall * apart) + phase), _stage_weights(request, block)
        totals = ir.local("totals", (parts, tall), "float32")
        for part in ir.unroll(parts):
            for r in ir.unroll(tall):
                totals[part, r] = 0
        for k in ir.loop(block.warp, length, warps):
            for i in ir.unroll(x.blocks) if exchanges or x.blocks * y.blocks <= 128 else ir.loop(x.blocks):
                source, part = (column, i) if exchanges else (x.place(column, i), 0)
                for j in ir.unroll(y.blocks):
                    for r in ir.unroll(tall):
                        value = request.blocks[b, k, y.place(top + r * apart, j), source]
                        totals[part, r] = fma(value, weight(i, j, k), totals[part, r])
        shares = block.shared("shares", (warps, tall, WARP), "float32")
        for r in ir.unroll(tall):
            others = [shuffle(totals[i, r], block.lane + x.place(0, i)) for i in range(1, parts)]
            shares[block.warp, r, block.lane] = sum(others, start=totals[0, r])
        block.sync()
        for r in ir.loop(block.warp, tall, warps):
            with ir.when(tirx.all(block.lane < owners, job < jobs, column < columns, top + r * apart >= first)):
                score = sum((shares[warp, r, block.lane] for warp in range(warps)), start=request.bias)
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
