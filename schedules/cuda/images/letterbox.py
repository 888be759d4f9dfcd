"""Letterboxing in one launch, with no scratch memory.

A thread makes a few pixels of one column, in all three planes. It issues all its loads before it stores anything.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import select
from tvm_vision.ops.images.letterbox import COLOURS, Letterbox

from ..primitives.launch import kernel
from ..schedule import CudaSchedule


@attrs.frozen
class LetterboxConfig:
    threads: int = 128
    rows: int = 4
    """How many pixels a thread makes."""

    search_space: ClassVar = {"threads": (64, 128), "rows": (2, 4, 8)}


@CudaSchedule.program(Letterbox)
def fit_images(request: Letterbox, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(LetterboxConfig)
    with ir.Program("letterbox") as program:
        result, axes = program.array("input", request.shape, request.dtype), request.shared_axes(ir.host_let)
        width, height = request.size
        across, down = ir.host_let(tirx.ceildiv(width, config.threads)), ir.host_let(tirx.ceildiv(height, config.rows))
        with kernel(request.count * down * across, config.threads, resident=1024 // config.threads) as block:
            band, x = ir.let(block.index // across), ir.let(block.index % across * config.threads + block.thread)
            b, top = ir.let(band // down), ir.let(band % down * config.rows)
            source, levels = request.source(b, axes), ir.local("levels", (config.rows, COLOURS), "int32")
            rows, is_in_image = source.rows, ir.let(source.columns.covers(x))
            for i in ir.unroll(config.rows * COLOURS):
                levels[i // COLOURS, i % COLOURS] = 0
            with ir.when(tirx.all(is_in_image, top + config.rows > rows.start, top < rows.start + rows.size)):
                column = source.columns.tap(x)
                for i in ir.unroll(config.rows):
                    row = rows.tap(top + i)
                    for colour in ir.unroll(COLOURS):
                        levels[i, colour] = source.level(row, column, colour)
            for i in ir.unroll(config.rows):
                with ir.when(tirx.all(x < width, top + i < height)):
                    is_covered = ir.let(tirx.all(is_in_image, rows.covers(top + i)))
                    for colour in ir.unroll(COLOURS):
                        level = select(is_covered, levels[i, colour].astype(request.pad.ty), request.pad)
                        result[b, request.plane(colour), top + i, x] = request.scaled(level)
    return result.tensor
