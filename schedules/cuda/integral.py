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
from .threads import WARP, Block, each, kernel, shuffle, sync_warp, warp_scan

if TYPE_CHECKING:
    from . import CudaSchedule

_SEGMENTS = 32
_RESIDENT_WARPS = 40


@attrs.frozen
class IntegralConfig:
    band: int = 4
    """Rows, and warps of a block."""
    columns: int = 16
    """For each lane of a band's block: a multiple of `band`, and at most 32."""
    bands_in_flight: int = 6
    small_side: int = 64
    many_pictures: int = 2048
    small_rows: int = 8
    """Rows that a warp loads before it sums any. It divides 32."""
    small_warps: int = 4
    tilted_rows: int = 16

    candidates: ClassVar = {
        "band": (4, 8),
        "columns": (8, 16, 32),
        "bands_in_flight": (2, 3, 6, 9),
        "small_rows": (4, 8, 16),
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
                _by_bands(request, table, above, config.band, config.columns)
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
    """In tiles of 32 x 32. A lane sums down a column, then along a row, and then stores a column."""
    (batch, height, width), rows, warps = request.terms.shape, config.small_rows, config.small_warps
    with kernel(tirx.ceildiv(batch, warps), warps * WARP, resident=_RESIDENT_WARPS // warps) as block:
        tile = block.shared("tile", (warps, WARP, WARP + 1), dtype_of(request.terms))
        b = ir.let(block.index * warps + block.warp)
        for left in ir.loop(0, select(b < batch, width + 1, 0), WARP):
            x, column = ir.let(left + block.lane), ir.variable(request.zero)
            with ir.when(x <= width):
                table[b, 0, x] = 0
            for top in ir.loop(0, height, WARP):
                count, total = ir.let(tirx.min(height - top, WARP)), ir.variable(request.zero)
                for first in ir.loop(0, count, rows):
                    values = _load(request, rows, lambda i: _term(request, b, top + first + i, x - 1))
                    for i in ir.unroll(rows):
                        column.value += values[i]
                        tile[block.warp, first + i, block.lane] = column.value
                sync_warp()
                with ir.when(left > 0, block.lane < count):
                    total.value = table[b, top + block.lane + 1, left - 1]
                for first in ir.loop(0, tirx.min(width + 1 - left, WARP), 4):
                    for i in ir.unroll(4):
                        total.value += tile[block.warp, block.lane, first + i]
                        tile[block.warp, block.lane, first + i] = total.value
                sync_warp()
                with ir.when(x <= width):
                    for i in ir.loop(count):
                        table[b, top + i + 1, x] = tile[block.warp, i, block.lane]
                sync_warp()  # The tile is read, and its sums are there for the strip to the right.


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
        batch, height, width = request.terms.shape
        with kernel(batch * tirx.ceildiv(width, WARP), _SEGMENTS * WARP) as block:
            totals = block.shared("totals", (_SEGMENTS, WARP), dtype_of(request.terms))
            strips, bands, length = ir.let(tirx.ceildiv(width, WARP)), ir.let(self.bands), ir.let(self._per_segment)
            b, x = ir.let(block.index // strips), ir.let(block.index % strips * WARP + block.lane)
            running, start = ir.variable(request.zero), ir.let(block.warp * length)
            for first in ir.loop(start, tirx.min(start + length, bands), together):
                # What lies past the last row or column counts for no band, so it need not be 0.
                values = _load(
                    request,
                    together * rows,
                    lambda i: request.terms[b, tirx.min(first * rows + i, height - 1), tirx.min(x, width - 1)],
                )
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


def _by_bands(request: Integral, table: ir.Array, above: _ColumnSums, rows: int, columns: int) -> None:
    """A thread sums down its columns, and then a warp along its row, where each lane has `columns` in a run."""
    (batch, height, width), dtype, span = request.terms.shape, dtype_of(request.terms), columns * WARP
    with kernel(batch * above.bands, rows * WARP) as block:
        # A gap after every 32 keeps the lanes' runs on different banks.
        tile, each_thread = block.shared("tile", (rows, span + columns), dtype), span // block.threads
        bands = ir.let(above.bands)
        b, band = ir.let(block.index // bands), ir.let(block.index % bands)
        top, column_sum, carry = ir.let(band * rows), above.reader(b, band), ir.variable(request.zero)
        loaded, y = ir.local("loaded", (each_thread, rows + 1), dtype), ir.let(top + block.warp + 1)

        def fetch(left: Expr) -> None:
            for k in ir.unroll(each_thread):
                x = ir.let(tirx.min(left + k * block.threads + block.thread, width - 1))
                loaded[k, 0] = column_sum(x)
                for i in ir.unroll(rows):
                    loaded[k, i + 1] = request.terms[b, tirx.min(top + i, height - 1), x]

        fetch(0)
        with ir.when(band == 0):
            for x in block.share(width + 1):
                table[b, 0, x] = 0
        with ir.when(block.lane == 0, y <= height):
            table[b, y, 0] = 0
        for left in ir.loop(0, width, span):
            for k in ir.unroll(each_thread):
                for i in ir.unroll(rows):
                    loaded[k, 0] += loaded[k, i + 1]
                    tile[i, (k * block.warps + block.warp) * (WARP + 1) + block.lane] = loaded[k, 0]
            block.sync()
            with ir.when(left + span < width):
                fetch(left + span)
            own, total = ir.let(block.lane * columns + block.lane * columns // WARP), ir.variable(request.zero)
            sums = ir.local("sums", columns, dtype)
            for i in ir.unroll(columns):
                total.value += tile[block.warp, own + i]
                sums[i] = total.value
            through = warp_scan(block, total.value)
            before = ir.let(carry.value + select(block.lane > 0, shuffle(through, block.lane + WARP - 1), 0))
            carry.value += shuffle(through, WARP - 1)
            for i in ir.unroll(columns):
                tile[block.warp, own + i] = before + sums[i]
            sync_warp()
            _store_row(table, (b, y, left + 1), lambda i: tile[block.warp, i * (WARP + 1) + block.lane], block, columns)
            block.sync()


def _store_row(
    table: ir.Array, start: tuple[Expr, ...], read: Callable[[Expr], Expr], block: Block, count: int
) -> None:
    b, y, x = start
    room = ir.let(select(y < table.shape[1], table.shape[2] - x - block.lane, 0))
    for i in ir.unroll(count):
        with ir.when(i * WARP < room):
            table[b, y, x + i * WARP + block.lane] = read(i)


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
