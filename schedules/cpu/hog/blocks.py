"""HOG blocks on the CPU, as a streaming separable filter.

A task goes down a vertical strip of the image row by row, and adds each row's votes to the column sums of the blocks
that contain it. With a usual geometry, its working set fits the L1 cache.

A row is stored as [phase, lane], for the column `lane * step + phase`. The same pixel of neighboring blocks is then
contiguous, so all the work runs on whole vectors, including the horizontal sums and the normalization.
"""

from typing import ClassVar

import attrs
from tvm import te, tirx
from tvm.tirx.op import fma

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, unravel
from tvm_vision.ops.hog.blocks import Arithmetic, Blocks, Gradient
from tvm_vision.ops.hog.geometry import Axis

from ..schedule import CpuSchedule
from ..vectors import lanes, lanes_with_let

_MAX_LOCAL_VALUES = 1 << 22
"""A bound on one of a task's local arrays. A geometry that needs more uses `Blocks.compute`."""


@attrs.frozen
class HogBlocksConfig:
    lanes: int = 16
    """The minimum width of a strip, in blocks."""
    strip_rows: int = 24
    """The height of a strip, in rows of blocks."""

    search_space: ClassVar = {"lanes": (8, 16, 32), "strip_rows": (12, 24, 48)}


@CpuSchedule.program(Blocks)
def blocks(request: Blocks, schedule: CpuSchedule) -> te.Tensor:
    config = schedule.config(HogBlocksConfig)
    x, y = request.geometry.x, request.geometry.y
    overhang = (x.block - 1) // x.step
    width = config.lanes * max(-(-2 * overhang // config.lanes), 1)
    if width * max(_depth(y) * _phases(x), x.cells) * request.geometry.column_length > _MAX_LOCAL_VALUES:
        return request.compute(schedule)
    across = width - overhang
    grid = request.image.shape[0], tirx.ceildiv(request.rows, config.strip_rows), tirx.ceildiv(request.columns, across)
    with ir.Program("hog_blocks") as program:
        result = program.array("blocks", request.shape, "float32")
        for task in ir.parallel(grid[0] * grid[1] * grid[2]):
            b, number, tile = map(ir.let, unravel(task, grid))
            first_row, first_column = ir.let(number * config.strip_rows), ir.let(tile * across)
            rows = ir.let(tirx.min(request.rows - first_row, config.strip_rows))
            columns = ir.let(tirx.min(request.columns - first_column, across))
            strip = _Strip(request, width, (b, first_row * y.step, first_column * x.step))
            # The first two iterations only fill the ring buffer of three rows.
            for iteration in ir.loop((rows - 1) * y.step + y.block + 2):
                strip.read(iteration - 1)
                with ir.when(iteration >= 2):
                    strip.vote(iteration - 2)
                    strip.sum_down(iteration - 2, rows)
                with ir.when(iteration > y.block, (iteration - y.block - 1) % y.step == 0):
                    row = ir.let((iteration - y.block - 1) // y.step)
                    values = strip.finish(row)
                    for k in ir.loop(request.geometry.block_length):
                        for lane in ir.loop(columns):
                            result[request.index(b, first_row + row, first_column + lane, k)] = values[k, lane]
    return result.tensor


def _phases(x: Axis) -> int:
    return min(x.step, x.block)


def _depth(y: Axis) -> int:
    """The rows of blocks that are being summed at once."""
    return -(-y.block // y.step)


def _weights(axis: Axis) -> ir.Array:
    table = ir.local("weights", (axis.cells, axis.block), "float32")
    for cell in ir.loop(axis.cells):
        for pixel in ir.loop(axis.block):
            table[cell, pixel] = axis.weight(cell, pixel)
    return table


class _Strip:
    """One task's buffers, and its work on each row. Rows count from the strip's origin, which is (image, y, x)."""

    def __init__(self, request: Blocks, width: int, origin: tuple[Expr, Expr, Expr]) -> None:
        self._request = request
        self._width = width
        self._b, self._top, self._left = origin
        geometry = request.geometry
        x, y = request.geometry.x, request.geometry.y
        self._phases = _phases(x)
        self._depth = _depth(y)
        self._down, self._along = _weights(y), _weights(x)
        self._sources = ir.local("sources", (self._phases + 2, width), "int32")
        self._pixels = ir.local("pixels", (3, request.channels, self._phases + 2, width), "float32")
        self._votes = ir.local("votes", (geometry.nbins * self._phases, width), "float32")
        # The last lanes of a row of blocks read past their column sums, and are dropped.
        self._sums = ir.local("sums", (self._depth * geometry.column_length * self._phases + 1, width), "float32")
        self._gamma_table = ir.local("brightness", 256, "float32")
        for value in ir.loop(256):
            self._gamma_table[value] = request.gamma_corrected(value)
        for phase in ir.loop(self._phases + 2):
            for lane in ir.loop(width):
                self._sources[phase, lane] = request.source_column(self._left + lane * x.step + phase - 1)
        self._clear(0, self._sums.shape[0])

    def read(self, row: Expr) -> None:
        """Loads a row of pixels over the oldest of the three that are kept. The first to be loaded is row -1."""
        request = self._request
        y = ir.let(self._request.source_row(self._top + row))
        slot = ir.let((row + 1) % 3)
        for phase in ir.loop(self._phases + 2):
            for lane in ir.loop(self._width):
                x = ir.let(self._sources[phase, lane])
                for channel, value in enumerate(request.pixel(lambda element: request.image[self._b, y, x, element])):
                    self._pixels[slot, channel, phase, lane] = self._gamma_table[value]

    def vote(self, row: Expr) -> None:
        request = self._request
        pixels = self._pixels
        above, center, below = (ir.let((row + i) % 3) for i in range(3))
        shape = self._phases, self._width
        magnitudes, directions = (ir.local(name, shape, "float32") for name in ("length", "angle"))
        for phase in ir.loop(self._phases):
            for lane, let in lanes_with_let(self._width):
                differences = [
                    (
                        pixels[center, c, phase + 2, lane] - pixels[center, c, phase, lane],
                        pixels[below, c, phase + 1, lane] - pixels[above, c, phase + 1, lane],
                    )
                    for c in range(request.channels)
                ]
                x = self._left + lane * request.geometry.x.step + phase
                gradient = request.gradient(differences, self._top + row, x, Arithmetic(let))
                magnitudes[phase, lane], directions[phase, lane] = gradient
        for bin in ir.loop(request.geometry.nbins):
            for phase in ir.loop(self._phases):
                for lane in lanes(self._width):
                    vote = request.vote(Gradient(magnitudes[phase, lane], directions[phase, lane]), bin)
                    self._votes[bin * self._phases + phase, lane] = vote

    def sum_down(self, row: Expr, block_rows: Expr) -> None:
        y = self._request.geometry.y
        count = self._votes.shape[0]
        first = tirx.max(row - y.block + y.step, 0) // y.step
        for block_row in ir.loop(first, tirx.min(row // y.step + 1, block_rows)):
            for cell in ir.loop(y.cells):
                weight = ir.let(self._down[cell, row - block_row * y.step])
                start = ir.let(self._start(block_row) + cell * count)
                with ir.when(weight > 0):
                    for i in ir.loop(count):
                        for lane in lanes(self._width):
                            self._sums[start + i, lane] = fma(self._votes[i, lane], weight, self._sums[start + i, lane])

    def finish(self, block_row: Expr) -> ir.Array:
        """The normalized blocks [k, lane] of a row whose pixels have all been summed. It clears those sums."""
        request = self._request
        geometry = self._request.geometry
        x = self._request.geometry.x
        start = self._start(block_row)
        values = ir.local("values", (geometry.block_length, self._width), "float32")
        total = ir.local("total", self._width, "float32")
        for k in ir.loop(geometry.block_length):
            component = ir.let(start + k % geometry.column_length * self._phases)
            for lane in lanes(self._width):
                total[lane] = 0
            for pixel in ir.loop(x.block):
                weight = ir.let(self._along[k // geometry.column_length, pixel])
                for lane in lanes(self._width):
                    total[lane] = fma(
                        self._sums[component + pixel % x.step, lane + pixel // x.step], weight, total[lane]
                    )
            for lane in lanes(self._width):
                values[k, lane] = total[lane]
        self._clear(start, geometry.column_length * self._phases)
        for scale, apply in request.normalization(Arithmetic()):
            for lane in lanes(self._width):
                total[lane] = 0
            for k in ir.loop(geometry.block_length):
                for lane in lanes(self._width):
                    total[lane] = fma(values[k, lane], values[k, lane], total[lane])
            for lane in lanes(self._width):
                total[lane] = scale(total[lane])
            for k in ir.loop(geometry.block_length):
                for lane in lanes(self._width):
                    values[k, lane] = apply(values[k, lane], total[lane])
        return values

    def _start(self, block_row: Expr) -> Expr:
        return ir.let(block_row % self._depth * self._request.geometry.column_length * self._phases)

    def _clear(self, start: Expr, count: int) -> None:
        for i in ir.loop(count):
            for lane in lanes(self._width):
                self._sums[start + i, lane] = 0
