"""Prototype masks in one fused launch with no scratch memory: the linear combination, upsampling and cropping.

A block clears a band of one mask's rows, at the speed of a memset. Where the band meets the box, it computes the logits
under that part into shared memory, and its warps then go down strips of 32 columns and set the pixels. If those logits
do not fit, as when a mask is smaller than its prototypes, each pixel computes its own four.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, dtype_of
from tvm_vision.ops.images.sampling import Span, Tap
from tvm_vision.ops.yolo.masks import Axis, Masks

from ..primitives.launch import WARP, Block, kernel
from ..primitives.memory import clear
from ..schedule import CudaSchedule


@attrs.frozen
class MasksConfig:
    threads: int = 256
    resident: int = 4
    rows_per_block: int = 32
    """The rows of a block."""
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
    width, height = request.size
    with ir.Program("masks") as program:
        result = program.array("masks", request.shape, "bool")
        placement = request.placement(ir.host_let)
        bands = ir.host_let(tirx.ceildiv(height, config.rows_per_block))
        with kernel(request.count * bands, config.threads, config.resident) as block:
            mask = request.locate(ir.let(block.index // bands))
            top = ir.let(block.index % bands * config.rows_per_block)
            bottom = ir.let(tirx.min(top + config.rows_per_block, height))
            clear(block, result[*mask, top, 0], ir.let((bottom - top) * width))
            columns, rows = request.axes(mask, placement)
            box_rows = Span(ir.let(tirx.max(rows.pixels.first, top)), ir.let(tirx.min(rows.pixels.stop, bottom)))
            with ir.when(tirx.all(box_rows.size > 0, columns.pixels.size > 0)):
                _Band(block, config, request, mask, columns, rows._replace(pixels=box_rows)).draw(result)
    return result.tensor


@attrs.frozen(eq=False)
class _Band:
    """The part of a band that is inside the box. Each way of drawing has a barrier after the clearing."""

    block: Block
    config: MasksConfig
    request: Masks
    mask: list[Expr]
    columns: Axis
    rows: Axis

    def draw(self, result: ir.Array) -> None:
        across, down = self.columns.cells_read(), self.rows.cells_read()
        with ir.cases() as case:
            with case(across.size * down.size <= self.config.capacity):
                self._from_shared_memory(result, across, down)
            with case():
                self._directly(result)

    def _from_shared_memory(self, result: ir.Array, across: Span, down: Span) -> None:
        block = self.block
        config = self.config
        columns, rows = self.columns, self.rows
        dtype = dtype_of(rows.scale)
        pitch = ir.let(across.size)
        logits = block.shared("logits", config.capacity, dtype)
        lows = block.shared("lows", config.rows_per_block, "int32")
        weights = block.shared("weights", config.rows_per_block, dtype)
        for i in block.strided(down.size * pitch):
            logits[i] = self._logit(ir.let(down.first + i // pitch), ir.let(across.first + i % pitch), config.in_flight)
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

    def _directly(self, result: ir.Array) -> None:
        columns, rows = self.columns, self.rows
        self.block.sync()
        for y in ir.loop(rows.pixels.first + self.block.warp, rows.pixels.stop, self.block.warps):
            for x in ir.loop(columns.pixels.first + self.block.lane, columns.pixels.stop, WARP):
                row, column = rows.tap(y), columns.tap(x)
                result[*self.mask, y, x] = row.blend(lambda i: column.blend(lambda j: self._logit(i, j))) > 0

    def _logit(self, y: Expr, x: Expr, in_flight: int = 1) -> Expr:
        request = self.request
        total = ir.variable(0, dtype_of(self.rows.scale))
        planes = request.prototypes.shape[-3]
        with ir.when(tirx.all(self.rows.cells.holds(y), self.columns.cells.holds(x))):
            grouped = planes - planes % in_flight if in_flight > 1 else 0
            for first in ir.loop(0, grouped, in_flight) if in_flight > 1 else ():
                for i in ir.unroll(in_flight):
                    total.value += request.term(self.mask, first + i, y, x)
            for p in ir.loop(grouped, planes):
                total.value += request.term(self.mask, p, y, x)
        return total.value
