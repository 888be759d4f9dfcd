"""Every level of a pyramid in one launch.

A warp fills a tile of 32 x 32 pixels, a row at a time. Each lane works out the taps of one column, which it keeps, and
of one row, which it hands round, so the float64 arithmetic is spread over 32 pixels.
"""

from typing import TYPE_CHECKING

import attrs
from tvm import te, tirx

from tvm_vision.ops.pyramid import Level, Pyramid, Tap

from .. import ir
from .threads import WARP, kernel, shuffle

if TYPE_CHECKING:
    from . import CudaSchedule


@attrs.frozen
class PyramidConfig:
    warps: int = 4
    rows_in_flight: int = 4
    """Rows whose loads are issued before any is stored. It divides 32."""
    resident: int = 8
    spread: int = 3
    """Each level gets blocks for this many times the mean level's tiles. Those of a larger level take several."""


def pyramid(request: Pyramid, schedule: "CudaSchedule") -> te.Tensor:
    config, levels = schedule.config(PyramidConfig), request.levels.shape[0]
    span = config.warps * WARP
    tiles = tirx.ceildiv(request.width, span) * tirx.ceildiv(request.height, WARP)
    each_level = tirx.ceildiv(tiles * config.spread, tirx.max(levels, 1))
    with ir.Program("pyramid") as program:
        atlas = program.array("atlas", request.shape, "uint8")
        with kernel(levels * each_level, span, config.resident) as block:
            blocks = ir.let(each_level)
            level = Level(*map(ir.let, request.level(ir.let(block.index // blocks))))
            across = ir.let(tirx.ceildiv(level.right - level.left, span))
            for tile in ir.loop(block.index % blocks, across * tirx.ceildiv(level.bottom - level.top, WARP), blocks):
                x, top = (
                    ir.let(level.left + tile % across * span + block.thread),
                    ir.let(level.top + tile // across * WARP),
                )
                column, own_row = request.column_tap(level, x, ir.let), request.row_tap(level, top + block.lane, ir.let)
                pixels = ir.local("pixels", (config.rows_in_flight, request.channels), "int32")
                for first in ir.loop(0, tirx.min(level.bottom - top, WARP), config.rows_in_flight):
                    for i in ir.unroll(config.rows_in_flight):
                        row = Tap(*(shuffle(part, first + i) for part in own_row))
                        for channel in ir.unroll(request.channels):
                            pixels[i, channel] = request.pixel(row, column, channel)
                    for i in ir.unroll(config.rows_in_flight):
                        with ir.when(x < level.right, top + first + i < level.bottom):
                            for channel in ir.unroll(request.channels):
                                atlas[top + first + i, x, channel] = pixels[i, channel]
    return atlas.tensor
