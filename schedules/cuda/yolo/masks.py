"""Prototype masks in one fused launch with no scratch memory: the linear combination, upsampling and cropping.

A block clears a band of one mask's rows, at the speed of a memset. Where the band meets the box, it computes the logits
under that part into shared memory, and its warps then go down strips of 32 columns and set the pixels.

That suits masks that are much larger than their prototypes, where writing them is most of the work. For other masks,
and where not even a low band's logits would fit, `mask_tiles.py` does the work instead.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, dtype_of, product, select
from tvm_vision.ops.images.placement import Pair
from tvm_vision.ops.images.sampling import Span, Tap
from tvm_vision.ops.yolo.masks import Axis, Masks

from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import clear
from ..schedule import CudaSchedule
from .mask_tiles import draw_tiles

_MIN_BAND_ROWS = 4
"""A heuristic: in a lower band, most logits would be computed again by its neighbors."""


@attrs.frozen
class MasksConfig:
    threads: int = 256
    resident: int = 4
    rows_per_block: int = 32
    """The most rows of a band."""
    rows_per_warp: int = 8
    """The rows that a warp sets at a time."""
    in_flight: int = 16
    """How many prototypes a thread reads before it adds any."""
    capacity: int = 4096
    """The logits that shared memory holds: 16 KiB of float32, so that several blocks fit a multiprocessor."""

    search_space: ClassVar = {
        "threads": (128, 256),
        "resident": (4, 6, 8),
        "rows_per_block": (16, 32, 64),
        "rows_per_warp": (8, 16),
        "in_flight": (8, 16, 32),
    }


@CudaSchedule.program(Masks)
def masks(request: Masks, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(MasksConfig)
    with ir.Program("masks") as program:
        result = program.array("masks", request.shape, "bool")
        placement = request.placement(ir.host_let)
        band_rows = _band_rows(request, placement, config)
        with ir.cases() as case:
            with case(band_rows >= _MIN_BAND_ROWS):
                _draw_bands(request, result, placement, band_rows, config)
            with case():
                draw_tiles(request, result, placement, schedule)
    return result.tensor


def _band_rows(request: Masks, placement: tuple[Pair, Pair], config: MasksConfig) -> Expr:
    """The rows of a band whose logits are sure to fit shared memory, or 0 if masks are upsampled by 1.5 or less.

    On an H100, with boxes of ordinary sizes, tiles are faster at a factor of 1, and bands at 2.
    """
    *_, height, width = request.prototypes.shape
    covered_rows = tirx.ceildiv(product(height, placement[1].height), tirx.max(product(request.input_size.height), 1))
    cells = ir.host_let(tirx.max(covered_rows, 1))
    pixels = product(request.size.height)
    # Interpolation reads up to two more rows. The rest of the margin is for the rounding of positions.
    fitting_cells = tirx.max(config.capacity // tirx.max(width, 1) - 4 - (height >> 20), 0)
    rows = tirx.min(pixels * fitting_cells // cells, config.rows_per_block)
    return ir.host_let(cast(select(2 * pixels > 3 * cells, rows, 0), "int32"))


def _draw_bands(
    request: Masks, result: ir.Array, placement: tuple[Pair, Pair], band_rows: Expr, config: MasksConfig
) -> None:
    width, height = request.size
    bands = ir.host_let(tirx.ceildiv(height, tirx.max(band_rows, 1)))
    with kernel(request.count * bands, config.threads, config.resident) as block:
        mask = request.locate(ir.let(block.index // bands))
        top = ir.let(block.index % bands * band_rows)
        bottom = ir.let(tirx.min(top + band_rows, height))
        clear(block, result[*mask, top, 0], ir.let((bottom - top) * width))
        columns, rows = request.axes(mask, placement)
        box_rows = Span(ir.let(tirx.max(rows.pixels.first, top)), ir.let(tirx.min(rows.pixels.stop, bottom)))
        with ir.when(tirx.all(box_rows.size > 0, columns.pixels.size > 0)):
            _Band(block, config, request, mask, columns, rows._replace(pixels=box_rows)).draw(result)


@attrs.frozen(eq=False)
class _Band:
    """The part of a band that is inside the box."""

    block: Block
    config: MasksConfig
    request: Masks
    mask: list[Expr]
    columns: Axis
    rows: Axis

    def draw(self, result: ir.Array) -> None:
        """Its barrier also orders these writes after the clearing."""
        across, down = self.columns.cells_read(), self.rows.cells_read()
        block = self.block
        config = self.config
        columns, rows = self.columns, self.rows
        dtype = dtype_of(rows.scale)
        pitch = ir.let(across.size)
        logits = block.shared("logits", config.capacity, dtype)
        lows = block.shared("lows", config.rows_per_block, "int32")
        weights = block.shared("weights", config.rows_per_block, dtype)
        for i in block.strided(down.size * pitch):
            logits[i] = self._logit(ir.let(down.first + i // pitch), ir.let(across.first + i % pitch))
        with ir.when(block.thread < rows.pixels.size):
            lows[block.thread], _, weights[block.thread] = rows.tap(rows.pixels.first + block.thread)
        block.sync()

        strips = ir.let(tirx.ceildiv(columns.pixels.size, WARP))
        for tile in ir.loop(block.warp, strips * tirx.ceildiv(rows.pixels.size, config.rows_per_warp), block.warps):
            x = ir.let(columns.pixels.first + tile % strips * WARP + block.lane)
            top = ir.let(tile // strips * config.rows_per_warp)
            with ir.when(x < columns.pixels.stop):
                column = columns.tap(x)
                low = ir.variable(-1)
                upper, lower = ir.variable(0, dtype), ir.variable(0, dtype)
                for i in ir.loop(top, tirx.min(top + config.rows_per_warp, rows.pixels.size)):
                    # Several rows of pixels lie between the same two rows of cells.
                    with ir.when(lows[i] != low.value):
                        low.value = lows[i]
                        for interpolated, y in ((upper, low.value), (lower, tirx.min(low.value + 1, rows.length - 1))):
                            first = ir.let((y - down.first) * pitch - across.first)
                            interpolated.value = column.blend(lambda j: logits[first + j])
                    row = Tap(upper.value, lower.value, ir.let(weights[i]))
                    result[*self.mask, rows.pixels.first + i, x] = row.blend(lambda value: value) > 0

    def _logit(self, y: Expr, x: Expr) -> Expr:
        in_flight = self.config.in_flight
        request = self.request
        total = ir.variable(0, dtype_of(self.rows.scale))
        planes = request.prototypes.shape[-3]
        with ir.when(tirx.all(self.rows.cells.holds(y), self.columns.cells.holds(x))):
            grouped = planes - planes % in_flight
            for first in ir.loop(0, grouped, in_flight):
                for i in ir.unroll(in_flight):
                    total.value += request.term(self.mask, first + i, y, x)
            for p in ir.loop(grouped, planes):
                total.value += request.term(self.mask, p, y, x)
        return total.value
