"""Integral images on CUDA, as a column scan followed by a row scan. The host picks a method from the sizes:

- Small images, or very many: one launch, with a warp for each image.
- Others: one launch sums each column above each band of rows, and a second finishes each band with a block.
- Tilted sums: one launch scans the diagonals, and a second the columns.
"""

from collections.abc import Callable
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, dtype_of, select
from tvm_vision.ops.sliding_window.integral import Integral, TiltedIntegral

from ..primitives.column_scan import sum_columns
from ..primitives.launch import WARP, Block, each, kernel
from ..primitives.memory import store_streaming
from ..primitives.warp import shuffle, sync_warp, warp_scan
from ..schedule import CudaSchedule

_RESIDENT_WARPS = 40


@attrs.frozen
class IntegralConfig:
    band: int = 6
    """The rows of a band, which is also the warps of its block."""
    columns: int = 24
    """How many columns each lane of a band's block takes. It is best a multiple of `band`."""
    bands_in_flight: int = 12
    small_side: int = 64
    """A heuristic: images of up to this size take a warp each, as in the benchmark's row of 10000x24x24."""
    many_images: int = 2048
    """A heuristic: this many images fill the GPU with a warp each, whatever their size."""
    small_rows: int = 8
    """Rows that a warp loads before it sums any. It divides 32."""
    small_warps: int = 4
    tilted_rows: int = 16

    search_space: ClassVar = {
        "band": (4, 6, 8),
        "columns": (8, 16, 24, 32),
        "bands_in_flight": (2, 3, 6, 9, 12),
        "small_rows": (4, 8, 16),
        "small_warps": (2, 4, 8),
    }


