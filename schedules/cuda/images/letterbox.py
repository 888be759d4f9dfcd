"""Letterboxing in one launch, with no scratch memory.

A thread makes a few pixels of one column, in all planes. It issues all its loads before it stores anything.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, dtype_of, select
from tvm_vision.ops.images.letterbox import Letterbox
from tvm_vision.ops.images.resize import Source

from ..primitives.launch import kernel
from ..schedule import CudaSchedule


@attrs.frozen
class LetterboxConfig:
    threads: int = 128
    rows: int = 4
    """How many pixels a thread makes."""

    search_space: ClassVar = {"threads": (64, 128), "rows": (2, 4, 8)}


@CudaSchedule.program(Letterbox)
def letterbox(request: Letterbox, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(LetterboxConfig)
    width, height = request.size
    with ir.Program("letterbox") as program:
        result = program.array("input", request.shape, request.dtype)
        axes = request.shared_axes(ir.host_let)
        across, down = ir.host_let(tirx.ceildiv(width, config.threads)), ir.host_let(tirx.ceildiv(height, config.rows))
        with kernel(request.count * down * across, config.threads, resident=1024 // config.threads) as block:
            band, x = ir.let(block.index // across), ir.let(block.index % across * config.threads + block.thread)
            b, top = ir.let(band // down), ir.let(band % down * config.rows)
            source = request.source(b, axes)
            is_in_image = ir.let(source.columns.covers(x))
            levels = _resized(request, source, x, top, config.rows, is_in_image)
            for i in ir.unroll(config.rows):
                with ir.when(tirx.all(x < width, top + i < height)):
                    is_covered = ir.let(tirx.all(is_in_image, source.rows.covers(top + i)))
                    for color in ir.unroll(request.planes):
                        level = select(is_covered, cast(levels[i, color], dtype_of(request.pad)), request.pad)
                        request.store(result, b, color, top + i, x, level)
    return result.tensor


def _resized(request: Letterbox, source: Source, x: Expr, top: Expr, count: int, is_in_image: Expr) -> ir.Array:
    """[count, planes]: the levels of a column's pixels from `top` down. Nothing is read if all of them are padding."""
    rows, planes = source.rows, request.planes
    levels = ir.local("levels", (count, planes), request.filter.dtype)
    for i in ir.unroll(count * planes):
        levels[i // planes, i % planes] = 0
    with ir.when(tirx.all(is_in_image, top + count > rows.start, top < rows.start + rows.size)):
        column = request.filter.taps(source.columns, x)
        for i in ir.unroll(count):
            for color, level in enumerate(request.levels(source, request.filter.taps(rows, top + i), column)):
                levels[i, color] = level
    return levels
