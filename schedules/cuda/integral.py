"""Integral images, with each sum written once. The host picks a method from the sizes:

- Small pictures, or very many: a warp to a picture, in one launch.
- Others: one launch finds the sum of each column above each band of rows, and a second gives each band a block.
- Tilted sums: one launch runs down the diagonals, and a second down the columns.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.ops.expr import Expr, cast, dtype_of, select
from tvm_vision.ops.integral import Integral, TiltedIntegral

from .. import ir
from .threads import WARP, each, kernel, shuffle, sync_warp, warp_scan

if TYPE_CHECKING:
    from . import CudaSchedule

_SEGMENTS = 32
_NARROW_THREADS = 256


@attrs.frozen
class IntegralConfig:
    band: int = 8
    """Rows. At most 8, because each needs a warp of the narrowest block."""
    threads: int = 1024
    bands_in_flight: int = 3
    small_side: int = 64
    many_pictures: int = 2048
    small_rows: int = 8
    """Rows that a warp loads before it sums any."""
    small_warps: int = 4
    tilted_rows: int = 16

    candidates: ClassVar = {
        "band": (4, 8),
        "threads": (256, 512, 1024),
        "bands_in_flight": (1, 2, 3, 5),
        "small_rows": (4, 8, 12, 24),
        "small_warps": (2, 4, 8),
    }


def integral(request: Integral, schedule: "CudaSchedule") -> te.Tensor:
    config, (batch, height, width) = schedule.config(IntegralConfig), request.terms.shape
    is_small = tirx.any(
        tirx.max(height, width) <= config.small_side, batch >= config.many_pictures, tirx.min(height, width) == 0
    )
    with ir.Program("integral") as program:
        table = program.array("table", request.shape, request.dtype)
        above = _ColumnSums(program, request, select(is_small, 0, batch), config)
        with ir.cases() as case:
            with case(is_small):
                _by_warps(request, table, config)
            with case():
                above.fill()
                with ir.cases() as size:
                    for threads, condition in ((_NARROW_THREADS, width <= 2 * _NARROW_THREADS), (config.threads, None)):
                        with size(condition):
                            _by_bands(request, table, above, config.band, threads)
    return table.tensor


def _load(request: Integral, count: int, read: Callable[[Expr], Expr]) -> ir.Array:
    """Issues all the loads before any is waited for."""
    values = ir.local("values", count, dtype_of(request.terms))
    for i in ir.unroll(count):
        values[i] = read(i)
    return values


def _term(request: Integral, b: Expr, y: Expr, x: Expr) -> Expr:
    """0 outside the picture."""
    _, height, width = request.terms.shape
    return tirx.if_then_else(tirx.all(y < height, x >= 0, x < width), request.terms[b, y, x], request.zero)


def _by_warps(request: Integral, table: ir.Array, config: IntegralConfig) -> None:
    (batch, height, width), rows = request.terms.shape, config.small_rows
    with kernel(tirx.ceildiv(batch, config.small_warps), config.small_warps * WARP) as block:
        b = ir.let(block.index * config.small_warps + block.warp)

        def strip(left: Expr, is_first: bool) -> None:
            x, column = ir.let(left + block.lane), ir.variable(request.zero)
            with ir.when(x <= width):
                table[b, 0, x] = 0
            for top in ir.loop(0, height, rows):
                values = _load(request, rows, lambda i: _term(request, b, top + i, x - 1))
                if not is_first:
                    before = _load(request, rows, lambda i: table[b, tirx.min(top + i + 1, height), left - 1])
                for i in ir.unroll(rows):
                    column.value += values[i]
                    total = warp_scan(block, column.value)
                    with ir.when(tirx.all(top + i < height, x <= width)):
                        table[b, top + i + 1, x] = total if is_first else total + before[i]

        with ir.when(b < batch):
            strip(0, is_first=True)
            for left in ir.loop(WARP, width + 1, WARP):
                sync_warp()  # The strip to the left is written.
                strip(left, is_first=False)


class _ColumnSums:
    """The sum of each column above each band. The bands of a strip of columns are shared out in segments."""

    def __init__(self, program: ir.Program, request: Integral, batch: Expr, config: IntegralConfig) -> None:
        _, height, width = request.terms.shape
        self._request, self._config, self.bands = request, config, tirx.ceildiv(height, config.band)
        self._per_segment = tirx.ceildiv(self.bands, _SEGMENTS * config.bands_in_flight) * config.bands_in_flight
        dtype = dtype_of(request.terms)
        self._within = program.array("within_segment", (batch, self.bands, width), dtype)
        self._before = program.array("before_segment", (batch, tirx.min(self.bands, _SEGMENTS), width), dtype)

    def reader(self, b: Expr, band: Expr) -> Callable[[Expr], Expr]:
        segment = ir.let(band // ir.let(self._per_segment))
        return lambda x: self._before[b, segment, x] + self._within[b, band, x]

    def fill(self) -> None:
        request, rows, together = self._request, self._config.band, self._config.bands_in_flight
        batch, _, width = request.terms.shape
        with kernel(batch * tirx.ceildiv(width, WARP), _SEGMENTS * WARP) as block:
            totals = block.shared("totals", (_SEGMENTS, WARP), dtype_of(request.terms))
            strips, bands, length = ir.let(tirx.ceildiv(width, WARP)), ir.let(self.bands), ir.let(self._per_segment)
            b, x = ir.let(block.index // strips), ir.let(block.index % strips * WARP + block.lane)
            running, start = ir.variable(request.zero), ir.let(block.warp * length)
            for first in ir.loop(start, tirx.min(start + length, bands), together):
                values = _load(request, together * rows, lambda i: _term(request, b, first * rows + i, x))
                for band in ir.unroll(together):
                    with ir.when(tirx.all(first + band < bands, x < width)):
                        self._within[b, first + band, x] = running.value
                    for i in ir.unroll(rows):
                        running.value += values[band * rows + i]
            totals[block.warp, block.lane] = running.value
            block.sync()
            with ir.when(start < bands, x < width):
                running.value = request.zero
                for segment in ir.loop(block.warp):
                    running.value += totals[segment, block.lane]
                self._before[b, block.warp, x] = running.value


def _by_bands(request: Integral, table: ir.Array, above: _ColumnSums, rows: int, threads: int) -> None:
    (batch, height, width), dtype = request.terms.shape, dtype_of(request.terms)
    with kernel(batch * above.bands, threads, resident=2 if dtype.endswith("32") else 1) as block:
        totals = block.shared("totals", (rows, block.warps), dtype)
        starts = block.shared("starts", (rows, block.warps + 1), dtype)
        bands = ir.let(above.bands)
        b, band = ir.let(block.index // bands), ir.let(block.index % bands)
        top, column_sum, carry = ir.let(band * rows), above.reader(b, band), ir.variable(request.zero)
        with ir.when(block.thread <= rows, top + block.thread <= height, tirx.any(block.thread > 0, band == 0)):
            table[b, top + block.thread, 0] = 0
        for left in ir.loop(0, width, threads):
            x = ir.let(left + block.thread)
            values = _load(request, rows, lambda i: _term(request, b, top + i, x))
            column = ir.variable(column_sum(tirx.min(x, width - 1)))
            for i in ir.unroll(rows):
                column.value += values[i]
                values[i] = warp_scan(block, column.value)
            with ir.when(block.lane == WARP - 1):
                for i in ir.unroll(rows):
                    totals[i, block.warp] = values[i]
            block.sync()
            with ir.when(block.warp < rows):
                through = warp_scan(block, ir.let(totals[block.warp, block.lane % block.warps]), block.warps)
                with ir.when(block.lane == 0):
                    starts[block.warp, 0] = carry.value
                with ir.when(block.lane < block.warps):
                    starts[block.warp, block.lane + 1] = carry.value + through
                carry.value += shuffle(through, block.warps - 1)
            block.sync()
            with ir.when(x < width):
                with ir.when(band == 0):
                    table[b, 0, x + 1] = 0
                for i in ir.unroll(rows):
                    with ir.when(top + i < height):
                        table[b, top + i + 1, x + 1] = starts[i, block.warp] + values[i]


def tilted_integral(request: TiltedIntegral, schedule: "CudaSchedule") -> te.Tensor:
    """A thread follows a diagonal, and on leaving the table at one side starts another at the other side."""
    rows, dtype = schedule.config(IntegralConfig).tilted_rows, dtype_of(request.terms)
    (batch, height, _), columns = request.terms.shape, request.shape[2]
    with ir.Program("tilted_integral") as program:
        table = program.array("table", request.shape, request.dtype)
        from_right = program.array("from_right", (batch, height, columns), dtype)
        for job in each(batch * columns, WARP):
            b, start = ir.let(job // columns), ir.let(job % columns)
            left_sum, right_sum = ir.variable(request.zero), ir.variable(request.zero)
            for top in ir.loop(0, height, rows):
                xs = ir.local("xs", rows, "int32")
                for i in ir.unroll(rows):
                    xs[i] = (start + top + i) % columns
                lefts = _load(request, rows, lambda i: _term(request, b, top + i, xs[i] - 1))
                rights = _load(request, rows, lambda i: _term(request, b, top + i, columns - 2 - xs[i]))
                for i in ir.unroll(rows):
                    left_sum.value = select(xs[i] == 0, 0, left_sum.value) + lefts[i]
                    right_sum.value = select(xs[i] == 0, 0, right_sum.value)
                    with ir.when(top + i < height):
                        table[b, top + i + 1, xs[i]] = left_sum.value
                        from_right[b, top + i, columns - 1 - xs[i]] = right_sum.value
                    right_sum.value += rights[i]
        for job in each(batch * columns, WARP):
            b, x, total = ir.let(job // columns), ir.let(job % columns), ir.variable(request.zero)
            table[b, 0, x] = 0
            for top in ir.loop(0, height, rows):

                def edge(i: Expr) -> Expr:
                    y = tirx.min(top + i, height - 1)
                    return cast(table[b, y + 1, x], dtype) + from_right[b, y, x]

                edges = _load(request, rows, edge)
                for i in ir.unroll(rows):
                    total.value += edges[i]
                    with ir.when(top + i < height):
                        table[b, top + i + 1, x] = total.value
    return table.tensor
