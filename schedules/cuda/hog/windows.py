"""HOG descriptors as a gather, and SVM scores as a register-tiled direct convolution, on CUDA."""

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

_MAX_SHARED_WEIGHTS = 10240
"""The most weights that are copied to shared memory: 40 KiB, which fits beside the partial sums on every GPU."""
_WEIGHTS_PER_LOAD = 4
_UNROLLED_BLOCKS = 128
"""A heuristic bound on code size. The people detector's 105 blocks are unrolled in full."""
_RESIDENT_WARPS = 16
_THREADS = 256


@attrs.frozen
class HogScoresConfig:
    rows: int = 8
    """The windows that a thread scores."""
    warps: int = 12
    """The warps that split a HOG block's values, so that even one image at one scale fills the GPU."""
    many_windows: int = 100_000
    """A heuristic: this many windows fill the GPU anyway, so the next two settings apply, which need fewer loads."""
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
    batch, rows, columns = request.grid
    length = request.geometry.descriptor_length
    with ir.Program("hog_descriptors") as program:
        result = program.array("descriptors", request.shape, "float32")
        with kernel(batch * rows * columns, _THREADS) as block:
            b, row, column = map(ir.let, unravel(block.index, request.grid))
            window = ir.let(row * columns + column)
            for d in block.strided(length):
                number, k = d // request.geometry.block_length, d % request.geometry.block_length
                result[b, window, d] = request.value(b, row, column, number, k)
    return result.tensor


@CudaSchedule.program(Scores)
def scores(request: Scores, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(HogScoresConfig)
    y = request.geometry.y
    rows = request.grid[1]
    row_stride = y.block_stride // y.step
    are_many = math.prod(request.grid) >= config.many_windows
    with ir.Program("hog_scores") as program:
        result = program.array("scores", request.grid, "float32")
        with ir.cases() as case:
            with case(tirx.all(are_many, rows >= config.rows_for_many * row_stride)):
                _convolve(request, result, config.rows_for_many, config.warps_for_many)
            with case(rows >= config.rows * row_stride):
                _convolve(request, result, config.rows, config.warps)
            with case():
                _convolve(request, result, 1, config.warps)
    return result.tensor


def _convolve(request: Scores, result: ir.Array, per_thread: int, warps: int) -> None:
    """A thread scores `per_thread` windows that are a block stride apart vertically, and so share most blocks.

    It loads a column of values once and uses it for all of them. The lanes of a warp take windows side by side.
    """
    batch, rows, columns = request.grid
    x, y = request.geometry.x, request.geometry.y
    row_stride = y.block_stride // y.step if per_thread > 1 else 1
    warps = min(warps, request.geometry.block_length)
    grid = batch, ir.host_let(tirx.ceildiv(rows, per_thread * row_stride)), row_stride, ir.host_let(columns)
    tasks = ir.host_let(math.prod(grid))
    with kernel(tirx.ceildiv(tasks, WARP), warps * WARP, max(_RESIDENT_WARPS // warps, 1)) as block:
        task = ir.let(block.index * WARP + block.lane)
        b, band, phase, column = map(ir.let, unravel(tirx.min(task, tasks - 1), grid))
        # The last band is moved up to end with the last row.
        first = ir.let(band * per_thread * row_stride)
        top = ir.let(tirx.min(first, rows - per_thread * row_stride) + phase)
        weight = _load_weights(request, block)
        totals = ir.local("totals", per_thread, "float32")
        for r in ir.unroll(per_thread):
            totals[r] = 0
        for k in ir.loop(block.warp, request.geometry.block_length, warps):
            for i in (ir.unroll if x.blocks * y.blocks <= _UNROLLED_BLOCKS else ir.loop)(x.blocks):
                for j in (ir.unroll if y.blocks <= _UNROLLED_BLOCKS // 4 else ir.loop)(y.blocks):
                    for r in ir.unroll(per_thread):
                        at = b, top + r * row_stride, column, i, j, k
                        totals[r] = request.add_product(totals[r], weight(i, j, k), *at)
        parts = block.shared("parts", (warps, per_thread, WARP), "float32")
        for r in ir.unroll(per_thread):
            parts[block.warp, r, block.lane] = totals[r]
        block.sync()
        for r in ir.loop(block.warp, per_thread, warps):
            with ir.when(task < tasks, top + r * row_stride >= first):
                score = sum((parts[warp, r, block.lane] for warp in range(warps)), start=request.bias)
                result[b, top + r * row_stride, column] = score


def _load_weights(request: Scores, block: Block) -> Callable[[Expr, Expr, Expr], Expr]:
    """`request.weight`, from a copy in shared memory if that fits. There, one load fetches several of a column."""
    x, y = request.geometry.x, request.geometry.y
    length = request.geometry.block_length
    pitch = -(-y.blocks // _WEIGHTS_PER_LOAD) * _WEIGHTS_PER_LOAD
    # The padding spreads the stores, which run along k, over the banks.
    shape = length, (x.blocks * pitch // _WEIGHTS_PER_LOAD | 1) * _WEIGHTS_PER_LOAD
    if shape[0] * shape[1] > _MAX_SHARED_WEIGHTS or length > block.threads:
        return request.weight
    shared_weights = block.shared("weights", shape, "float32")
    blocks = x.blocks * y.blocks
    # A thread loads only one k, and issues all its loads before it stores.
    threads_per_value = block.threads // length
    k = ir.let(block.thread % length)
    iterations = -(-blocks // threads_per_value)
    first = ir.let(block.thread // length)
    weights = ir.local("loaded", iterations, "float32")
    with ir.when(first < threads_per_value):
        for iteration in ir.unroll(iterations):
            i, j = unravel(ir.let(tirx.min(iteration * threads_per_value + first, blocks - 1)), (x.blocks, y.blocks))
            weights[iteration] = request.weight(i, j, k)
        for iteration in ir.unroll(iterations):
            i, j = unravel(ir.let(iteration * threads_per_value + first), (x.blocks, y.blocks))
            with ir.when(i < x.blocks):
                shared_weights[k, i * pitch + j] = weights[iteration]
    block.sync()
    return lambda i, j, k: shared_weights[k, i * pitch + j]