@CudaSchedule.program(Integral)
def integral(request: Integral, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(IntegralConfig)
    batch, height, width = request.terms.shape
    is_small = tirx.any(
        tirx.max(height, width) <= config.small_side, batch >= config.many_images, tirx.min(height, width) == 0
    )
    with ir.Program("integral") as program:
        table = program.array("table", request.shape, request.dtype)
        with ir.cases() as case:
            with case(is_small):
                _by_warps(request, table, config)
            with case():
                _sum_columns(request, table, config)
                _by_bands(request, table, config.band, config.columns)
    return table.tensor


def _load(request: Integral, count: int, read: Callable[[Expr], Expr]) -> ir.Array:
    """Issues all the loads before any is used."""
    values = ir.local("values", count, dtype_of(request.terms))
    for i in ir.unroll(count):
        values[i] = read(i)
    return values


def _term(request: Integral, b: Expr, y: Expr, x: Expr) -> Expr:
    """A pixel's term, or 0 outside the image."""
    _, height, width = request.terms.shape
    return tirx.if_then_else(tirx.all(y < height, x >= 0, x < width), request.terms[b, y, x], request.zero)


def _by_warps(request: Integral, table: ir.Array, config: IntegralConfig) -> None:
    """A warp for each image, in tiles of 32 x 32. A lane scans a column, then a row, and then stores a column."""
    batch, height, width = request.terms.shape
    rows = config.small_rows
    warps = config.small_warps
    with kernel(tirx.ceildiv(batch, warps), warps * WARP, resident=_RESIDENT_WARPS // warps) as block:
        tile = block.shared("tile", (warps, WARP, WARP + 1), dtype_of(request.terms))
        b = ir.let(block.index * warps + block.warp)
        for left in ir.loop(0, select(b < batch, width + 1, 0), WARP):
            x = ir.let(left + block.lane)
            column = ir.variable(request.zero)
            with ir.when(x <= width):
                table[b, 0, x] = 0
            for top in ir.loop(0, height, WARP):
                count = ir.let(tirx.min(height - top, WARP))
                total = ir.variable(request.zero)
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


def _sum_columns(request: Integral, table: ir.Array, config: IntegralConfig) -> None:
    """Leaves the sum of each column above a band in the band's first row of the table."""

    def put(b: Expr, top: Expr, x: Expr, total: Expr) -> None:
        table[b, top + 1, x + 1] = total

    terms = request.terms
    sizes = {"band": config.band, "bands_in_flight": config.bands_in_flight}
    sum_columns(terms.shape, dtype_of(terms), terms, put, **sizes)


def _by_bands(request: Integral, table: ir.Array, rows: int, columns: int) -> None:
    """A thread scans down its columns, and then a warp scans a row, with `columns` consecutive values in each lane."""
    batch, height, width = request.terms.shape
    dtype = dtype_of(request.terms)
    tile_width = columns * WARP
    with kernel(batch * tirx.ceildiv(height, rows), rows * WARP) as block:
        per_thread = -(-tile_width // block.threads)
        tile = block.shared("tile", (rows, _padded(per_thread * block.threads)), dtype)
        bands = ir.let(tirx.ceildiv(height, rows))
        b, band = ir.let(block.index // bands), ir.let(block.index % bands)
        top = ir.let(band * rows)
        carry = ir.variable(request.zero)
        loaded = ir.local("loaded", (per_thread, rows + 1), dtype)
        y = ir.let(top + block.warp + 1)

        def fetch(left: Expr) -> None:
            for k in ir.unroll(per_thread):
                x = ir.let(tirx.min(left + k * block.threads + block.thread, width - 1))
                loaded[k, 0] = table[b, top + 1, x + 1]
                for i in ir.unroll(rows):
                    loaded[k, i + 1] = request.terms[b, tirx.min(top + i, height - 1), x]

        fetch(0)
        with ir.when(band == 0):
            for x in block.strided(width + 1):
                table[b, 0, x] = 0
        with ir.when(block.lane == 0, y <= height):
            table[b, y, 0] = 0
        for left in ir.loop(0, width, tile_width):
            for k in ir.unroll(per_thread):
                for i in ir.unroll(rows):
                    loaded[k, 0] += loaded[k, i + 1]
                    tile[i, (k * block.warps + block.warp) * (WARP + 1) + block.lane] = loaded[k, 0]
            block.sync()
            with ir.when(left + tile_width < width):
                fetch(left + tile_width)
            own = ir.let(block.lane * columns)
            total = ir.variable(request.zero)
            sums = ir.local("sums", columns, dtype)
            for i in ir.unroll(columns):
                total.value += tile[block.warp, _padded(own + i)]
                sums[i] = total.value
            inclusive = warp_scan(block, total.value)
            before = ir.let(carry.value + select(block.lane > 0, shuffle(inclusive, block.lane + WARP - 1), 0))
            carry.value += shuffle(inclusive, WARP - 1)
            for i in ir.unroll(columns):
                tile[block.warp, _padded(own + i)] = before + sums[i]
            sync_warp()
            _store_row(block, table, (b, y, left + 1), lambda i: tile[block.warp, _padded(i)], columns)
            block.sync()


def _padded(column: Expr) -> Expr:
    """One word of padding after every 32 avoids bank conflicts."""
    return column + column // WARP


def _store_row(
    block: Block, table: ir.Array, start: tuple[Expr, ...], read: Callable[[Expr], Expr], count: int
) -> None:
    """Stores up to `count` values from each lane. The lanes are shifted so that each store is within a cache line."""
    b, y, x = start
    _, rows, columns = table.shape
    remaining = ir.let(select(y < rows, tirx.min(columns - x, count * WARP), 0))
    own = ir.let(block.lane - ((b * rows + y) * columns + x) % WARP)
    for i in ir.unroll(count + 1):
        with ir.when(tirx.all(own + i * WARP >= 0, own + i * WARP < remaining)):
            store_streaming(table[b, y, x + own + i * WARP], read(own + i * WARP))


@CudaSchedule.program(TiltedIntegral)
def tilted_integral(request: TiltedIntegral, schedule: CudaSchedule) -> te.Tensor:
    """A thread follows a diagonal, and on leaving the table at one side starts another at the other side."""
    rows = schedule.config(IntegralConfig).tilted_rows
    dtype = dtype_of(request.terms)
    batch, height, _ = request.terms.shape
    columns = request.shape[2]
    with ir.Program("tilted_integral") as program:
        table = program.array("table", request.shape, request.dtype)
        from_right = program.array("from_right", (batch, height, columns), dtype)
        for task in each(batch * columns, WARP):
            b, start = ir.let(task // columns), ir.let(task % columns)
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
        for task in each(batch * columns, WARP):
            b, x = ir.let(task // columns), ir.let(task % columns)
            total = ir.variable(request.zero)
            table[b, 0, x] = 0
            for top in ir.loop(0, height, rows):

                def edge(i: Expr) -> Expr:
                    y = tirx.min(top + i, height - 1)
                    return request.growth(table[b, y + 1, x], from_right[b, y, x])

                edges = _load(request, rows, edge)
                for i in ir.unroll(rows):
                    total.value += edges[i]
                    with ir.when(top + i < height):
                        table[b, top + i + 1, x] = total.value
    return table.tensor
