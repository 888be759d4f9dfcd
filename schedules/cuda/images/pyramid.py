"""Bilinear resizing to every level of an image pyramid, in one launch.

A warp fills a tile of 32 x 32 pixels, row by row. Each lane computes the interpolation taps of one column, which it
keeps, and of one row, which it broadcasts by shuffles, so the float64 arithmetic is amortized over 32 pixels.
"""

from collections.abc import Callable
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.ops.images.pyramid import Pyramid, Tap, unpack
from tvm_vision.tables import Level

from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import load_readonly
from ..primitives.warp import shuffle
from ..schedule import CudaSchedule


@attrs.frozen
class PyramidConfig:
    warps: int = 2
    rows_in_flight: int = 4
    """Rows whose loads are issued before any is stored. It divides 32."""
    resident: int = 16
    blocks_per_tile: int = 2
    """Each level gets this many blocks for each tile of an average level. In a larger level, a block takes several."""

    search_space: ClassVar = {
        "warps": (2, 4, 8),
        "rows_in_flight": (2, 4, 8),
        "resident": (4, 8, 16, 24),
        "blocks_per_tile": (1, 2, 3),
    }


@CudaSchedule.program(Pyramid)
def pyramid(request: Pyramid, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(PyramidConfig)
    levels = request.levels.shape[0]
    tile_width = config.warps * WARP
    tiles = tirx.ceildiv(request.width, tile_width) * tirx.ceildiv(request.height, WARP)
    blocks_per_level = tirx.ceildiv(tiles * config.blocks_per_tile, tirx.max(levels, 1))
    with ir.Program("pyramid") as program:
        atlas = program.array("atlas", request.shape, request.dtype)
        with kernel(request.tasks * blocks_per_level, tile_width, config.resident) as block:
            blocks = ir.let(blocks_per_level)
            image, level = request.task(ir.let(block.index // blocks))
            across = ir.let(tirx.ceildiv(level.right - level.left, tile_width))
            for tile in ir.loop(block.index % blocks, across * tirx.ceildiv(level.bottom - level.top, WARP), blocks):
                x = ir.let(level.left + tile % across * tile_width + block.thread)
                _fill(request, config, block, atlas, level, (*image, ir.let(level.top + tile // across * WARP), x))
    return atlas.tensor


def _fill(
    request: Pyramid, config: PyramidConfig, block: Block, atlas: ir.Array, level: Level, origin: tuple[Expr, ...]
) -> None:
    """Fills this thread's column of a tile, which begins at an index of the atlas."""
    *image, top, x = origin
    depth = request.shape[-1]
    width, channels = request.image.shape[-2:]
    tap = request.column_tap(level, x, ir.let)
    # With the addresses of its two columns at hand, a thread needs one instruction for that of a pixel.
    left, right = (ir.let(ir.address(request.image[*image, 0, source, 0])) for source in (tap.first, tap.second))
    column = Tap(left, right, tap.weight)
    lane_row = request.row_tap(level, top + block.lane, ir.let)
    pitch = ir.let(cast(width * channels, "uint32"))
    rows = ir.let(select(x < level.right, tirx.min(level.bottom - top, WARP), 0))

    def pixel_at(y: Expr, start: Expr, dtype: str) -> ir.Array:
        return ir.at_address("pixel", start + cast(cast(y, "uint32"), "uint64") * cast(pitch, "uint64"), dtype)

    def fill(read: Callable[[Expr, Expr, int], Expr]) -> None:
        pixels = ir.local("pixels", (config.rows_in_flight, depth), "int32")
        for first in ir.loop(0, tirx.min(level.bottom - top, WARP), config.rows_in_flight):
            for i in ir.unroll(config.rows_in_flight):
                row = Tap(*(shuffle(part, first + i) for part in lane_row))
                for channel, value in enumerate(request.pixel(row, column, read)):
                    pixels[i, channel] = value
            for i in ir.unroll(config.rows_in_flight):
                with ir.when(first + i < rows):
                    for channel in range(depth):
                        atlas[*image, top + first + i, x, channel] = pixels[i, channel]

    with ir.cases() as case:
        if channels == 4:
            # One load brings all the channels of an aligned BGRA pixel.
            with case(ir.let(ir.address(request.image[*image, 0, 0, 0])) % 4 == 0):
                fill(lambda y, start, channel: unpack(load_readonly(pixel_at(y, start, "int32")[0]), channel))
        with case():
            fill(lambda y, start, channel: load_readonly(pixel_at(y, start, "uint8")[channel]))
